"""torch's SGD, Adam and AdamW, without the two seconds that their first use spends on importing the compiler.

Their methods are wrapped to shield them from `torch.compile`, which no step of a node's optimizer runs under.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

_ONE = torch.ones((), dtype=torch.float32)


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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls the fused kernel itself where it can. For small models, torch's way to it takes as long as it does."""
        if closure or not all(map(self._is_routine, self.param_groups)):
            return super().step(closure)
        for group in self.param_groups:
            states = [self.state[tensor] for tensor in group["params"]]
            steps, means, squares = ([state[key] for state in states] for key in ("step", "exp_avg", "exp_avg_sq"))
            options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            beta1, beta2 = group["betas"]
            with torch.no_grad():
                torch._foreach_add_(steps, [_ONE] * len(steps))
                grads = [tensor.grad for tensor in group["params"]]
                torch._fused_adamw_(
                    group["params"], grads, means, squares, [], steps, beta1=beta1, beta2=beta2, **options
                )
        return None

    def _is_routine(self, group: dict[str, Any]) -> bool:
        tensors = group["params"]
        plain = (
            group["fused"]
            and not group["amsgrad"]
            and group["decoupled_weight_decay"]
            and tensors
            and tensors[0].is_cpu
        )
        return bool(plain) and all(tensor.grad is not None and self.state.get(tensor) for tensor in tensors)


def quick_to_start(make: Callable[..., Optimizer]) -> Callable[..., Optimizer]:
    """`make`, with the class above in place of torch's if it is one of those, bare or in a `partial`."""
    partial = functools.partial(make)
    ours = next((kind for kind in (SGD, Adam, AdamW) if kind.stock is partial.func), None)
    return make if ours is None else functools.partial(ours, *partial.args, **partial.keywords)


def stock_type(optimizer: Optimizer) -> type[Optimizer]:
    return optimizer.stock if isinstance(optimizer, _Unshielded) else type(optimizer)
