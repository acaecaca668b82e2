"""What a step sent, in enough detail to price it on any network."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Operation = Literal["ring", "gather", "exchange", "download"]

Pattern = bytes
"""Two rows of ids: nodes and their groups, or an exchange's senders and receivers. As bytes, it can be a key."""


class Round(NamedTuple):
    """One collective operation.

    Attributes:
        operation: a ring all-reduce of the payload; a gather, in which each member sends it to every other; an
            exchange, which sends it along each edge; or a download of it by some nodes.
        payload: in bytes. Where the members' payloads differ, the largest.
        total: the bytes that all nodes send together.
        pattern: who takes part, or None for all nodes as one group.
        ticket: set if it travels while the nodes go on, until a `Wait` in a later step names it.
    """

    operation: Operation
    payload: int
    total: int
    pattern: Pattern | None = None
    ticket: int | None = None


class Wait(NamedTuple):
    steps_ago: int
    ticket: int


Events = tuple[Round | Wait, ...]
"""One step's, in their order."""

Traffic = dict[int, Events]
"""By step, in rising order, for the steps that have any."""


def pack(first: Any, second: Any) -> Pattern:
    return np.array([first, second], dtype=np.int32).tobytes()


def pack_groups(groups: Sequence[Sequence[int]]) -> Pattern:
    numbers = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return pack([node for group in groups for node in group], numbers)


def unpack(pattern: Pattern) -> NDArray[np.int32]:
    return np.frombuffer(pattern, dtype=np.int32).reshape(2, -1)
