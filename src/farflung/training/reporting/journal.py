"""A run's running figures, and the rows of metrics made from them."""

import collections
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from farflung.comm.comm import Comm
from farflung.comm.transport import Pending
from farflung.nodes.nodes import Nodes

_UNSTEADY_STEPS = 2  # The engine watches the first step, and sets up its fast paths in the second.


@dataclasses.dataclass
class Timing:
    """Seconds of data, compute and communication, without evaluation."""

    seconds: float = 0.0
    steady_seconds: float = 0.0
    steady_steps: int = 0
    compute_seconds_per_step: float = 0.0
    computed_steps: int = 0
    seconds_to_first_step: float | None = None


class Journal:
    def __init__(self, nodes: Nodes, comm: Comm, each_node: bool, write: Callable[[dict[str, Any]], None]) -> None:
        self.timing = Timing()
        self.latest: dict[str, Any] = {}
        self.evaluation: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self._nodes, self._comm, self._each_node, self._write = nodes, comm, each_node, write
        self._waiting: collections.deque[tuple[dict[str, Any], float, Pending[list[float]]]] = collections.deque()
        self._steps_here = self._samples = 0
        self._window_seconds = 0.0
        # Sums of loss, labels and right answers: this process's that it has not yet shared, and all processes'.
        self._step, self._unshared, self._window, self._lifetime = np.zeros((4, 3))

    def count_step(self, samples: int, seconds: float, waited: float, started: float) -> None:
        """`waited` is the part of `seconds` that this process stood still for other nodes."""
        if not self._steps_here:
            self.timing.seconds_to_first_step = time.time() - started
        self._steps_here += 1
        self._samples += samples
        self._window_seconds += seconds
        self.timing.seconds += seconds
        if self._steps_here > _UNSTEADY_STEPS:
            self.timing.steady_seconds += seconds
            self.timing.steady_steps += 1
        if self._steps_here > _UNSTEADY_STEPS or not self.timing.computed_steps:
            self.timing.computed_steps += self._steps_here > _UNSTEADY_STEPS
            change = (seconds - waited) / len(self._nodes) - self.timing.compute_seconds_per_step
            self.timing.compute_seconds_per_step += change / max(1, self.timing.computed_steps)
        nodes, counts = self._nodes, self._nodes.counts.numpy()
        self._step = np.array([nodes.losses.numpy() @ counts, counts.sum(), nodes.accuracies.numpy() @ counts])
        self._unshared += self._step

    def seconds_per_step(self, steps: int) -> float:
        timing = self.timing
        return timing.steady_seconds / timing.steady_steps if timing.steady_steps else timing.seconds / steps

    def note_evaluation(self, step: int, metrics: dict[str, Any]) -> bool:
        """Keeps the metrics, and says whether they are the best so far: by accuracy if there is one, else by loss."""
        self.evaluation = {"step": step, **metrics}
        improved = _score(metrics) > _score(self.best)
        if improved:
            self.best = self.evaluation
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {
            "timing": dataclasses.asdict(self.timing),
            "latest": self.latest,
            "evaluation": self.evaluation,
            "best": self.best,
            "window": self._window.tolist(),
            "lifetime": self._lifetime.tolist(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.timing = Timing(**saved["timing"])
        self.latest, self.evaluation, self.best = saved["latest"], saved["evaluation"], saved["best"]
        self._window, self._lifetime = (np.array(saved.get(key, [0.0] * 3)) for key in ("window", "lifetime"))

    def log(self, step: int, lr: float | None, extra: dict[str, Any], period: int | None = None) -> None:
        """Starts a row. It is written when the next one starts, so that logging is no barrier between hosts."""
        self._flush()
        comm, nodes = self._comm, self._nodes
        row = {
            "step": step,
            "loss": None,
            "lr": lr,
            "h": period,
            "syncs": comm.ledger.syncs,
            "bytes_sent_per_node": comm.ledger.per_node(),
            "seconds": self.timing.seconds,
            "compute_seconds_per_step": self.timing.compute_seconds_per_step,
            **extra,
        }
        sums = [self._samples, *self._step, *self._unshared]
        if self._each_node and step:
            by_node = np.zeros((comm.num_nodes, 2))
            by_node[comm.ids.start : comm.ids.stop] = np.stack([nodes.losses, nodes.accuracies], 1)
            sums += by_node.flatten().tolist()
        self._waiting.append((row, self._window_seconds, comm.start_total(sums)))
        self._samples, self._window_seconds, self._unshared = 0, 0.0, np.zeros(3)
        if extra or len(nodes) == comm.num_nodes:
            self._flush()

    def settle(self) -> None:
        """Writes waiting rows and shares the open window's sums, after which `state_dict` is the same everywhere."""
        self._flush()
        self._window += self._comm.start_total(self._unshared.tolist(), "checkpoint").wait()
        self._unshared = np.zeros(3)

    def _flush(self) -> None:
        while self._waiting:
            row, seconds, pending = self._waiting.popleft()
            (samples,), step, unshared, by_node = np.split(np.array(pending.wait()), [1, 4, 7])
            window, self._window = self._window + unshared, np.zeros(3)
            self._lifetime += window
            if row["step"]:
                row |= {
                    "loss": _known(step[0] / (step[1] or 1)),
                    "window_loss": _known(window[0] / (window[1] or 1)),
                    "mean_loss": _known(self._lifetime[0] / (self._lifetime[1] or 1)),
                    "accuracy": _known(window[2] / (window[1] or 1)),
                    "samples_per_second": float(samples / seconds),
                }
            if len(by_node):
                pairs = enumerate(by_node.reshape(-1, 2))
                row["by_node"] = {
                    str(n): {"loss": _known(loss), "accuracy": _known(right)} for n, (loss, right) in pairs
                }
            self.latest = row
            self._write(row)


def _known(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def _score(metrics: dict[str, Any]) -> float:
    if metrics.get("val_accuracy") is not None:
        return float(metrics["val_accuracy"])
    return -math.inf if metrics.get("val_loss") is None else -float(metrics["val_loss"])
