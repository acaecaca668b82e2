"""What is particular to models with convolutions."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from farflung.engine.passes import in_channels_last


def is_convolutional(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


@contextlib.contextmanager
def channels_last(model: nn.Module) -> Iterator[None]:
    """Inside it, the convolutions get their inputs in that format. It is for evaluation, which has no graph."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                hooks.enter_context(module.register_forward_pre_hook(_convert_input))
        yield


def _convert_input(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (arguments and isinstance(arguments[0], Tensor) and arguments[0].ndim == 4):
        return None
    return in_channels_last(arguments[0]), *arguments[1:]
