"""What a model's calls become under `torch.vmap`: a few get quicker forms, and those that would mislead it fail."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from farflung.nodes.default_loss import IGNORED_LABEL

_UNSTACKED = object()
# Under vmap, every tensor says that it needs no gradient, so code that asks would skip its hooks.
_ABOUT_GRADIENTS = {getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}
_PLAIN_CROSS_ENTROPY = dict.fromkeys(("weight", "size_average", "reduce"))
_PLAIN_CROSS_ENTROPY |= {"ignore_index": IGNORED_LABEL, "reduction": "mean", "label_smoothing": 0.0}


class Rewrites(TorchFunctionMode):
    """To be made inside the vmap over nodes. A rule gives None for a call that it leaves to torch."""

    def __init__(self) -> None:
        super().__init__()
        self._level = _functorch.current_level()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ABOUT_GRADIENTS or _has_trainable_parameter([*args, *kwargs.values()]):
            raise NotImplementedError(f"{func} would not act as it does for a single node")
        if (rule := _RULES.get(func)) and not any(isinstance(value, Tensor) for value in kwargs.values()):
            stacked = [self._stacked(argument) if isinstance(argument, Tensor) else argument for argument in args]
            if all(item is not _UNSTACKED for item in stacked) and (result := rule(*stacked, **kwargs)) is not None:
                return _functorch._add_batch_dim(result, 0, self._level)
        return func(*args, **kwargs)

    def _stacked(self, tensor: Tensor) -> object:
        if _functorch.maybe_get_level(tensor) != self._level:
            return _UNSTACKED
        stacked, axis = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
        return stacked.movedim(axis, 0) if axis else stacked


def _has_trainable_parameter(values: Iterable[Any]) -> bool:
    """One that the model reaches through a list of its own is still a single node's."""
    return any(
        value.requires_grad
        if isinstance(value, nn.Parameter)
        else isinstance(value, list | tuple) and _has_trainable_parameter(value)
        for value in values
    )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """As (W xᵀ)ᵀ, so that W's gradient needs no transposing copy."""
    if not inputs.ndim == weight.ndim == 3 or (bias is not None and bias.shape != weight.shape[:2]):
        return None
    product = weight.bmm(inputs.mT) if bias is None else bias.unsqueeze(2).baddbmm(weight, inputs.mT)
    return product.mT.contiguous()


def _convolution(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Each node is a group of one wide convolution."""

    def convolve(wide: Tensor) -> Tensor:
        biases = None if bias is None else bias.flatten()
        return functional.conv2d(wide, weight.flatten(0, 1), biases, stride, padding, dilation, groups * len(weight))

    return _side_by_side(convolve, images)


def _pooling(pool: Callable[..., Tensor], images: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    return _side_by_side(lambda wide: pool(wide, *args, **kwargs), images)


def _side_by_side(operation: Callable[[Tensor], Tensor], images: Tensor) -> Tensor | None:
    """Lays the nodes' channels next to each other, in channels-last. Together they fill the vector registers."""
    if images.ndim != 5:
        return None
    wide = images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
    return operation(wide).unflatten(1, (len(images), -1)).transpose(0, 1)


def _cross_entropy(logits: Tensor, targets: Tensor, **options: Any) -> Tensor | None:
    """Under vmap, torch's own goes through a decomposition in Python."""
    if options != _PLAIN_CROSS_ENTROPY or logits.ndim != 3 or targets.dtype != torch.int64:
        return None
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view(logits.shape[:2]).sum(1) / (targets != IGNORED_LABEL).sum(1)


_POOLS = (functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d)
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.conv2d: _convolution,
    functional.cross_entropy: _cross_entropy,
    **{pool: functools.partial(_pooling, pool) for pool in _POOLS},
}
