"""torch's SGD, Adam and AdamW, without the two seconds that their first use spends on importing the compiler.

Their methods are wrapped to shield them from `torch.compile`, which no step of a node's optimizer runs under.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer


class _Unshielded(Optimizer):
    stock: type[Optimizer]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        inspect.unwrap(Optimizer.zero_grad)(self, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.no_grad():
            return inspect.unwrap(self.stock.step)(self, closure)


class SGD(_Unshielded, torch.optim.SGD):
    stock = torch.optim.SGD


class Adam(_Unshielded, torch.optim.Adam):
    stock = torch.optim.Adam


class AdamW(_Unshielded, torch.optim.AdamW):
    stock = torch.optim.AdamW


def quick_to_start(make: Callable[..., Optimizer]) -> Callable[..., Optimizer]:
    """`make`, with the class above in place of torch's if it is one of those, bare or in a `partial`."""
    partial = functools.partial(make)
    ours = next((kind for kind in (SGD, Adam, AdamW) if kind.stock is partial.func), None)
    return make if ours is None else functools.partial(ours, *partial.args, **partial.keywords)


def stock_type(optimizer: Optimizer) -> type[Optimizer]:
    return optimizer.stock if isinstance(optimizer, _Unshielded) else type(optimizer)
