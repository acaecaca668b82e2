"""Python state that a loss depends on, and that changes in the middle of a run.

Each function makes fresh state. It gives a factor on the loss, from the logits, and a function that makes the change.
Patches are entered into `patches`, which the caller closes.
"""

import collections
import functools
import itertools
import os
import random
import types
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional

FACTOR = 1.0


def switched(late):
    """The factor is `late(logits)` once a flag is set."""
    state = types.SimpleNamespace(is_on=False)
    return lambda logits: late(logits) if state.is_on else 1, lambda: setattr(state, "is_on", not state.is_on)


def flag(patches):
    return switched(lambda logits: logits.detach().sigmoid().mean())


def global_number(patches):
    return lambda logits: FACTOR, lambda: patches.enter_context(mock.patch.dict(globals(), FACTOR=FACTOR / 2))


def closure_cell(patches):
    factor = 1.0

    def change():
        nonlocal factor
        factor *= 0.7

    return lambda logits: factor, change


def class_attribute(patches):
    class Settings:
        factor = 1

    settings = Settings()
    return lambda logits: settings.factor, lambda: setattr(Settings, "factor", Settings.factor + 1)


def default_argument(patches):
    def factor(logits, value=1.0):
        return value

    return factor, lambda: setattr(factor, "__defaults__", (0.5,))


def growing_dict(patches):
    weights = {}
    return lambda logits: weights.get("factor", 1) + len(weights), lambda: weights.update(factor=0.25)


def growing_list(patches):
    factors = [1.0]
    return lambda logits: sum(factors), lambda: factors.append(0.5)


def growing_set(patches):
    names = set()
    return lambda logits: 0.5 if "halve" in names else 1, lambda: names.add("halve")


def list_that_is_cleared(patches):
    terms = []

    def factor(logits):
        terms.append(logits.detach().square().mean())
        total = 1 + sum(terms)
        terms.clear()
        return total

    return factor, lambda: terms.append(0.5)


def list_that_is_kept(patches):
    history = []
    return switched(lambda logits: history.append(logits.detach().mean()) or 1 + sum(history).tanh() / 2)


def flag_that_the_loss_clears(patches):
    state = type("State", (), {"is_due": False})()

    def factor(logits):
        was_due = state.is_due
        state.is_due = False
        return 2 if was_due else 1

    return factor, lambda: setattr(state, "is_due", True)


def iterator(patches):
    numbers = iter([1 + 1 / count for count in range(1, 200)])
    return switched(lambda logits: next(numbers))


def counter(patches):
    numbers = itertools.count(1)
    return switched(lambda logits: 1 / next(numbers))


def cycle(patches):
    numbers = itertools.cycle([0.5, 1, 1.5, 2])
    return switched(lambda logits: next(numbers))


def generator(patches):
    numbers = (1 + 1 / count for count in itertools.count(1))
    return switched(lambda logits: next(numbers))


def numpy_generator(patches):
    source = np.random.default_rng(0)
    return switched(lambda logits: source.random())


def python_generator(patches):
    source = random.Random(0)
    return switched(lambda logits: source.random())


def torch_generator(patches):
    source = torch.Generator().manual_seed(0)
    return switched(lambda logits: torch.rand((), generator=source))


def numpys_global_generator(patches):
    return switched(lambda logits: np.random.rand())


def pythons_global_generator(patches):
    return switched(lambda logits: random.random())


def torchs_global_generator(patches):
    return switched(lambda logits: torch.rand(()) + torch.randn_like(logits).abs().mean() + torch.randperm(3)[0])


def dropout_rate(patches):
    dropout = nn.Dropout(0.0)
    return lambda logits: dropout(logits.sigmoid()).mean(), lambda: setattr(dropout, "p", dropout.p + 0.25)


def shared_tensor(patches):
    factor = torch.ones(())
    return lambda logits: factor, lambda: factor.mul_(0.5)


def shared_tensor_that_the_loss_changes(patches):
    mean = torch.ones((), dtype=torch.float64)
    return switched(lambda logits: mean.lerp_(logits.detach().sigmoid().mean(), 0.5).clone())


def numpy_array(patches):
    values = np.ones(2)
    return lambda logits: torch.from_numpy(values).sum(), lambda: values.fill(0.25)


def patched(owner, name, factor=lambda logits: 1):
    """The change makes `owner.name` give nine tenths of its result."""

    def make(patches):
        def change():
            real = getattr(owner, name)
            patches.enter_context(mock.patch.object(owner, name, lambda *args, **named: real(*args, **named) * 0.9))

        return factor, change

    make.__name__ = f"patched_{name}"
    return make


def patched_method(patches):
    class Scaled(nn.Module):
        def forward(self, logits):
            return self.factor()

        def factor(self):
            return 1

    return Scaled(), lambda: setattr(Scaled, "factor", lambda self: 0.5)


def patched_own_forward(patches):
    class Constant(nn.Module):
        def forward(self, logits):
            return 1

    return Constant(), lambda: setattr(Constant, "forward", lambda self, logits: 0.5)


def patched_own_call(patches):
    class Constant(nn.Module):
        def forward(self, logits):
            return 1

    return Constant(), lambda: setattr(Constant, "__call__", lambda self, logits: 0.5)


def patched_instance(patches):
    layer = nn.Sigmoid()
    return lambda logits: layer(logits).mean(), lambda: setattr(layer, "forward", torch.cos)


def cached_function(patches):
    calls = itertools.count(1)
    cached = functools.cache(lambda: 1 / next(calls))
    return lambda logits: cached(), cached.cache_clear


def environment(patches):
    def change():
        patches.enter_context(mock.patch.dict(os.environ, LOSS_FACTOR="0.5"))

    return lambda logits: float(os.environ.get("LOSS_FACTOR", "1")), change


def missing_key(patches):
    state = {}

    def factor(logits):
        try:
            return state["factor"]
        except KeyError:
            return 1

    return factor, lambda: state.update(factor=0.5)


def missing_attribute(patches):
    def factor(logits):
        return getattr(factor, "value", 1)

    return factor, lambda: setattr(factor, "value", 0.5)


def sentinel(patches):
    first = type("Phase", (), {})()
    phase = first

    def change():
        nonlocal phase
        phase = type(first)()

    return lambda logits: 1 if phase is first else 0.5, change


def order_of_keys(patches):
    factors = collections.OrderedDict(first=1, second=0.5)
    return lambda logits: next(iter(factors.values())), lambda: factors.move_to_end(next(iter(factors)))


def cached_settings(patches):
    @functools.cache
    def settings():
        return {"factor": 1}

    return lambda logits: settings()["factor"], lambda: settings().update(factor=0.5)


def assigned_data(patches):
    mean = torch.ones((), dtype=torch.float64)

    def late(logits):
        mean.data = (mean + logits.detach().sigmoid().mean()) / 2
        return mean.clone()

    return switched(late)


def hook_on_all_modules(patches):
    def scale(module, inputs, output):
        return output * 0.9 if type(module) is nn.Linear else None

    return lambda logits: 1, lambda: patches.enter_context(nn.modules.module.register_module_forward_hook(scale))


def hook_on_a_shared_module(patches):
    layer = nn.Sigmoid()
    return lambda logits: layer(logits).mean(), lambda: layer.register_forward_hook(lambda *call: call[-1] * 2)


def caught(attempt):
    """The change lowers a limit, so that `attempt(logits, limit)` raises on some nodes."""

    def make(patches):
        limit = torch.tensor(100.0)

        def factor(logits):
            try:
                return 1 + 0 * attempt(logits.detach(), limit).sum()
            except (RuntimeError, IndexError):
                return 0.5

        return factor, lambda: limit.fill_(0.0)

    make.__name__ = f"caught_{attempt.__name__}"
    return make


def cholesky(logits, limit):
    return torch.linalg.cholesky((limit - logits[0, 0] + logits[1, 0]).view(1, 1))


def lookup(logits, limit):
    return logits[(logits[0, 0] - logits[1, 0] > limit).long().view(1) * 99]


def unused_lookup(logits, limit):
    logits.index_select(0, (logits[0, 0] - logits[1, 0] > limit).long().view(1) * 99)
    return logits


def invalid_distribution(logits, limit):
    try:
        return torch.distributions.Normal(0, limit - logits[0, 0] + logits[1, 0]).scale
    except ValueError as error:
        raise RuntimeError from error


STATES = [
    *(flag, global_number, closure_cell, class_attribute, default_argument, flag_that_the_loss_clears),
    *(growing_dict, growing_list, growing_set, list_that_is_cleared, list_that_is_kept),
    *(iterator, counter, cycle, generator, numpy_generator, python_generator, torch_generator),
    *(numpys_global_generator, pythons_global_generator, torchs_global_generator, dropout_rate),
    *(shared_tensor, shared_tensor_that_the_loss_changes, numpy_array, hook_on_all_modules, hook_on_a_shared_module),
    *(patched_method, patched_own_forward, patched_own_call, patched_instance, cached_function, environment),
    patched(functional, "linear"),
    patched(functional, "cross_entropy"),
    patched(torch, "tanh"),
    patched(nn.Linear, "forward"),
    patched(nn.Tanh, "__call__"),
    patched(torch.Tensor, "cos", lambda logits: logits.cos().mean()),
    patched(torch.Tensor, "__truediv__", lambda logits: (logits.sigmoid() / 2).mean()),
    patched(torch, "relu", lambda logits: functional.relu(logits + 1).mean()),
    *(missing_key, missing_attribute, sentinel, order_of_keys, cached_settings, assigned_data),
    *map(caught, (cholesky, lookup, unused_lookup, invalid_distribution)),
]
