"""What happens between steps, as far as it is due: the callback, evaluation, diagnostics, snapshots and logging."""

from typing import Any

from torch import Tensor

from farflung.data.held_out import HeldOut
from farflung.nodes.consensus import tensors_of
from farflung.training.course import Course
from farflung.training.preparing.job import Job
from farflung.training.reporting.diagnostics import Diagnostics
from farflung.training.reporting.evaluation import Evaluator
from farflung.training.reporting.observer import Observer, StepInfo
from farflung.training.state import RunState
from farflung.training.storage import exports
from farflung.training.storage.folder import RunFolder


class Reporter:
    def __init__(
        self,
        job: Job,
        course: Course,
        state: RunState,
        evaluator: Evaluator,
        observer: Observer,
        folder: RunFolder | None,
    ) -> None:
        self._options, self._val, self._course, self._state = job.options, job.datasets.val, course, state
        self._evaluator, self._observer, self._folder = evaluator, observer, folder
        self._ctx = state.pipeline.ctx
        self._diagnostics = Diagnostics(state.nodes, self._ctx.comm, job.options.diagnostics_per_layer)

    def before_first_step(self) -> None:
        if self._options.snapshot_interval:
            self._snapshot()
        if self._options.val_at_start and self._val:
            metrics = self.evaluate(self._val, "val")
            self._state.journal.log(0, None, metrics)
            self._state.journal.note_evaluation(0, metrics)

    def after_backward(self, step: int) -> None:
        if _due(step, self._options.diagnostics_interval):
            self._diagnostics.look_at_gradients()

    def after_step(self) -> bool:
        """Says whether this step's evaluation is the best so far."""
        options, step, nodes, journal = self._options, self._state.step, self._state.nodes, self._state.journal
        last = step == self._course.max_steps
        if self._observer.wants_steps:
            losses = dict(zip(nodes.ids, nodes.losses.tolist(), strict=True))
            with nodes.placement.lending(self._weights_of) as read:
                self._observer.stepped(StepInfo(step, self._ctx.lr, losses, read))
        if _due(step, options.snapshot_interval):
            self._snapshot()
        metrics = (
            self.evaluate(self._val, "val") if self._val and (last or _due(step, self._course.val_interval)) else {}
        )
        measures = self._diagnostics.measure() if _due(step, options.diagnostics_interval) else {}
        if metrics or measures or last or _due(step, options.log_interval):
            journal.log(step, self._ctx.lr, metrics | measures, self._ctx.period)
        return bool(metrics) and journal.note_evaluation(step, metrics)

    def evaluate(self, data: HeldOut, prefix: str) -> dict[str, Any]:
        most_nodes, paths = self._options.val_nodes if prefix == "val" else 0, self._state.engine.paths
        with self._ctx.threads.together():
            return self._evaluator.evaluate(data, prefix, most_nodes, self._options.log_nodes, paths.channels_last)

    def _snapshot(self) -> None:
        self._state.consensus.load_mean()
        weights = self._state.consensus.tensors(wanted=bool(self._folder and self._folder.keeper))
        if self._folder and self._folder.keeper:
            exports.write_snapshot(self._folder.path, self._state.step, weights)

    def _weights_of(self, node: int) -> dict[str, Tensor]:
        nodes = self._state.nodes
        module = nodes.modules[node - nodes.ids.start]
        return {name: value.to("cpu", copy=True) for name, value in tensors_of(module).items()}


def _due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
