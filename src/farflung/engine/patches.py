"""Guards that Dynamo lacks. It takes torch's operators, the methods of modules and the environment to stay the same."""

import inspect
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import functional

_OPERATORS = (torch, functional, torch.Tensor)
_NOT_THE_USERS = ("torch", "builtins", "contextlib", "pybind11_builtins", "typing")


class Patches:
    """Notices a function that is put in the place of another, and a changed environment."""

    def __init__(self) -> None:
        self._namespaces: dict[object, _Namespace] = {owner: _Namespace(vars(owner)) for owner in _OPERATORS}
        self._environment = _environment()

    def watch(self, classes: Iterable[type]) -> None:
        for kind in {base for each in classes for base in each.__mro__ if base not in self._namespaces}:
            self._namespaces[kind] = _Namespace(vars(kind))

    def have_changed(self) -> bool:
        return any(each.has_changed() for each in self._namespaces.values()) or self._environment != _environment()


def _environment() -> dict[str, str]:
    """Leaves out the variables that torch's compiler sets for itself."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("TORCH", "_TORCH", "TRITON"))}


class _Namespace:
    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names
        self._values = list(names.values())
        self._functions = _users_functions(names)

    def has_changed(self) -> bool:
        values = self._names.values()
        if len(values) == len(self._values) and all(map(operator.is_, values, self._values)):
            return False
        self._values = list(values)
        return _users_functions(self._names) != self._functions


def patched_operators() -> set[str]:
    """Names those that a graph would call without Dynamo having read them."""
    return {name for owner in _OPERATORS for name in _users_functions(vars(owner))}


def _users_functions(names: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the functions and properties that are not torch's own."""
    return {name: value for name, value in names.items() if _is_users_function(value)}


def _is_users_function(value: object) -> bool:
    if isinstance(value, property | staticmethod | classmethod):
        return _is_users_function(value.fget if isinstance(value, property) else value.__func__)
    if not callable(value) or isinstance(value, type):
        return False
    # A wrapper may have copied the name of the module that it wraps.
    module = value.__globals__.get("__name__", "") if inspect.isfunction(value) else type(value).__module__
    return module.partition(".")[0] not in _NOT_THE_USERS
