"""How a run reports to whoever started it."""

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """What a callback gets after each step, once that step's communication and evaluation are done.

    Attributes:
        step: steps completed.
        lr: the rate that this step used.
        losses: each node's training loss in this step, by node id.
        validation: the results of this step's evaluation, such as `val_loss`. It is empty if there was none.
    """

    step: int
    lr: float
    losses: dict[int, float]
    _read: Callable[[int], dict[str, Tensor]] = dataclasses.field(repr=False)
    validation: dict[str, Any] = dataclasses.field(default_factory=dict)

    def weights(self, node: int) -> dict[str, Tensor]:
        """A copy of one node's `state_dict`. Call this before the callback returns."""
        if node not in self.losses:
            raise IndexError(f"Node {node} is not here. In this step, the ids are {reprlib.repr([*self.losses])}.")
        return self._read(node)


class Observer:
    """Ignores everything. Subclasses show progress, call the user back, or tell a parent process."""

    wants_steps = False

    def started(self, settings: dict[str, Any], parameters: int, done: int) -> None: ...

    def stepped(self, info: StepInfo) -> None: ...

    def logged(self, row: dict[str, Any]) -> None: ...

    def warn(self, message: str) -> None: ...

    def info(self, message: str) -> None:
        """Part of the progress display, whereas a warning is shown even without that."""
