"""Keeps a model's own backward code exact, which need not be linear in the gradient.

Each device has only a partial gradient for a tensor that is whole. Before such code runs, it is given the true one.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from farflung.nodes.losses import backward_steps
from farflung.sharding.devices import Devices
from farflung.sharding.tile import Tile


class HookWatch(TorchFunctionMode):
    """For the hooks that a forward pass puts on tensors."""

    def __init__(self, devices: Devices) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook and not isinstance(args[0], Tile):
            func(args[0], functools.partial(_true_gradient, self._devices))
        return func(*args, **(kwargs or {}))


def prepare_own_functions(loss: Tensor, devices: Devices) -> None:
    """For each `autograd.Function` behind `loss` that is not one of sharding's."""
    for step in backward_steps(loss):
        if (function := getattr(step, "_forward_cls", None)) and not function.__module__.startswith(__package__):
            step.register_prehook(lambda gradients: tuple(_true_gradient(devices, each) for each in gradients))


def _true_gradient(devices: Devices, partial: Tensor | None) -> Tensor | None:
    return None if partial is None else devices.sum(partial.contiguous().clone()).div_(devices.count)
