"""What happens between steps when it is due: snapshots, evaluation, diagnostics, logs and the user's callback."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from farflung.config.options import Options
from farflung.data.held_out import HeldOut
from farflung.monitoring.diagnostics import Diagnostics
from farflung.monitoring.evaluation import Evaluator
from farflung.monitoring.metrics import MetricsLog
from farflung.monitoring.observer import Observer, StepInfo
from farflung.nodes.consensus import Consensus
from farflung.nodes.modules import tensors_of
from farflung.nodes.nodes import Nodes
from farflung.runfolder import exports
from farflung.runfolder.folder import RunFolder
from farflung.runfolder.frozen import FrozenWeights


@dataclasses.dataclass
class StepReport:
    """What is known of a step. Each callback gets it in turn, and may add to it for those that follow.

    Attributes:
        step: steps completed. Before the first, it is 0 and there is no `lr`.
        period: the current H.
        is_best: its evaluation is the best so far.
        failure: an error that is to end the run, once all processes have saved.
    """

    step: int
    lr: float | None = None
    period: int | None = None
    is_last: bool = False
    validation: dict[str, Any] = dataclasses.field(default_factory=dict)
    diagnostics: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_best: bool = False
    failure: BaseException | None = None


class Callback:
    """Looks at the run. Every process has the same ones, so they may communicate."""

    def looks_at(self, step: int) -> bool:
        """Whether it needs the nodes as they are after that step. Other steps may be taken ahead, and go unreported."""
        return False

    def needs_gradients(self, step: int) -> bool:
        return False

    def after_backward(self, step: int) -> None:
        """Runs before the strategy changes the gradients."""

    def after_step(self, report: StepReport) -> None:
        """Runs after each step, and once before the first."""


@dataclasses.dataclass
class Snapshots(Callback):
    """Saves copies of the consensus model."""

    interval: int
    consensus: Callable[[], Consensus]
    folder: RunFolder
    frozen: FrozenWeights

    def looks_at(self, step: int) -> bool:
        return step % self.interval == 0

    def after_step(self, report: StepReport) -> None:
        if self.looks_at(report.step):
            exports.write_snapshot(self.folder, report.step, self.frozen.for_export(self.consensus().tensors()))


@dataclasses.dataclass
class Validation(Callback):
    """Evaluates the consensus model and some nodes' own, after the steps for which `is_due` holds."""

    evaluator: Evaluator
    data: HeldOut
    is_due: Callable[[int], bool]
    options: Options

    def looks_at(self, step: int) -> bool:
        return self.is_due(step) if step else self.options.val_at_start

    def after_step(self, report: StepReport) -> None:
        if self.looks_at(report.step):
            report.validation = self.evaluate()

    def evaluate(self) -> dict[str, Any]:
        return self.evaluator.evaluate(self.data, "val", self.options.val_nodes, self.options.log_nodes)


@dataclasses.dataclass
class Diagnosis(Callback):
    """Measures how far apart the nodes are."""

    interval: int
    diagnostics: Diagnostics
    nodes: Nodes

    def looks_at(self, step: int) -> bool:
        return step > 0 and step % self.interval == 0

    def needs_gradients(self, step: int) -> bool:
        return self.looks_at(step)

    def after_backward(self, step: int) -> None:
        # Where nodes go at their own pace, any gradient may be a node's last before the next measure.
        if self.looks_at(step) or self.nodes.due:
            self.diagnostics.look_at_gradients()

    def after_step(self, report: StepReport) -> None:
        if self.looks_at(report.step):
            report.diagnostics = self.diagnostics.measure()


@dataclasses.dataclass
class Logging(Callback):
    """Writes a row of metrics at each interval, and whenever an earlier callback has measured something."""

    interval: int
    metrics: MetricsLog

    def looks_at(self, step: int) -> bool:
        return step % self.interval == 0 or not self.metrics.is_steady

    def after_step(self, report: StepReport) -> None:
        measures = report.validation | report.diagnostics
        if measures or report.is_last or (report.step and report.step % self.interval == 0):
            self.metrics.log(report.step, report.lr, measures, report.period)
        if report.validation:
            report.is_best = self.metrics.note_evaluation(report.step, report.validation)


@dataclasses.dataclass
class UsersCallback(Callback):
    """Hands each step to the user's function, until that fails."""

    observer: Observer
    nodes: Nodes
    has_failed: bool = False

    def looks_at(self, step: int) -> bool:
        return True

    def after_step(self, report: StepReport) -> None:
        if report.lr is None:
            return
        losses = dict(zip(self.nodes.ids, self.nodes.losses.tolist(), strict=True))
        with self.nodes.placement.lending(functools.partial(_weights_of, self.nodes)) as read:
            if self.has_failed:
                return
            try:
                self.observer.stepped(StepInfo(report.step, report.lr, losses, read, copy.deepcopy(report.validation)))
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self.has_failed = True
                report.failure = error


def _weights_of(nodes: Nodes, node: int) -> dict[str, Tensor]:
    module = nodes.modules[nodes.ids.index(node)]
    return {name: value.to("cpu", copy=True) for name, value in tensors_of(module).items()}
