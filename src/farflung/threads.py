"""A worker thread per core. Small models gain far more from this than from threads inside each operation."""

import contextlib
import ctypes
import itertools
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def split_evenly(count: int, parts: int) -> list[range]:
    """`range(count)` cut into `parts` consecutive pieces, the longer ones first."""
    size, longer = divmod(count, parts)
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


class Threads:
    """`lanes` threads, the caller's among them, that share `cores` cores while the context is open."""

    def __init__(self, lanes: int = 1, cores: int = 1) -> None:
        self.lanes = self._most_lanes = lanes
        self.cores = cores
        self._per_lane = max(1, cores // lanes)
        self._pool = ThreadPoolExecutor(max(1, lanes - 1), "farflung", self._start_lane)
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Threads":
        self._exits.enter_context(_operation_threads(self._per_lane))
        self._exits.enter_context(_memory_kept())
        self._exits.enter_context(self._pool)
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _start_lane(self) -> None:
        torch.get_num_threads()  # Runs torch's lazy set-up, which would otherwise undo the next line.
        torch.set_num_threads(self._per_lane)

    def use_one_lane(self, wanted: bool) -> None:
        """Gives every core to the calling thread from now on, or ends that.

        Changing over within each step would be slow: OpenMP's threads spin for a while on the cores that lanes need.
        """
        if (lanes := 1 if wanted else self._most_lanes) != self.lanes:
            self.lanes = lanes
            torch.set_num_threads(self.cores if wanted else self._per_lane)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Gives every core to the calling thread, for work that cannot be dealt out."""
        return _operation_threads(self.cores)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`function` of each item, in order. A lane takes the next item as soon as it is free."""
        if self.lanes == 1 or len(items) == 1:
            return [function(item) for item in items]
        results: dict[int, Result] = {}
        queue = iter(range(len(items)))
        grad_enabled = torch.is_grad_enabled()

        def drain() -> None:
            with torch.set_grad_enabled(grad_enabled):
                for index in queue:
                    results[index] = function(items[index])

        futures = [self._pool.submit(drain) for _ in range(min(self.lanes, len(items)) - 1)]
        try:
            drain()
        finally:
            wait(futures)
        for future in futures:
            future.result()
        return [results[index] for index in range(len(items))]

    def slices(self, count: int, longest: int | None = None) -> list[slice]:
        """`count` rows cut into at least one slice per lane, none longer than `longest`."""
        rounds = 1 if longest is None else max(1, -(-count // (longest * self.lanes)))
        return [slice(rows.start, rows.stop) for rows in split_evenly(count, self.lanes * rounds) if rows]


@contextlib.contextmanager
def _operation_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _memory_kept() -> Iterator[None]:
    """Stops glibc from returning freed activations to the kernel, only to fault them in again next step."""
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        yield
        return
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 32 << 20)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(top_pad, 64 << 20)
    try:
        yield
    finally:
        # The old settings cannot be read. These are where glibc's own adjustment ends up.
        libc.mallopt(trim_threshold, 64 << 20)
        libc.mallopt(top_pad, 128 << 10)
        libc.malloc_trim(0)
