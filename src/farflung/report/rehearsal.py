"""Runs a strategy's own stages for one node on weights without values, to learn what a run would send and keep."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from farflung.comm.comm import Comm
from farflung.comm.rounds import Events, Round, Traffic, Wait
from farflung.comm.transport import Transport
from farflung.errors import BadInputError, FarflungError
from farflung.nodes.nodes import Nodes
from farflung.optim.recipe import OptimizerRecipe
from farflung.phrases import first_line
from farflung.report.hollow import META, Hollow
from farflung.strategies.base import Stage, Strategy
from farflung.strategies.context import Context, Plan
from farflung.strategies.pipeline import Pipeline
from farflung.threads import Threads
from farflung.training.preparing.memory import tensor_bytes


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """`state_bytes` is what the stages keep on one node, and `inbox_bytes` the most that a round brings it."""

    traffic: Traffic
    bytes_per_node: float
    state_bytes: int
    inbox_bytes: int


def rehearse(
    strategy: Strategy,
    model: nn.Module,
    num_nodes: int,
    plan: Plan,
    optimizer: OptimizerRecipe | None,
    rates: list[float],
) -> Rehearsal:
    """`model` has no values, and `rates` has the learning rate of each step."""
    threads, traffic, alike = Threads(), {}, dict[Events, Events]()
    comm = _FirstNode(num_nodes, threads)
    nodes = _nodes(model, strategy.identical)
    ctx = _Context(nodes, comm, threads, plan, optimizer.for_names(nodes.layout.names) if optimizer else None)
    try:
        with Hollow():
            pipeline = _Pipeline(strategy, ctx)
            for step, rate in enumerate(rates, 1):
                if events := pipeline.run(step, rate):
                    traffic[step] = alike.setdefault(events, events)
            state = [pipeline.export_row(0)["stages"], pipeline.export_shared()["stages"]]
    except FarflungError:
        raise
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower() and not isinstance(error, NotImplementedError):
            raise
        raise BadInputError(
            f"{type(strategy).__name__} reads the values of weights or gradients, which a plan does not have "
            f"({first_line(error)[:120]}). Train it for a few steps, and price that run with farflung report."
        ) from None
    rounds = {event for events in alike for event in events if isinstance(event, Round)}
    inbox = max((sent.total // num_nodes if sent.operation != "ring" else 0 for sent in rounds), default=0)
    return Rehearsal(traffic, comm.ledger.per_node(), tensor_bytes(state), inbox)


@functools.lru_cache(maxsize=2)
def _nodes(model: nn.Module, identical: bool) -> Nodes:
    """With no values to change, they serve one strategy after another."""
    with Hollow():
        return Nodes(model, range(1), identical, adopt=True)


class _Elsewhere(Transport):
    """Stands for a second process, which holds all other nodes and sends nothing."""

    size = 2
    imagined = True


class _FirstNode(Comm):
    def __init__(self, num_nodes: int, threads: Threads) -> None:
        super().__init__(num_nodes, _Elsewhere(), threads)
        self._hold([range(1), range(1, num_nodes)])


class _Context(Context):
    """Every tensor has a gradient, and the optimizer, which sends nothing, is not run."""

    def present_anywhere(self, combined: Tensor) -> NDArray[np.bool_]:
        return np.ones(len(self.layout.names), dtype=bool)

    def apply_optimizer(self) -> None:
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
                ledger.record_round(sent)
            return
        before = len(ledger.events)
        stage(self.ctx)
        events = ledger.events[before:]
        if key is not None and not any(isinstance(event, Wait) or event.ticket is not None for event in events):
            self._sent[id(stage), key] = events
