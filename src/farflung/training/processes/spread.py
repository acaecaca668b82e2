"""How a run's nodes and their devices are spread over processes."""

import dataclasses

from torch import nn

from farflung.comm.torchrun import Launch
from farflung.comm.transport import Transport
from farflung.errors import BadInputError
from farflung.nodes.layout import trainable
from farflung.nodes.placement import Placement
from farflung.sharding.copied import CopiedWeights, check_model
from farflung.sharding.dealt import DealtWeights, deal
from farflung.sharding.mesh import WEIGHT_MODES, Mesh, choose_mesh
from farflung.strategies.base import Stage, Strategy
from farflung.strategies.catalog import describe_strategy
from farflung.threads import split_evenly
from farflung.training.options import MOST_PROCESSES, Options
from farflung.training.storage.folder import RunFolder

DEFAULT_NODES = 4


@dataclasses.dataclass(frozen=True)
class Spread:
    """Each run of `devices` consecutive processes holds some of the nodes."""

    num_nodes: int
    processes: int
    mesh: Mesh | None = None

    @property
    def devices(self) -> int:
        return self.mesh.devices if self.mesh else 1

    def nodes_of(self, rank: int) -> range:
        return split_evenly(self.num_nodes, self.processes // self.devices)[rank // self.devices]

    def place(self, model: nn.Module, everyone: Transport) -> tuple[Placement, Transport]:
        """This process's place in its nodes, and the transport to the other nodes."""
        if self.mesh is None:
            return Placement(model), everyone
        ranks, devices = range(self.processes), self.devices
        inside = everyone.divide([ranks[start : start + devices] for start in ranks[::devices]])
        between = everyone.divide([ranks[start::devices] for start in range(devices)])
        placement = (DealtWeights if self.mesh.splits_weights else CopiedWeights)(model, self.mesh, inside)
        return placement, placement.towards_other_nodes(between)


def choose_spread(options: Options, launch: Launch | None) -> Spread:
    mesh = choose_mesh(options.devices_per_node, options.sharding, options.mesh)
    devices, processes = options.devices_per_node, launch.size if launch else options.processes
    if launch and options.processes not in (None, 1):
        raise BadInputError("torchrun has started the processes, so processes must be 1. Use its --nproc-per-node.")
    if processes and processes % devices:
        raise BadInputError(
            f"Each device is a process, so nodes of {devices} devices need a multiple of {devices} processes, "
            f"not {processes}. Change {'their count in torchrun' if launch else 'processes'} or devices_per_node."
        )
    holders = (processes or 0) // devices
    num_nodes = options.num_nodes or _stored_node_count(options, holders)
    num_nodes = num_nodes or (holders if launch else default_node_count(options))
    if holders > num_nodes:
        each = "Each needs at least one" if devices == 1 else f"Each {devices} of them need at least one"
        fix = "raise num_nodes" if launch else "lower processes or raise num_nodes"
        raise BadInputError(f"{processes} processes cannot share {num_nodes} nodes. {each}, so {fix}.")
    processes = processes or (num_nodes * devices if mesh else 1)
    if processes > MOST_PROCESSES and not launch:
        raise BadInputError(
            f"{num_nodes:,} nodes of {devices} devices would be {processes:,} processes, and the most is "
            f"{MOST_PROCESSES}. Set processes to {devices}, which then hold all the nodes."
        )
    if options.backend and not launch and processes == 1:
        raise BadInputError("backend applies to a run of several processes. Raise processes, or leave it out.")
    if mesh and options.compile:
        raise BadInputError("torch.compile cannot trace a sharded node. Leave out compile or devices_per_node.")
    return Spread(num_nodes, processes, mesh)


def default_node_count(options: Options) -> int:
    return max(DEFAULT_NODES, (options.processes or 0) // options.devices_per_node)


def check_sharding(mesh: Mesh, model: nn.Module, strategy: Strategy, whole_optimizer: str | None) -> None:
    """`whole_optimizer` names the run's optimizer if that needs whole tensors."""
    check_model(model)
    if not mesh.splits_weights:
        return
    modes = " and ".join(mode for mode in mesh.modes if mode in WEIGHT_MODES)
    advice = f"and the sharding {modes} leaves each device a part of each. Use batch or spatial, which keep them whole."
    if whole_optimizer:
        raise BadInputError(f"The optimizer {whole_optimizer} needs whole tensors, {advice}")
    for stage in strategy.stages():
        if not (isinstance(stage, Stage) and stage.elementwise):
            name = getattr(stage, "__name__", type(stage).__name__)
            raise BadInputError(
                f"With these options, the stage {name} of {describe_strategy(strategy)['name']} is not elementwise: "
                f"it needs whole tensors, {advice}"
            )
    portions = deal(model, mesh)
    if not any(portions[name].span(mesh.devices - 1) for name in trainable(model)):
        raise BadInputError(f"The model is too small to give {mesh.devices} devices a part each. Use fewer.")


def _stored_node_count(options: Options, least: int) -> int | None:
    """The default depends on the number of processes, which a resumed run may change."""
    count = RunFolder(options.out).read_config().get("num_nodes") if options.resume and options.out else None
    return count if isinstance(count, int) and count >= max(1, least) else None
