"""What happens between steps when it is due: the callback, evaluation, diagnostics, snapshots and logs."""

import copy
import functools
from typing import Any

from torch import Tensor

from farflung.comm.world import World
from farflung.config.options import Options
from farflung.data.held_out import HeldOut
from farflung.engine.engine import Engine
from farflung.monitoring.diagnostics import Diagnostics
from farflung.monitoring.evaluation import Evaluator
from farflung.monitoring.metrics import MetricsLog
from farflung.monitoring.observer import Observer, StepInfo
from farflung.monitoring.traffic import TrafficRecorder
from farflung.nodes.modules import tensors_of
from farflung.runfolder import exports
from farflung.runfolder.files import to_json
from farflung.runfolder.folder import METRICS
from farflung.runfolder.frozen import FrozenWeights
from farflung.strategies.core import Context


class Monitor:
    def __init__(
        self,
        options: Options,
        ctx: Context,
        engine: Engine,
        evaluator: Evaluator,
        traffic: TrafficRecorder,
        to: Observer,
        world: World,
        frozen: FrozenWeights,
    ) -> None:
        self._options, self._nodes, self._ctx, self._engine = options, engine.nodes, ctx, engine
        self._evaluator, self._traffic, self._folder, self._observer = evaluator, traffic, traffic.folder, to
        self._callback_failed, self._frozen, self._scores = False, frozen, dict[str, Any]()
        self._diagnostics = Diagnostics(engine.nodes, evaluator.comm, options.diagnostics_per_layer)
        write = functools.partial(_write_row, traffic, to)
        self.metrics = MetricsLog(options, engine.nodes, evaluator.comm, ctx.comm.ledger, world, write)

    def before_first_step(self, val: HeldOut | None) -> None:
        if self._options.snapshot_interval:
            self._snapshot(0)
        if self._options.val_at_start and val:
            scores = self._evaluate(val, "val")
            self.metrics.log(0, None, scores)
            self.metrics.note_evaluation(0, scores)

    def looks_at(self, step: int) -> bool:
        """Whether an interval or the callback needs this step's values on the host."""
        intervals = self._options.log_interval, self._options.diagnostics_interval, self._options.snapshot_interval
        return self._observer.wants_steps or not self.metrics.is_steady or any(_due(step, each) for each in intervals)

    def needs_gradients(self, step: int) -> bool:
        return _due(step, self._options.diagnostics_interval)

    def after_backward(self, step: int) -> None:
        """Where nodes go at their own pace, any gradient may be a node's last before the next measure."""
        if self.needs_gradients(step) or (self._nodes.due and self._options.diagnostics_interval):
            self._diagnostics.look_at_gradients()

    def call_back(self, step: int) -> BaseException | None:
        """Gives the callback's error, if it raised one."""
        if self._observer.wants_steps:
            losses = dict(zip(self._nodes.ids, self._nodes.losses.tolist(), strict=True))
            with self._nodes.placement.lending(self._weights_of) as read:
                try:
                    if not self._callback_failed:
                        self._observer.stepped(StepInfo(step, self._ctx.lr, losses, read, copy.deepcopy(self._scores)))
                except (Exception, SystemExit, KeyboardInterrupt) as error:
                    self._callback_failed = True
                    return error
        return None

    def after_step(self, step: int, val: HeldOut | None, last: bool) -> bool:
        """Evaluates on `val` if it is given, and says whether that evaluation is the best so far."""
        options = self._options
        if _due(step, options.snapshot_interval):
            self._snapshot(step)
        scores = self._scores = self._evaluate(val, "val") if val else {}
        measures = self._diagnostics.measure() if _due(step, options.diagnostics_interval) else {}
        if scores or measures or last or _due(step, options.log_interval):
            self.metrics.log(step, self._ctx.lr, scores | measures, self._ctx.period)
        return bool(scores) and self.metrics.note_evaluation(step, scores)

    def final_results(self, step: int, val: HeldOut | None, test: HeldOut | None) -> dict[str, Any]:
        """The scores on the test set, and the run's time on its network."""
        if val and self.metrics.evaluation.get("step") != step:  # It was resumed with no step left to take.
            self.metrics.note_evaluation(step, self._evaluate(val, "val"))
        scores = self._evaluate(test, "test") if test else {}
        return scores | self._traffic.priced(step, self.metrics.timing.compute_seconds_per_step, self._observer.warn)

    def _evaluate(self, data: HeldOut, prefix: str) -> dict[str, Any]:
        most_nodes, choices = self._options.val_nodes if prefix == "val" else 0, self._engine.choices
        with self._ctx.threads.all_cores():
            return self._evaluator.evaluate(data, prefix, most_nodes, self._options.log_nodes, choices.channels_last)

    def _snapshot(self, step: int) -> None:
        self._evaluator.consensus.load_mean()
        weights = self._evaluator.consensus.tensors(wanted=bool(self._folder and self._folder.writer))
        if self._folder and self._folder.writer:
            exports.write_snapshot(self._folder.path, step, self._frozen.for_export(weights))

    def _weights_of(self, node: int) -> dict[str, Tensor]:
        module = self._nodes.modules[self._nodes.ids.index(node)]
        return {name: value.to("cpu", copy=True) for name, value in tensors_of(module).items()}


def _due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


def _write_row(traffic: TrafficRecorder, observer: Observer, row: dict[str, Any]) -> None:
    """Not a method, since a cycle through the monitor would keep the nodes in memory after the run."""
    if traffic.folder:
        traffic.flush()
        traffic.folder.append(METRICS, to_json(row))
    observer.logged(row)
