"""Merges a recipe with the command line, and turns the result into options."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farflung._util.choices import PYTHON_OBJECT, is_plain, option_types, refuse_python_object
from farflung._util.validation import ChosenWithout
from farflung.comm.live.arbiter import Rules
from farflung.config.option import Flat, changed, is_null
from farflung.config.options import FLAGS, OPTIONS, Options
from farflung.config.recipes import SEARCH_KEYS, SEVERAL_RUNS
from farflung.errors import BadInputError, suggestion
from farflung.strategies.catalog import admits, default_optimizer
from farflung.strategies.core import Strategy

_REFUSALS = {
    "resume": "which goes on with the run as it is. To branch off, use farflung train --init-from RUN",
    "compare": "which goes on by itself when it is given the same out",
    "plan": "which trains and writes nothing. Leave it out",
}


def refuse_keys_of_others(command: str, given: Flat) -> None:
    for key in sorted(given.keys() & {*SEARCH_KEYS} if command != "tune" else ()):
        raise BadInputError(f"{key} describes a search. Use farflung tune, or leave it out.")
    for key in sorted(given.keys() & {*SEVERAL_RUNS} if command == "train" else ()):
        raise BadInputError(f"{key} describes several runs. Use farflung compare, or leave it out.")


def merged(typed: dict[str, Any], recipe: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """What the command line replaces is dropped from the recipe, with whatever only made sense beside it."""
    typed, recipe = _with_names(typed), _with_names(recipe)
    if implied := default_optimizer((recipe | typed).get("strategy")):
        source = typed if _is_news("strategy", recipe, typed) else recipe
        source["optimizer"] = source.get("optimizer") or implied
    known = _known(typed, recipe)
    kept = {key: value for key, value in recipe.items() if not _overridden(key, recipe, typed, known)}
    try:
        _check(kept, typed, str)
    except BadInputError as error:
        raise BadInputError(f"In the recipe {path}: {error}") from None
    _check(typed, kept, lambda key: "--" + key.replace("_", "-"))
    return kept | typed


def _with_names(values: Flat) -> dict[str, Any]:
    catalogs = {name: option.catalog for name, option in FLAGS.items() if option.catalog}
    return {key: catalogs[key].as_name(value) if key in catalogs else value for key, value in values.items()}


def options_from(flat: Flat) -> Options:
    """`strategy: diloco` with `strategy.h: 50` becomes `strategy: {name: diloco, h: 50}`."""
    tree: dict[str, Any] = {}
    for key in sorted(flat, key=lambda key: key.count(".")):
        *parents, leaf = key.split(".")
        branch = tree
        for parent in parents:
            if not isinstance(name := branch.get(parent), dict):
                name = getattr(Options, parent, None) if is_null(name) else name
                branch[parent] = {} if name is None else {"name": name}
            branch = branch[parent]
        branch[leaf] = dict(flat[key]) if type(flat[key]) is dict else flat[key]  # Options may be added to it.
    return Options(**tree)


def _known(typed: Flat, recipe: Flat) -> dict[str, Any]:
    """The values of the options, and the facts that follow from the typed ones. `_check` names a bad value later."""
    known = {name: option.default for name, option in FLAGS.items()}
    known |= {name: typed[name] for name in typed.keys() & (OPTIONS.keys() - FLAGS.keys())}
    for name in FLAGS.keys() & {*typed, *recipe}:
        with contextlib.suppress(BadInputError):
            value = FLAGS[name].checked(typed.get(name, recipe.get(name)))
            known[name] = known[name] if value is None else value
            known |= FLAGS[name].implies(str(known[name])) if _is_news(name, recipe, typed) else {}
    return known


def _is_news(name: str, recipe: Flat, typed: Flat) -> bool:
    return name in typed and (name not in recipe or changed(name, recipe, typed))


def _overridden(key: str, recipe: Flat, typed: Flat, known: dict[str, Any]) -> bool:
    name, _, inner = key.partition(".")
    if key in typed or not (option := FLAGS.get(name)):
        return key in typed
    replacing = {*option.excludes, *option.chosen_for}
    replacing |= {other for other in typed if other in FLAGS and name in FLAGS[other].excludes}
    news = {each for each in known if each not in FLAGS or _is_news(each, recipe, typed)}
    if replacing & typed.keys() or any(news & {*need.subjects.split()} and need.fails(known) for need in option.needs):
        return True
    if not (inner and option.catalog):
        return bool(is_null(typed.get(option.cleared_with, "")) or option.dropped(recipe, typed))
    with contextlib.suppress(BadInputError):
        target = option.catalog.find(str(known[name]))[1]
        taken = {} if is_null(typed.get(name, "")) else option.catalog.parameters(target)
        notes = getattr(option_types(target).get(inner), "__metadata__", ())
        others = [f"{name}.{note.other}" for note in notes if _adds_another(name, note, typed)]
        if changed(name, recipe, typed) and inner.partition(".")[0] not in taken:
            return True
        is_swapped = name == "strategy" and changed(name, recipe, typed)
        if is_swapped and not admits(typed[name], inner, recipe[key]):
            return True
        return any(is_null(recipe.get(other)) for other in others)
    return changed(name, recipe, typed)


def _adds_another(name: str, note: object, typed: Flat) -> bool:
    """Whether the note says that an option was chosen without another, which the command line now gives."""
    if not isinstance(note, ChosenWithout):
        return False
    other = f"{name}.{note.other}"
    has_options = any(key.startswith(f"{other}.") for key in typed)
    return other in typed and (typed[other] != note.default or has_options)


def _check(values: Flat, others: Flat, spell: Callable[[str], str]) -> None:
    """Checks each value alone, so that an error can say where it came from."""
    for key, value in values.items():
        refuse_python_object(key, value)
        name, dot, inner = key.partition(".")
        if key in OPTIONS and is_object(key, value):
            continue  # The options check it.
        if not (option := FLAGS.get(name)) or (dot and not option.catalog):
            raise BadInputError(f"There is no option {spell(key)}. {_nearest(key, spell)}")
        if not option.catalog:
            option.checked(value, spell(key))
        elif (chosen := values.get(name, others.get(name, option.default))) is None and dot:
            if name == "optimizer":
                continue  # Its name follows from the model, and the job checks it.
            raise BadInputError(f"{spell(key)} needs {spell(name)}. Set that too.")
        elif not isinstance(chosen, str):
            if not (chosen is None or isinstance(chosen, Strategy | dict | Path)):
                raise BadInputError(f"{spell(name)} must be one name{f', for {spell(key)} to apply' * bool(dot)}.")
        elif not (chosen.startswith(PYTHON_OBJECT) or ((option.optional or not option.default) and is_null(chosen))):
            option.catalog.check(chosen, {} if not dot or "." in inner else {inner: value})


def is_object(key: str, value: object) -> bool:
    """Whether it comes from Python, and no recipe could hold it."""
    if key in OPTIONS.keys() - FLAGS.keys():
        return not isinstance(value, str)
    if isinstance(value, dict | list | tuple):
        return any(is_object(key, item) for item in (value.values() if isinstance(value, dict) else value))
    return not (is_plain(value) or isinstance(value, Path))


def require_applicable(command: str, typed: Flat) -> None:
    like = "compare" if command == "tune" else command
    for key in [key for key in typed if key in OPTIONS and like in OPTIONS[key].refused_by]:
        raise BadInputError(f"{key} does not apply to {command}, {OPTIONS[key].why or _REFUSALS[like]}.")


def _nearest(key: str, spell: Callable[[str], str]) -> str:
    if (negated := FLAGS.get(key.removeprefix("no_"))) and negated.annotation is bool:
        return f"Did you mean {spell(negated.name)} false?"
    if key in {field.name for field in dataclasses.fields(Rules)}:
        return "It is an option of farflung coordinator."
    catalogs = [option.catalog for option in FLAGS.values() if option.catalog]
    dotted = [
        f"{each.kind}.{name}" for each in catalogs for one in each.entries.values() for name in each.parameters(one)
    ]
    for name in [name for name in dotted if name.partition(".")[2] == key.lower()]:
        return f"Did you mean {spell(name)}?"
    return suggestion(spell(key), map(spell, [*FLAGS, *dotted]), "See farflung train --help.")
