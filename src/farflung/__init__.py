"""Train one PyTorch model across many badly connected machines, simulated or real."""

from farflung.garbage import collection_paused

with collection_paused():
    from farflung.api import Result, train
    from farflung.errors import BadInputError, FarflungError, RunFailedError
    from farflung.optim.shampoo.optimizer import Shampoo
    from farflung.strategies.base import Strategy
    from farflung.strategies.ddp import DDP
    from farflung.strategies.demo import DeMo
    from farflung.strategies.dgc import DGC
    from farflung.strategies.diloco import DiLoCo
    from farflung.strategies.diloco_sparta import DiLoCoSPARTA
    from farflung.strategies.dpsgd import DPSGD
    from farflung.strategies.fedavg import FedAvg
    from farflung.strategies.powersgd import PowerSGD
    from farflung.strategies.qg_dsgdm import QGDSGDm
    from farflung.strategies.qsr import QSR
    from farflung.strategies.sparseloco import SparseLoCo
    from farflung.strategies.sparta import SPARTA
    from farflung.strategies.streaming_diloco import StreamingDiLoCo
    from farflung.training.reporting.observer import StepInfo
    from farflung.training.wrapper import wrap
    from farflung.version import __version__

__all__ = [
    "DDP",
    "DGC",
    "DPSGD",
    "QSR",
    "SPARTA",
    "BadInputError",
    "DeMo",
    "DiLoCo",
    "DiLoCoSPARTA",
    "FarflungError",
    "FedAvg",
    "PowerSGD",
    "QGDSGDm",
    "Result",
    "RunFailedError",
    "Shampoo",
    "SparseLoCo",
    "StepInfo",
    "Strategy",
    "StreamingDiLoCo",
    "__version__",
    "train",
    "wrap",
]
