"""Runs max-pooling before the ReLU that precedes it. The two commute, and ReLU then has a fraction of the numbers."""

import functools
from typing import Any

from torch import nn


def pool_first(model: nn.Module) -> bool:
    """Changes how each plain `nn.Sequential` runs as a whole, and nothing else. Says whether any has such a pair."""
    changed = False
    for module in model.modules():
        plain = type(module).forward is nn.Sequential.forward and "forward" not in vars(module)
        if plain and _reordered(layers := module._modules) != list(layers.values()):
            vars(module)["forward"], changed = functools.partial(_run, layers), True
    return changed


def _run(layers: dict[str, Any], input: Any) -> Any:
    for layer in _reordered(layers):
        input = layer(input)
    return input


def _reordered(named: dict[str, Any]) -> list[Any]:
    layers = list(named.values())
    for index in range(1, len(layers) - 1):
        before, relu, pool = layers[index - 1 : index + 2]
        # The layer before must give a new tensor that no hook keeps, or a ReLU in place would be missed.
        if (
            type(relu) is nn.ReLU
            and type(pool) is nn.MaxPool2d
            and type(before) in (nn.Conv2d, nn.BatchNorm2d)
            and not (pool.return_indices or before._forward_hooks or _hooked(relu) or _hooked(pool))
        ):
            layers[index : index + 2] = pool, relu
    return layers


def _hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
