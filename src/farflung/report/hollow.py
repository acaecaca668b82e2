"""Tensors that have a shape and no values, so that code can run at any size without memory."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from farflung.errors import BadInputError
from farflung.phrases import first_line

META = torch.device("meta")
_LARGEST_REAL = 2**24
_LARGEST_BUILT = 2**27


def build_hollow(build: Callable[[], Any]) -> Any:
    """What `build` gives, with parameters that have no values. Its other small tensors stay real, as some need."""
    stand_ins, sizes = WeakIdKeyDictionary(), []  # A tied parameter is registered once for each of its places.

    def hollowed(module: nn.Module, name: str, given: nn.Parameter | None) -> Any:
        if given is None or nn.parameter.is_lazy(given):
            return given
        sizes.append(given.numel())
        if given.is_meta:
            return given
        if given not in stand_ins:
            stand_ins[given] = nn.Parameter(
                torch.empty(given.shape, dtype=given.dtype, device=META), given.requires_grad
            )
        return stand_ins[given]

    try:
        with nn.modules.module.register_module_parameter_registration_hook(hollowed), Hollow():
            return build()
    except RuntimeError as error:
        if sum(sizes) > _LARGEST_BUILT:
            raise BadInputError(
                f"The model cannot be built without its values ({first_line(error)[:120]}), and is too "
                "large to build with them. Give its size with --parameters."
            ) from None
    model = build()  # It reads or moves its weights while it is built.
    for layer in model.modules():
        layer._parameters.update({name: hollowed(layer, name, given) for name, given in layer._parameters.items()})
    return model


class Hollow(TorchDispatchMode):
    """Large new tensors are made without values, and so is whatever is computed from one that has none.

    torch works out such results slowly, and a model's layers repeat, so each is worked out once.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results: dict[Hashable, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard against that would double the cost of a call.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(func)
        if kind == "view":
            return func(*args, **kwargs)
        if kind == "in place" and isinstance(target := kwargs.get("out", args[0]), Tensor) and target.is_meta:
            return target
        hollow: list[bool] = []
        key = func, _outline(args, hollow), _outline(list(kwargs.items()), hollow) if kwargs else None
        if not any(hollow):
            if not hollow and "device" in kwargs and _count_made(func, args) > _LARGEST_REAL:
                kwargs = kwargs | {"device": META}
            return func(*args, **kwargs)
        if kind == "in place":
            if func._schema.returns:
                raise NotImplementedError(f"{func} writes values that a plan does not have")
            return None
        if kind == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
            return func(args[0].to(META), *args[1:])  # A real mask decides the shape.
        if key not in self._results:
            self._results[key] = func(*_on_meta(args), **{name: _on_meta(v) for name, v in kwargs.items()})
        return _like(self._results[key])


@functools.cache
def _kind_of(func: Any) -> str:
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return "view"
    if func._schema.is_mutable:
        return "in place"
    return "index" if func._overloadpacket is torch.ops.aten.index else "other"


def _count_made(func: Any, args: Any) -> float:
    if sizes := [arg for arg in args if isinstance(arg, list)]:
        return math.prod(sizes[0])
    if func._overloadpacket in (torch.ops.aten.arange, torch.ops.aten.randperm):
        return args[0] if len(args) == 1 else args[1] - args[0]
    return 0


def _outline(value: Any, hollow: list[bool]) -> Any:
    if isinstance(value, Tensor):
        hollow.append(value.is_meta)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_outline(item, hollow) for item in value])
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_meta(item) for item in value]
    return value.to(META) if isinstance(value, Tensor) and value.ndim else value


def _like(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_like, result))
    if isinstance(result, Tensor):
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=result.device)
    return result
