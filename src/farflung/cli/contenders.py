"""Turns several strategies, a grid of settings and seeds into the options of each run."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from farflung.cli.recipes import flatten, option_key, read_recipe
from farflung.cli.settings import checked_options, is_null, merged
from farflung.cli.shipped import find_recipe
from farflung.errors import BadInputError, suggestion
from farflung.report.runs import MOST_RUNS
from farflung.strategies.catalog import STRATEGIES, make_strategy
from farflung.training.options import Options
from farflung.validation import CountOrZero, checked

_OWN_KEYS = ("strategies", "seeds", "grid")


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


def make_contenders(typed: dict[str, Any], by_default: Sequence[str] = ()) -> list[Contender]:
    """An option goes to the strategies that take it, and is an error only if none does."""
    typed, config = dict(typed), typed.get("config")
    recipe = None if config is None else find_recipe(typed.pop("config"))
    stored = read_recipe(recipe) if recipe else {}
    own = [{key: values.pop(key) for key in _OWN_KEYS if key in values} for values in (stored, typed)]
    grid = _grid(own[0].get("grid", {}), own[0].get("seeds"))
    grid = {key: values for key, values in grid.items() if key not in typed} | _grid(
        own[1].get("grid", {}), own[1].get("seeds")
    )
    for key in sorted(grid.keys() & typed.keys()):
        raise BadInputError(f"{key} is given both alone and as several values. Keep one of them.")
    entries = [*own[1].get("strategies", []), *([typed.pop("strategy")] if "strategy" in typed else [])]
    in_recipe = checked("strategies", own[0].get("strategies", []), list[Any]) + grid.pop("strategy", [])
    entries = entries or in_recipe or ([stored["strategy"]] if "strategy" in stored else list(by_default))
    if not entries:
        raise BadInputError("Name the strategies to compare, as in: farflung compare ddp diloco sparta")
    if len(entries) * math.prod(map(len, grid.values())) > MOST_RUNS:
        raise BadInputError(f"The strategies, grid and seeds make more than {MOST_RUNS:,} runs. Compare fewer.")

    contenders: dict[tuple[str, str | None], Contender] = {}
    taken: set[str] = set()
    for entry, values in itertools.product(map(_entry, entries), itertools.product(*grid.values())):
        point = {key: value for key, value in zip(grid, values, strict=True) if key not in entry}
        entry = {key: value for key, value in entry.items() if key not in typed}
        chosen = {
            key: value for key, value in (point | entry | typed).items() if _applies(key, value, entry["strategy"])
        }
        taken |= {key for key in (*grid, *typed) if _applies(key, "", entry["strategy"])}
        base = {key: value for key, value in stored.items() if _applies(key, value, entry["strategy"])}
        taken |= base.keys()
        apart = {key: chosen[key] for key in (*entry, *point) if key in chosen and key not in ("strategy", "seed")}
        label = " ".join([STRATEGIES.find(entry["strategy"])[0], *(f"{_short(k)}={v}" for k, v in apart.items())])
        if (label, seed := point.get("seed")) not in contenders:
            settings = merged(chosen | entry if len(entry) > 1 else chosen, base, recipe)
            contenders[label, seed] = Contender(label, seed, settings, checked_options(settings))
            make_strategy(contenders[label, seed].options.strategy)
    from_recipe = stored if in_recipe and "strategy" not in stored and entries is in_recipe else {}
    for key in sorted({*grid, *typed, *from_recipe} - taken):
        first = next(iter(contenders.values()))
        if key.startswith("strategy.") and len(entries) == 1:
            STRATEGIES.check(first.settings["strategy"], {key.split(".")[1]: None})
        raise BadInputError(_nobody_takes(key))
    return list(contenders.values())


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


def _applies(key: str, value: Any, strategy: str) -> bool:
    kind, (root, _, option) = STRATEGIES.find(strategy)[1], key.partition(".")
    if root == "strategy" and option:
        return option.split(".")[0] in STRATEGIES.parameters(kind)
    if root in ("optimizer", "param_groups") and not is_null(value):
        return not getattr(kind, "own_update", False)
    return root not in ("outages", "outage_probability") or getattr(kind, "survives_outages", False)


def _nobody_takes(key: str) -> str:
    takers = [name for name in STRATEGIES.entries if _applies(key, "", name)]
    if not takers:
        known = {f"strategy.{name}" for entry in STRATEGIES.entries.values() for name in STRATEGIES.parameters(entry)}
        return f"No strategy has an option {key}. {suggestion(key, known, 'See farflung train --help.')}"
    return f"None of these strategies takes {key}. It applies to {', '.join(takers)}."


def _short(key: str) -> str:
    return key.removeprefix("strategy.")
