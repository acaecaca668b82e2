"""Runs a strategy's own stages on weights without values, to learn what a run would send and keep."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from farflung._util.meter import Meter
from farflung._util.threads import Threads
from farflung._util.trees import tensor_bytes
from farflung.comm.comm import Comm
from farflung.comm.ledger import Events, Traffic, Wait, collectives_in
from farflung.comm.transport import LocalTransport
from farflung.errors import BadInputError, FarflungError, first_line
from farflung.models.meta import META, MetaMode, emptied
from farflung.nodes.consensus import Consensus
from farflung.nodes.modules import replicate
from farflung.nodes.nodes import Nodes
from farflung.optim.factory import OptimizerFactory
from farflung.strategies.cohorts import Cohorts, sampling_of
from farflung.strategies.core import Context, RunSettings, Stage, Strategy
from farflung.strategies.pipeline import Pipeline


@dataclasses.dataclass(frozen=True)
class DryRun:
    """`state_bytes` is what the stages keep on one node, and `inbox_bytes` the most that one collective brings it."""

    traffic: Traffic
    bytes_per_node: float
    state_bytes: int
    inbox_bytes: int


def dry_run(
    strategy: Strategy,
    model: nn.Module,
    num_nodes: int,
    plan: RunSettings,
    optimizer: OptimizerFactory | None,
    rates: list[float],
) -> DryRun:
    """`model` has no values, and `rates` has the learning rate of each step."""
    threads, traffic, alike = Threads(), {}, dict[Events, Events]()
    comm = _FirstNodes(num_nodes, threads, 1)
    nodes = copy.copy(_nodes(model, strategy.identical))
    ctx = _Context(nodes, comm, threads, plan, optimizer.for_names(nodes.layout.names) if optimizer else None)
    try:
        with MetaMode():
            pipeline = _Pipeline(strategy, ctx)
            own_state = pipeline.export_stages(0)
            sampling = sampling_of(strategy, num_nodes, plan.seed)
            cohorts = Cohorts(sampling, pipeline, range(1)) if sampling else None
            for step, rate in enumerate(rates, 1):
                if cohorts and cohorts.changes_at(step):
                    cohorts.seat(step)
                if events := pipeline.run(step, rate):
                    traffic[step] = alike.setdefault(events, events)
            state = [own_state if cohorts else pipeline.export_stages(0), pipeline.export_shared()["stages"]]
    except FarflungError:
        raise
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower() and not isinstance(error, NotImplementedError):
            raise
        raise BadInputError(
            f"{type(strategy).__name__} reads the values of weights or gradients, which a plan does not have "
            f"({first_line(error)[:120]}). Train it for a few steps, and price that run with farflung report."
        ) from None
    inbox = max((sent.total // num_nodes for sent in collectives_in(alike) if sent.operation != "ring"), default=0)
    return DryRun(traffic, comm.ledger.per_node(), tensor_bytes(state), inbox)


def stage_memory(
    strategy: Strategy,
    model: nn.Module,
    held: int,
    num_nodes: int,
    plan: RunSettings,
    optimizer: OptimizerFactory | None,
    rates: list[float],
) -> tuple[int, int]:
    """The bytes that `held` nodes keep, without their optimizers' state, and their peak in the strategy or a mean."""
    threads, model = Threads(), emptied(replicate(model))
    comm = _FirstNodes(num_nodes, threads, held) if held < num_nodes else Comm(held, LocalTransport(), threads)
    with MetaMode(), Meter() as meter:
        nodes = Nodes(model, range(held), strategy.identical)
        ctx = _Context(nodes, comm, threads, plan, optimizer.for_names(nodes.layout.names) if optimizer else None)
        pipeline, kept = _Pipeline(strategy, ctx), 0
        for step, rate in enumerate(rates, 1):
            pipeline.run(step, rate)
            kept = max(kept, meter.live)
        Consensus(nodes, comm, borrow=True).load_weights()
    return kept, meter.peak


@functools.lru_cache(maxsize=2)
def _nodes(model: nn.Module, identical: bool) -> Nodes:
    """With no values to change, they serve one strategy after another."""
    with MetaMode():
        return Nodes(model, range(1), identical, adopt=True)


class _Elsewhere(LocalTransport):
    """Stands for a second process, which holds all other nodes and sends nothing."""

    size = 2
    dry = True


class _FirstNodes(Comm):
    def __init__(self, num_nodes: int, threads: Threads, held: int) -> None:
        super().__init__(num_nodes, _Elsewhere(), threads)
        self._hold([range(held), range(held, num_nodes)])


class _Context(Context):
    """Every tensor has a gradient, and the optimizer, which sends nothing, is not run."""

    def present_anywhere(self, combined: Tensor) -> NDArray[np.bool_]:
        return np.ones(len(self.layout.names), dtype=bool)

    def apply_optimizer(self) -> None:
        pass

    def log(self, name: str, value: float | Tensor) -> None:
        pass

    def draw_positions(self, count: int, *key: int | str) -> Tensor:
        return torch.empty(count, dtype=torch.int64, device=META)


class _Pipeline(Pipeline):
    """Runs a stage once for each `traffic_key` that it gives, and then repeats what it sent."""

    def __init__(self, strategy: Strategy, ctx: Context) -> None:
        super().__init__(strategy, ctx)
        self._sent: dict[tuple[int, Hashable], list[Any]] = {}

    def _run_stage(self, stage: Stage | Callable[[Context], None]) -> None:
        ledger, key = self.ctx.comm.ledger, stage.traffic_key(self.ctx) if isinstance(stage, Stage) else None
        if (id(stage), key) in self._sent:
            for sent in self._sent[id(stage), key]:
                ledger.record_collective(sent)
            return
        before = len(ledger.events)
        stage(self.ctx)
        events = ledger.events[before:]
        if key is not None and not any(isinstance(event, Wait) or event.ticket is not None for event in events):
            self._sent[id(stage), key] = events
