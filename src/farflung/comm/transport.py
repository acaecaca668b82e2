"""What moves tensors between processes, and the back end for a run that has only one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


class Pending(Generic[Value]):
    """A result that may still be on its way."""

    def __init__(self, finish: Callable[[], Value]) -> None:
        self._finish: Callable[[], Value] | None = finish

    def wait(self) -> Value:
        if self._finish is not None:
            self._value, self._finish = self._finish(), None
        return self._value


class Transport:
    """The in-process back end: every node is here, so nothing moves.

    `control` marks small messages, which must not queue behind the training traffic.
    """

    rank = 0
    size = 1
    name = "in-process"
    seconds_waited = 0.0
    imagined = False

    def open(self, backend: str, device: torch.device) -> None:
        """Opens the channel for training traffic."""

    def divide(self, groups: Sequence[Sequence[int]]) -> "Transport":
        """A transport for this process's group alone. Every process must pass the same groups of ranks."""
        return self

    def close(self) -> None:
        """Ends a run that went well. Every process must call it."""

    def start_sum(self, tensor: Tensor, control: bool = False) -> Pending[Tensor]:
        """The sum over processes. `tensor` may be overwritten."""
        return Pending(lambda: tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with the first process's."""

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Sends one tensor to each rank in `outgoing`, and fills one from each rank in `incoming`."""

    def share(self, value: Any) -> list[Any]:
        """Each process's `value`, which must be JSON data, in order of rank."""
        return [value]
