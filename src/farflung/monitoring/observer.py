"""How a run reports to whoever started it."""

from typing import Any

from farflung.monitoring.step_info import StepInfo


class Observer:
    """Ignores everything. Subclasses show progress, call the user back, or tell a parent process."""

    wants_steps = False

    def started(self, settings: dict[str, Any], parameters: int, done: int) -> None: ...

    def stepped(self, info: StepInfo) -> None: ...

    def logged(self, row: dict[str, Any]) -> None: ...

    def warn(self, message: str) -> None: ...

    def info(self, message: str) -> None:
        """Part of the progress display, whereas a warning is shown even without that."""
