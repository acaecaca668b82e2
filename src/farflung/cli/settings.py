"""Merges a recipe with the command line, and turns the result into options."""

from pathlib import Path
from typing import Any

from farflung.choices import PYTHON_OBJECT, refuse_python_object
from farflung.cli.overrides import not_overridden
from farflung.cli.recipes import read_recipe
from farflung.cli.vocabulary import CATALOGS, FIELDS, is_null
from farflung.data.catalog import DEFAULT_DATA
from farflung.errors import BadInputError, suggestion
from farflung.training.options import Options, refuse_rivals
from farflung.validation import annotations_of, checked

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
    stored = not_overridden(stored, typed)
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
