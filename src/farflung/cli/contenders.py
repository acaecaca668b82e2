"""Turns several strategies, a grid of settings and seeds into the options of each run."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from farflung.cli.recipes import flatten, option_key, read_recipe
from farflung.cli.settings import checked_options, merged
from farflung.cli.shipped import find_recipe
from farflung.cli.vocabulary import is_null
from farflung.errors import BadInputError, suggestion
from farflung.report.runs import MOST_RUNS
from farflung.strategies.catalog import STRATEGIES, make_strategy
from farflung.training.options import Options
from farflung.validation import CountOrZero, checked


@dataclasses.dataclass(frozen=True)
class Contender:
    """One run. `label` names its strategy and what else sets it apart, and `settings` are its options as text."""

    label: str
    seed: str | None
    settings: dict[str, Any]
    options: Options

    @property
    def folder_name(self) -> str:
        name = re.sub(r"^\.|[^\w.=+-]+", "_", self.label.replace(" ", "_"))
        if len(name.encode()) > 150 or name != self.label.replace(" ", "_"):
            name = f"{name[:35]}-{hashlib.blake2b(self.label.encode(errors='replace'), digest_size=4).hexdigest()}"
        return name if self.seed is None else f"{name}-seed-{self.seed}"


@dataclasses.dataclass(frozen=True)
class _Request:
    """A recipe's or a command line's strategies, its grid, which holds the seeds, and its other options."""

    entries: list[dict[str, Any]]
    grid: dict[str, list[Any]]
    options: dict[str, Any]

    @classmethod
    def of(cls, values: dict[str, Any]) -> "_Request":
        options = {key: value for key, value in values.items() if key not in ("strategies", "seeds", "grid", "config")}
        grid = _grid(values.get("grid", {}), values.get("seeds"))
        entries = checked("strategies", values.get("strategies", []), list[Any]) + grid.pop("strategy", [])
        return cls(list(map(_entry, entries)), grid, options)

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in (self.options | self.grid).items() if key != "strategy"}


def make_contenders(typed: dict[str, Any], by_default: Sequence[str] = ()) -> list[Contender]:
    """An option goes to the strategies that take it, and is an error only if none does."""
    recipe = find_recipe(typed["config"]) if "config" in typed else None
    stored, asked = _Request.of(read_recipe(recipe) if recipe else {}), _Request.of(typed)
    for key in sorted(asked.grid.keys() & asked.options.keys()):
        raise BadInputError(f"{key} is given both alone and as several values. Keep one of them.")
    entries = _entries(asked, stored, by_default)
    _require_takers(asked.given, entries)
    _require_takers(stored.given, [*entries, *stored.entries, *_lone_entry(stored)])
    grid = {key: values for key, values in stored.grid.items() if key not in asked.given} | asked.grid
    if len(entries) * math.prod(map(len, grid.values())) > MOST_RUNS:
        raise BadInputError(f"The strategies, grid and seeds make more than {MOST_RUNS:,} runs. Compare fewer.")

    contenders: dict[tuple[str, str | None], Contender] = {}
    for entry, values in itertools.product(entries, itertools.product(*grid.values())):
        own, name = {key: value for key, value in entry.items() if key not in asked.given}, entry["strategy"]
        apart = own | _applying({key: value for key, value in zip(grid, values, strict=True) if key not in own}, name)
        parts = [f"{key.removeprefix('strategy.')}={apart[key]}" for key in apart if key not in ("strategy", "seed")]
        label, seed = " ".join([STRATEGIES.find(name)[0], *parts]), apart.get("seed")
        if (label, seed) not in contenders:
            settings = merged(_applying(asked.options, name) | apart, _applying(stored.options, name), recipe)
            contenders[label, seed] = Contender(label, seed, settings, checked_options(settings))
            make_strategy(contenders[label, seed].options.strategy)
    return list(contenders.values())


def _entries(asked: _Request, stored: _Request, by_default: Sequence[str]) -> list[dict[str, Any]]:
    """A strategy that is typed keeps the options that the recipe's entries of that name give it."""
    entries = []
    for entry in [*asked.entries, *_lone_entry(asked)]:
        name = STRATEGIES.find(entry["strategy"])[0]
        entries += [other | entry for other in stored.entries if STRATEGIES.find(other["strategy"])[0] == name] or [
            entry
        ]
    if not (entries := entries or stored.entries or _lone_entry(stored) or list(map(_entry, by_default))):
        raise BadInputError("Name the strategies to compare, as in: farflung compare ddp diloco sparta")
    return entries


def _lone_entry(request: _Request) -> list[dict[str, Any]]:
    return [_entry(request.options["strategy"])] if "strategy" in request.options else []


def _applying(options: dict[str, Any], strategy: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if _applies(key, strategy)}


def _require_takers(options: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    for key, value in options.items():
        if is_null(value) or any(_applies(key, entry["strategy"]) for entry in entries):
            continue
        if takers := [name for name in STRATEGIES.entries if _applies(key, name)]:
            raise BadInputError(f"None of these strategies takes {key}. It applies to {', '.join(takers)}.")
        kinds = [*STRATEGIES.entries.values(), *(STRATEGIES.find(entry["strategy"])[1] for entry in entries)]
        known = {f"strategy.{name}" for kind in kinds for name in STRATEGIES.parameters(kind)}
        raise BadInputError(f"No strategy has an option {key}. {suggestion(key, known, 'See farflung train --help.')}")


def _grid(grid: Any, seeds: Any) -> dict[str, list[Any]]:
    axes = {
        option_key(key): checked(f"grid.{key}", values, list[Any])
        for key, values in checked("grid", grid, dict[str, Any]).items()
    }
    if seeds is not None:
        axes["seed"] = seeds
    if "seed" in axes:
        axes["seed"] = list(map(str, checked("seeds", axes.pop("seed"), list[CountOrZero])))
    for key in [key for key, values in axes.items() if not values]:
        raise BadInputError(f"The grid has no value for {key}. List some, such as [1, 2].")
    return axes


def _entry(entry: Any) -> dict[str, Any]:
    """A name, or a mapping of `name` with options of that strategy and of the run."""
    given = flatten(entry) if isinstance(entry, dict) else {"name": entry}
    if not isinstance(name := given.pop("name", None) or given.pop("strategy", None), str):
        raise BadInputError(f"Each of the strategies needs a name, and {entry!r} has none.")
    own = STRATEGIES.parameters(STRATEGIES.find(name)[1])
    return {"strategy": name, **{f"strategy.{key}" if key.split(".")[0] in own else key: v for key, v in given.items()}}


def _applies(key: str, strategy: str) -> bool:
    kind, (root, _, option) = STRATEGIES.find(strategy)[1], key.partition(".")
    if root == "strategy" and option:
        return option.split(".")[0] in STRATEGIES.parameters(kind)
    if root in ("optimizer", "param_groups"):
        return not getattr(kind, "own_update", False)
    return root not in ("outages", "outage_probability") or getattr(kind, "survives_outages", False)
