"""Runs a strategy's stages, and hands out their state and the optimizer's."""

import types
from collections.abc import Callable
from typing import Any

import torch

import farflung.strategies.state as state
from farflung.comm.rounds import Events
from farflung.errors import BadInputError
from farflung.marks import mark
from farflung.strategies.base import Stage, Strategy
from farflung.strategies.context import Context
from farflung.strategies.pieces.stages import Clip


class Pipeline:
    def __init__(self, strategy: Strategy, ctx: Context) -> None:
        self.ctx = ctx
        self._optimizer_is = None if strategy.own_update else "shared" if strategy.identical else "per node"
        self._stages = list(strategy.stages())
        if ctx.plan.clip_norm is not None and not any(isinstance(stage, Clip) for stage in self._stages):
            raise BadInputError(f"{type(strategy).__name__} has no Clip stage. Add one, or leave out clip_norm.")
        if ctx.plan.outages and not strategy.survives_outages:
            raise BadInputError(
                f"{type(strategy).__name__} needs every node in every round, so it cannot run with outages. "
                "Use fedavg, qsr, diloco, dpsgd or qg-dsgdm, or leave the outages out."
            )
        self._stateful = [stage for stage in self._stages if isinstance(stage, Stage)]
        with torch.no_grad():
            for stage in self._stateful:
                stage.shared, stage.per_node = types.SimpleNamespace(), types.SimpleNamespace()
                stage.start(ctx)
        self.export_row(0)  # State of the wrong form should fail now, and not at the first checkpoint.

    def run(self, step: int, lr: float) -> Events:
        """Gives what the step has sent."""
        self.ctx.begin_step(step, lr)
        with torch.no_grad(), mark("strategy"):
            for stage in self._stages:
                self._run_stage(stage)
        if events := self.ctx.comm.ledger.end_step():
            self.ctx.placement.after_sync(self.ctx.params)
        return events

    def _run_stage(self, stage: Stage | Callable[[Context], None]) -> None:
        stage(self.ctx)

    def export_shared(self) -> dict[str, Any]:
        """What is the same on all nodes. The tensors are live, not copies."""
        ledger = self.ctx.comm.ledger
        return {
            "ledger": {"totals": dict(ledger.totals), "syncs": ledger.syncs},
            "stages": [state.export_shared(vars(stage.shared)) for stage in self._stateful],
            "optimizer": self.ctx.optimizers.export_row(0) if self._optimizer_is == "shared" else None,
        }

    def export_row(self, row: int) -> dict[str, Any]:
        return {
            "stages": [state.export_row(vars(stage.per_node), row, len(self.ctx.node_ids)) for stage in self._stateful],
            "optimizer": self.ctx.optimizers.export_row(row) if self._optimizer_is == "per node" else None,
        }

    @torch.no_grad()
    def import_shared(self, tree: dict[str, Any]) -> None:
        ledger = self.ctx.comm.ledger
        ledger.totals, ledger.syncs = dict(tree["ledger"]["totals"]), tree["ledger"]["syncs"]
        for stage, saved in zip(self._stateful, tree["stages"], strict=True):
            vars(stage.shared).update(state.import_shared(vars(stage.shared), saved, ledger))
        if self._optimizer_is == "shared":
            self.ctx.optimizers.import_row(0, tree["optimizer"])

    @torch.no_grad()
    def import_row(self, row: int, tree: dict[str, Any]) -> None:
        for stage, saved in zip(self._stateful, tree["stages"], strict=True):
            vars(stage.per_node).update(state.import_row(vars(stage.per_node), saved, row, len(self.ctx.node_ids)))
        if self._optimizer_is == "per node":
            self.ctx.optimizers.import_row(row, tree["optimizer"])
