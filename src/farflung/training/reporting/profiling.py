"""Writes a Chrome trace of a few steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch._C._profiler import _ExperimentalConfig

from farflung.marks import tracing
from farflung.training.storage.files import replacing

_SKIPPED_STEPS, _TRACED_STEPS = 2, 5


def steps_to_trace(first: int, last: int, period: int | None) -> range:
    """Steady steps that end with a sync, where the run is long enough for that."""
    end = first + _SKIPPED_STEPS + _TRACED_STEPS - 1
    end = min(last, -(-end // period) * period if period else end)
    return range(max(first, end - _TRACED_STEPS + 1), end + 1)


@contextlib.contextmanager
def traced(path: Path) -> Iterator[None]:
    every_thread = _ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profiler, tracing():
        yield
    with replacing(path) as temporary:
        profiler.export_chrome_trace(str(temporary))
