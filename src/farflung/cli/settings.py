"""Merges a recipe with the command line, and turns the result into options."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from farflung.choices import PYTHON_OBJECT, Catalog, refuse_python_object
from farflung.cli.recipes import read_recipe
from farflung.data.catalog import DATA, DEFAULT_DATA
from farflung.data.partitions import PARTITIONS
from farflung.errors import BadInputError, suggestion
from farflung.models.catalog import MODELS
from farflung.optim.catalog import OPTIMIZERS
from farflung.strategies.catalog import STRATEGIES
from farflung.training.image_options import inapplicable_to
from farflung.training.options import RIVALS, Options, refuse_rivals
from farflung.training.schedules import SCHEDULES
from farflung.validation import annotations_of, checked

FIELDS = {field.name: field for field in dataclasses.fields(Options) if "help" in field.metadata}

CATALOGS: dict[str, Catalog] = {
    "strategy": STRATEGIES,
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
    "model": MODELS,
    "data": DATA,
    "partition": PARTITIONS,
}
_DEFAULT_NAMES = {
    "strategy": FIELDS["strategy"].default,
    "optimizer": "adamw",
    "schedule": FIELDS["schedule"].default,
    "model": FIELDS["model"].default,
    "data": DEFAULT_DATA,
    "partition": "iid",
}


def make_options(typed: dict[str, Any], recipe: Path | None) -> Options:
    """`typed` holds the command line's values by dotted name, and wins over the recipe."""
    stored = read_recipe(recipe) if recipe else {}
    for key in sorted((stored.keys() | typed.keys()) & {"strategies", "seeds", "grid"}):
        raise BadInputError(f"{key} describes several runs. Use farflung compare, or leave it out.")
    return checked_options(merged(typed, stored, recipe))


def merged(typed: dict[str, Any], stored: dict[str, Any], recipe: Path | None) -> dict[str, Any]:
    stored = _not_overridden(stored, typed)
    try:
        _check(stored, typed, dashes=False)
    except BadInputError as error:
        raise BadInputError(f"In the recipe {recipe}: {error}") from None
    _check(typed, stored, dashes=True)
    return stored | typed


def checked_options(settings: dict[str, Any]) -> Options:
    # Options cannot tell a default that was typed from one that was not.
    refuse_rivals(lambda name: not is_null(settings.get(name)))
    return Options(**_nested(settings))


def _not_overridden(stored: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """Drops what the command line replaces, with whatever only made sense beside it."""
    dropped = set(typed)
    for rivals in RIVALS:
        dropped.update(rivals if typed.keys() & rivals else ())
    if "data" in typed and typed["data"] != stored.get("data", typed["data"]):
        dropped.add("data_dir")
    if "data" in typed and DATA.path_in(typed["data"]):
        dropped.add("data_dir")
    if is_null(typed.get("augment", "")):
        dropped |= {"randaugment_depth", "randaugment_magnitude", "mixup"}
    if "strategy" in typed and (rule := _own_rule(typed["strategy"])) != _own_rule(
        stored.get("strategy", typed["strategy"])
    ):
        dropped.add("lr")  # It was chosen for another kind of update.
    if "strategy" in typed and rule:
        dropped |= {key for key in stored if key.startswith("optimizer") or key == "param_groups"}
    if is_null(typed.get("sharding", "")) or typed.get("devices_per_node") == "1":
        dropped |= {"devices_per_node", "sharding"}
    if dropped & {"devices_per_node", "sharding"}:
        dropped |= {"mesh", "processes"}
    if "network" in typed or ("bandwidth" in typed and isinstance(stored.get("network"), dict)):
        dropped |= {"network", "bandwidth", "latency"}
    if typed.get("loader_workers") == "0":
        dropped.add("prefetch")
    if "strategy.outer_optimizer" in typed and is_null(stored.get("strategy.outer_optimizer")):
        dropped |= {"strategy.outer_lr", "strategy.outer_momentum", "strategy.outer_nesterov"}
    if "data" in typed and typed["data"] != stored.get("data"):
        dropped |= inapplicable_to(DEFAULT_DATA if is_null(typed["data"]) else typed["data"])
    for kind, catalog in CATALOGS.items():
        if kind in typed and kind in stored and typed[kind].lower() != str(stored[kind]).lower():
            taken = {} if is_null(typed[kind]) else catalog.parameters(catalog.find(typed[kind])[1])
            dropped |= {key for key in stored if key.startswith(f"{kind}.") and key.split(".")[1] not in taken}
    return {key: value for key, value in stored.items() if key not in dropped}


def _own_rule(strategy: Any) -> object:
    """The strategy's class if it has an update rule of its own."""
    with contextlib.suppress(BadInputError):
        kind = STRATEGIES.find(str(strategy))[1]
        return kind if getattr(kind, "own_update", False) else None
    return None


def _check(values: dict[str, Any], others: dict[str, Any], dashes: bool) -> None:
    """Checks each value alone, so that an error can say where it came from."""

    def spell(key: str) -> str:
        return "--" + key.replace("_", "-") if dashes else key

    for key, value in values.items():
        refuse_python_object(key, value)
        kind, dot, option = key.partition(".")
        if key.startswith("no_") and annotations_of(Options).get(key[3:]) is bool:
            raise BadInputError(f"There is no option {spell(key)}. Did you mean {spell(key[3:])} false?")
        if kind not in FIELDS or (dot and kind not in CATALOGS):
            known = [*FIELDS, *(name for kind in CATALOGS for name in _dotted_names(kind))]
            nearest = [name for name in known if name.partition(".")[2] == key] or known
            fallback = f"Did you mean {spell(nearest[0])}?" if nearest is not known else "See farflung train --help."
            raise BadInputError(
                f"There is no option {spell(key)}. {suggestion(spell(key), map(spell, nearest), fallback)}"
            )
        if kind not in CATALOGS:
            checked(spell(key), value, annotations_of(Options)[key])
            continue
        name = (others | values).get(kind, _DEFAULT_NAMES[kind])
        if not isinstance(name, str):
            raise BadInputError(f"{spell(kind)} must be one name.")
        if not (name.startswith(PYTHON_OBJECT) or (FIELDS[kind].default is None and is_null(name))):
            CATALOGS[kind].check(name, {} if not dot or "." in option else {option: value})


def _dotted_names(kind: str) -> list[str]:
    catalog = CATALOGS[kind]
    return [f"{kind}.{name}" for entry in catalog.entries.values() for name in catalog.parameters(entry)]


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """`strategy: diloco` with `strategy.h: 50` becomes `strategy: {name: diloco, h: 50}`."""
    tree: dict[str, Any] = {}
    for key in sorted(flat, key=lambda key: key.count(".")):
        *parents, leaf = key.split(".")
        branch = tree
        for parent in parents:
            if not isinstance(name := branch.get(parent), dict):
                name = _DEFAULT_NAMES.get(parent) if name is None or is_null(name) else name
                branch[parent] = {"name": name}
            branch = branch[parent]
        branch[leaf] = flat[key]
    return tree


def is_null(value: object) -> bool:
    return str(value).lower() in ("null", "none", "~")
