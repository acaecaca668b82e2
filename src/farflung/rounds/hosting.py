"""What every host of a live run does while it waits for the others."""

from collections.abc import Hashable

from farflung.errors import Interrupted
from farflung.rounds.membership import Owner


class Waiting:
    """Saves once for each state."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._saved: Hashable = None

    def save(self, step: int, version: Hashable = None) -> None:
        """`version` tells two states of one step apart."""
        if step and self._saved != (step, version) and self._owner.save():
            self._saved = step, version
            self._owner.warn(f"Saved the state of step {step:,}.")


def interrupted_after(step: int) -> Interrupted:
    return Interrupted(f"Stopped after step {step}. The same command joins the run again, with the same --out.")
