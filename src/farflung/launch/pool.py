"""Makes independent calls, such as the runs of a comparison, side by side on the cores."""

import collections
import contextlib
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from farflung._util._compat import has_global_hooks
from farflung._util.free_memory import memory_shared_by
from farflung._util.process import Child, Interrupts, connect_to_parent
from farflung._util.threads import operation_threads
from farflung.errors import Interrupted, first_line
from farflung.launch import pickling
from farflung.launch.workers import receive, send
from farflung.planning.memory import processes_that_fit

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Answer(NamedTuple):
    position: int
    result: Any = None
    problem: str | None = None
    interrupted: Interrupted | None = None
    warnings: Sequence[tuple[str, type[Warning]]] = ()


def side_by_side(
    function: Callable[[Item, bool], Result], items: Sequence[Item], done_before: int = 0
) -> Iterator[tuple[int, Result]]:
    """Gives each item's position and `function(item, is_here)`, as they end.

    Each call gets as many cores. The calls `done_before` count in that, so that a repeat rounds as the first try did.

    This process takes items too, so a few quick calls never wait for the others to start. After a call has failed, it
    and the rest are made here, one after another: it may have lacked memory, and otherwise it raises its own error.
    """
    left = dict(enumerate(items))
    problem = None
    if items and (count := min(len(items) + done_before, torch.get_num_threads())) > 1:
        try:
            if has_global_hooks():
                raise ValueError("a hook is registered for all modules")
            payload = pickling.dumps((function, items))
        except Exception as error:
            problem = f"they cannot be sent to other processes ({first_line(error)})"
        else:
            count = min(count, 1 + processes_that_fit(len(payload)))
            with contextlib.closing(_Pool(function, items, count).answers(payload)) as answers:
                del payload
                for answer in answers:
                    problem = problem or answer.problem
                    if not answer.problem:
                        del left[answer.position]
                        yield answer.position, answer.result
    for position, item in left.items():
        yield position, function(item, True)
        if problem:
            warnings.warn(f"The runs go one after another, because {problem}.", stacklevel=2)
            problem = None


class _Pool(Generic[Item]):
    """This process and `count - 1` others. A thread serves each of those, since this one is busy with its own calls."""

    def __init__(self, function: Callable[[Item, bool], Any], items: Sequence[Item], count: int) -> None:
        self._function = function
        self._items = items
        self._count = count
        self._cores = torch.get_num_threads() // count
        self._waiting = collections.deque(range(len(items)))
        self._taken = 0
        self._lock = threading.Lock()
        self._answers = queue.SimpleQueue[_Answer]()
        self._children: list[Child] = []

    def answers(self, payload: bytes) -> Generator[_Answer, None, None]:
        with contextlib.ExitStack() as exits:
            for _ in range(min(self._count, len(self._items)) - 1):
                child = Child(
                    ["-c", f"from {__name__} import work; work({self._count})"], {"OMP_NUM_THREADS": str(self._cores)}
                )
                self._children.append(child)
                exits.callback(child.end)
                (thread := threading.Thread(target=self._serve, args=(child.connection, payload), daemon=True)).start()
                exits.callback(thread.join)
                exits.callback(child.process.kill)
            del payload
            interrupts = Interrupts()
            interrupted = None
            answered = 0
            while self._waiting or answered < self._taken:
                if self._answers.empty() and (position := self._take()) is not None:
                    with operation_threads(self._cores), memory_shared_by(self._count):
                        self._keep(_call(self._function, self._items, position, True))
                with interrupts.caught(self._stop):
                    answer = self._answers.get()
                    answered = answered + 1
                for message, category in answer.warnings:
                    warnings.warn(message, category, stacklevel=3)
                interrupted = interrupted or answer.interrupted
                if not (interrupted or interrupts.received):
                    yield answer
            if interrupted or interrupts.received:
                raise interrupted or Interrupted("Stopped.")

    def _serve(self, connection: Connection, payload: bytes) -> None:
        position = None
        try:
            connection.send_bytes(payload)
            del payload
            problem = receive(connection)[0]
            while (position := self._take()) is not None:
                if not problem:
                    send(connection, position)
                self._keep(_Answer(position, problem=problem) if problem else _Answer(*receive(connection)))
        except Exception as error:
            if position is not None:
                self._keep(_Answer(position, problem=f"the process of one ended early ({first_line(error)})"))

    def _take(self) -> int | None:
        with self._lock:
            self._taken += bool(self._waiting)
            return self._waiting.popleft() if self._waiting else None

    def _keep(self, answer: _Answer) -> None:
        if answer.interrupted:
            self._stop()
        elif answer.problem:
            with self._lock:
                self._waiting.clear()
        self._answers.put(answer)

    def _stop(self) -> None:
        """A run with a folder saves at the end of its step."""
        with self._lock:
            self._waiting.clear()
        for child in self._children:
            child.process.terminate()


def _call(function: Callable[[Item, bool], Any], items: Sequence[Item], position: int, is_here: bool) -> _Answer:
    try:
        return _Answer(position, function(items[position], is_here))
    except Interrupted as error:
        return _Answer(position, interrupted=error)
    except KeyboardInterrupt:
        return _Answer(position, interrupted=Interrupted("Stopped."))
    except Exception as error:
        return _Answer(position, problem=f"one failed beside the others ({first_line(error)})")


def work(count: int) -> None:
    """The program of the other processes."""
    parent = connect_to_parent()
    try:
        function, items = receive(parent)
    except Exception as error:
        return send(parent, f"they cannot be loaded in another process ({first_line(error)})")
    send(parent, None)
    with contextlib.suppress(EOFError, ConnectionError):  # The parent is gone.
        while True:
            (position,) = receive(parent)
            with memory_shared_by(count), warnings.catch_warnings(record=True) as caught:
                answer = _call(function, items, position, False)
            sys.stdout.flush()
            send(parent, *answer._replace(warnings=[(str(each.message), each.category) for each in caught]))
