"""How much memory a run can count on."""

import contextlib
import contextvars
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from farflung._util.accelerators import device_count, free_memory, has_own_memory, module_of

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SHARERS = contextvars.ContextVar("sharers", default=1)


@contextlib.contextmanager
def memory_shared_by(runs: int) -> Iterator[None]:
    """Divides the host's free memory among runs that start at one moment, which would each count on all of it."""
    token = _SHARERS.set(runs)
    try:
        yield
    finally:
        _SHARERS.reset(token)


def available_memory(device: torch.device) -> int:
    """Gives the free bytes of the device's own memory, or else this run's share of the host's."""
    if has_own_memory(device):
        return free_memory(device)
    free = psutil.virtual_memory().available
    # A container's limit does not show in the machine's figures.
    for limit in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        free = min(free, address_space - psutil.Process().memory_info().vms)
    return free // _SHARERS.get()


def largest_capacity(kind: str) -> int | None:
    """Gives the memory of the largest device of this kind, if its library tells it.

    Asking what is free would open a context on the device, which takes memory from the process that is to use it.
    """
    properties = getattr(module_of(kind), "get_device_properties", None)
    if properties is None:
        return None
    return max((int(properties(index).total_memory) for index in range(device_count(kind))), default=None)
