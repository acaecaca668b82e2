"""Turns SIGINT and SIGTERM into a request to stop at the end of a step."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SECONDS_OF_ONE_PRESS = 1.0  # A terminal and a launcher may each deliver the same Ctrl-C.


class Interrupts:
    def __init__(self) -> None:
        self._first: float | None = None

    @property
    def received(self) -> bool:
        return self._first is not None

    @contextlib.contextmanager
    def caught(self, forward: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A later, second Ctrl-C stops at once. Only the main thread can catch signals."""

        def handle(number: int, frame: object) -> None:
            if self._first is None:
                self._first = time.monotonic()
                forward()
            elif number == signal.SIGINT and time.monotonic() - self._first > _SECONDS_OF_ONE_PRESS:
                raise KeyboardInterrupt

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
