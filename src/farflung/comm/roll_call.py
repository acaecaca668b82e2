"""Finds out whether all processes have come to the same place, without a collective that would hang if not."""

import time
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.01


def is_connected() -> bool:
    """Whether torch's default group still exists."""
    return dist.is_available() and dist.is_initialized()


def all_arrive(name: str, seconds: float) -> bool:
    """Whether every process calls this with that name, within so many seconds. All that call get the same answer."""
    if not is_connected():
        return False
    group: Any = dist.group.WORLD
    store = dist.PrefixStore(f"farflung/roll-call/{name}", group.get_group_store())
    is_last = store.add("arrived", 1) == dist.get_world_size()
    deadline = time.monotonic() + seconds
    while not is_last and not store.check(["answer"]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # The first answer stands, also if the last process arrives just as another gives up.
    return store.compare_set("answer", "", "yes" if is_last else "no") == b"yes"
