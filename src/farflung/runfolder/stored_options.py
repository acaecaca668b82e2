"""A run's options from all their sources: the caller, a recipe, and the stored run that it goes on with."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from farflung._util.choices import PYTHON_OBJECT
from farflung.comm.torchrun import current_launch
from farflung.config import recipes
from farflung.config.option import Flat, is_null
from farflung.config.options import OPTIONS, Options, Validation
from farflung.config.settings import merged, options_from, refuse_keys_of_others
from farflung.runfolder.folder import CONFIG, RunFolder
from farflung.runfolder.migrations import settings as migrations
from farflung.runfolder.trust import require_trust
from farflung.strategies.catalog import describe_strategy
from farflung.strategies.core import Strategy

_LAYOUT = "processes", "device", "devices_per_node", "sharding"


def load_recipe(path: Path) -> dict[str, Any]:
    """The values in a recipe or a run's config, as text by dotted name, and in today's version."""
    values, version = recipes.read_versioned_recipe(path)
    return migrations.recipe_upgraded(values, version)


def make_options(typed: dict[str, Any], path: Path | None, trust: bool = False) -> Options:
    """`typed` holds the command line's values by dotted name, and wins over the recipe at `path`."""
    recipe = load_recipe(path) if path else {}
    refuse_keys_of_others("train", recipe | typed)
    given = merged(typed, recipe, path) if recipe else typed
    where = options_from({key: given[key] for key in given.keys() & {"out", "resume", "join"}})
    if where.out and continues_a_run(where):
        return with_stored_options(given, where.out, trust)
    return options_from(given if recipe else merged(typed, {}, None))


def continues_a_run(options: Options) -> bool:
    """Whether the run goes on with one in its folder. A live run's host is started again with the same command."""
    if not options.out or not (options.resume or options.join):
        return False
    stored = RunFolder(options.out).read_config()
    return bool(stored if options.resume else stored.get("join"))


def with_stored_options(given: Flat, folder: Path, trust: bool) -> Options:
    """The options for going on with the run in a folder. Each that is not given has that run's value."""
    stored = load_recipe(folder / CONFIG)
    if current_launch():
        stored.pop("processes", None)
    elif str(stored.get("processes")) in ("1", "null"):
        stored.pop("backend", None)  # It served the processes that torchrun started.
    if any(name in given for name in _LAYOUT):
        stored.pop("backend", None)
    return options_from(filled_from(given, stored, folder, trust) | {"resume": True})


def lasting_options(folder: Path) -> dict[str, Any]:
    """Those of a stored run's options that a resume cannot change."""
    stored = load_recipe(folder / CONFIG)
    return {key: value for key, value in stored.items() if not (key in OPTIONS and OPTIONS[key].resumable)}


def filled_from(given: Flat, stored: Flat, folder: Path, trust: bool = False) -> dict[str, Any]:
    """The given values, and for what they leave out those that are stored in the folder."""
    require_trust(folder, stored, given, trust)
    given = dict(given)
    stored = dict(stored)
    if _may_set_its_own_rate(given.get("optimizer")):
        stored.pop("lr", None)
    if "train_data" in given and "val_data" not in given and is_null(stored.get("val_split")):
        stored = {key: value for key, value in stored.items() if key not in vars(Validation)}
    if isinstance(model := given.get("model"), nn.Module) and _has_type(model, stored.get("dtype")):
        del stored["dtype"]  # A cast would reach its buffers too.
    if isinstance(strategy := given.get("strategy"), Strategy):
        given = _unset_fields(strategy, stored) | given
    return merged(given, stored, folder / CONFIG)


def _may_set_its_own_rate(optimizer: Any) -> bool:
    if isinstance(optimizer, functools.partial):
        return "lr" in optimizer.keywords or _may_set_its_own_rate(optimizer.func)
    return callable(optimizer) and not isinstance(optimizer, type)


def _has_type(model: nn.Module, dtype: str | None) -> bool:
    return {str(parameter.dtype) for parameter in model.parameters()} == {f"torch.{dtype}"}


def _unset_fields(strategy: Strategy, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored values for the options that an instance has at None, and for those of the parts that it names."""
    described = describe_strategy(strategy)
    if described["name"] != stored.get("strategy"):
        return {}
    unset = {f"strategy.{name}" for name, value in described.items() if value is None}
    parts = {name: value for name, value in vars(strategy).items() if isinstance(value, str | dict)}
    named = recipes.flatten(parts, "strategy")
    same = {key for key, value in named.items() if key.count(".") == 1 and value == stored.get(key)}
    values = {key: value for key, value in stored.items() if _field_of(key) in unset | same}
    values = {key: value for key, value in values.items() if not (is_null(value) or PYTHON_OBJECT in str(value))}
    return values | {key: value for key, value in named.items() if _field_of(key) in same}


def _field_of(key: str) -> str:
    """`strategy.compress` for `strategy.compress.decay`."""
    return ".".join(key.split(".")[:2])
