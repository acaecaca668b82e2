"""Runs convolutions in the channels-last format, which CPUs and tensor cores prefer.

Only the inputs of convolutions change format. Weights stay row-major, so that strategies, checkpoints
and exports never see another order.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def is_convolutional(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def use_channels_last(models: Iterable[nn.Module]) -> Callable[[], None]:
    """Switches the models over, and returns the function that switches them back."""
    hooks = [
        module.register_forward_pre_hook(_convert_input if isinstance(module, nn.Conv2d) else _restore_input)
        for model in models
        for module in model.modules()
        if isinstance(module, nn.Conv2d | nn.Dropout | nn.AlphaDropout)
    ]

    def undo() -> None:
        for hook in hooks:
            hook.remove()

    return undo


def _restore_input(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Dropout fills its mask in memory order, so it gets the order that it would get in the plain loop."""
    return (arguments[0].contiguous(),) if module.training and arguments and arguments[0].ndim == 4 else None


def _convert_input(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (arguments and isinstance(images := arguments[0], Tensor) and images.ndim == 4):
        return None
    if torch._C._functorch.is_batchedtensor(images):
        return None  # A batch of nodes lays out its images itself.
    if images.shape[1] == 1:
        # One channel is contiguous in both formats, so only explicit strides tell the kernel which is meant.
        images = images.contiguous().view(len(images), *images.shape[2:], 1).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=torch.channels_last), *arguments[1:]
