"""Runs side by side: priced on one network, and joined where they differ only by their seed."""

import contextlib
import dataclasses
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farflung.errors import BadInputError
from farflung.network.clock import Clock, run_clock
from farflung.network.descriptions import PRICING_OPTIONS, Pricing
from farflung.phrases import printable
from farflung.report.runs import Run, is_number


@dataclasses.dataclass(frozen=True)
class Priced:
    """`clock` is None if the folder lacks some of the run's rounds, or the network cannot hold its nodes."""

    run: Run
    clock: Clock | None

    def seconds_to(self, accuracy: float) -> float | None:
        step = next((step for step, value in self.run.series("val_accuracy").items() if value >= accuracy), None)
        return None if step is None or self.clock is None else self.clock.at(step)

    @property
    def saving(self) -> float | None:
        """How many times fewer bytes it sent than an all-reduce of the gradients in every step would."""
        record, sent = self.run.record, self.run.latest("bytes_sent_per_node")
        if record is None or sent is None or record.num_nodes == 1:
            return None
        dense = self.run.steps * 2 * (record.num_nodes - 1) / record.num_nodes * record.weight_bytes
        return dense / sent if sent else math.inf


@dataclasses.dataclass(frozen=True)
class Group:
    """Its figures are over the seeds that finished, or over all if none has."""

    name: str
    members: list[Priced]

    @property
    def counted(self) -> list[Priced]:
        return [member for member in self.members if member.run.summary] or self.members

    @property
    def status(self) -> str:
        unfinished = [member.run for member in self.members if not member.run.summary]
        if not unfinished:
            return "finished"
        word = "failed" if all(run.failure for run in unfinished) else "unfinished"
        return word if len(unfinished) == len(self.members) else f"{len(unfinished)} of {len(self.members)} {word}"

    def values(self, read: Callable[[Priced], float | None]) -> list[float]:
        """Empty unless every seed has the figure."""
        values = [value for member in self.counted if (value := read(member)) is not None]
        return values if len(values) == len(self.counted) else []

    def mean(self, read: Callable[[Priced], float | None]) -> float | None:
        return statistics.fmean(values) if (values := self.values(read)) else None

    def spread(self, read: Callable[[Priced], float | None]) -> float | None:
        return statistics.stdev(values) if len(values := self.values(read)) > 1 else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    target: float | None
    notes: list[str]

    def differing_settings(self) -> dict[str, list[str]]:
        """Each group's value of the settings that are not the same for all."""
        runs = [[member.run for member in group.members] for group in self.groups]
        keys = dict.fromkeys(key for some in runs for run in some for key in run.settings if key not in PRICING_OPTIONS)
        keys = dict.fromkeys(sorted(keys, key=lambda key: not key.startswith("strategy")))
        table = {
            printable(key): [", ".join(dict.fromkeys(_text(run.settings.get(key)) for run in some)) for some in runs]
            for key in keys
        }
        return {key: values for key, values in table.items() if len(set(values)) > 1}


def latest(key: str) -> Callable[[Priced], float | None]:
    return lambda member: member.run.latest(key)


def of_summary(key: str) -> Callable[[Priced], float | None]:
    return lambda member: member.run.summary[key] if is_number(member.run.summary.get(key)) else None


def compare_runs(runs: Sequence[Run], typed: Pricing, target: float | None = None, inherit: bool = True) -> Comparison:
    """With `inherit`, what is not typed comes from the runs: each one's step time, and the first one's network."""
    own = [_own_pricing(run) if inherit else Pricing() for run in runs]
    links, stored = typed, next((pricing for pricing in own if pricing.names_links), Pricing())
    if typed.network is None and not (typed.bandwidth and isinstance(stored.network, Mapping)):
        links = Pricing.of(vars(stored) | {key: value for key, value in vars(typed).items() if value})
    described, members = [], []
    for run, pricing in zip(runs, own, strict=True):
        step_seconds = typed.step_seconds() or pricing.step_seconds() or run.latest("compute_seconds_per_step") or 0
        clock = None
        if run.record and step_seconds > 0 and run.record.covers(run.steps, run.latest("bytes_sent_per_node") or 0):
            try:
                network = links.links(run.record.num_nodes)
            except BadInputError as error:
                if typed.names_links:
                    raise BadInputError(f"Cannot price {run.name}. {error}") from None
            else:
                clock = run_clock(run.record.traffic, run.steps, network, step_seconds)
                described.append(network.description)
        members.append(Priced(run, clock))
    groups = _grouped(members)

    notes = []
    if described:
        paces = list(dict.fromkeys(typed.step_time or pricing.step_time or "what it measured" for pricing in own))
        warning = " These differ, so set --step-time to compare the runs." * (len(paces) > 1)
        notes.append(f"Times are simulated for {described[0]}. A run's step time is {' or '.join(paces)}.{warning}")
    if unpriced := [member.run.name for member in members if member.clock is None and member.run.rows]:
        notes.append(f"No time for {', '.join(unpriced)}: rounds are missing, or the network has another node count.")
    if any(len(group.counted) > 1 for group in groups):
        notes.append("Figures are means over seeds, and ± is their standard deviation.")
    notes += [f"{run.name} failed: {run.failure}" for run in runs if run.failure]
    return Comparison(groups, target or _default_target(groups), list(map(printable, notes)))


def _own_pricing(run: Run) -> Pricing:
    with contextlib.suppress(BadInputError):
        return Pricing.of(run.settings, reads_files=False)
    return Pricing()


def _default_target(groups: list[Group]) -> float | None:
    """95% of the best accuracy, down to a whole percent."""
    best = max((group.mean(latest("val_accuracy")) or 0 for group in groups), default=0)
    return math.floor(95 * best) / 100 or None


def _grouped(members: list[Priced]) -> list[Group]:
    """Seeds of one setting must also be named alike, since the settings cannot tell two Python objects apart."""
    alike = defaultdict(list)
    for member in members:
        settings = {key: value for key, value in member.run.settings.items() if key not in ("seed", *PRICING_OPTIONS)}
        stem, settings["numbered"] = re.subn(r"[\W_]*(seed[\W_]*)?\d+$", "", member.run.name)
        by_name_alone = re.search(r"seed[\W_]*\d+$", member.run.name) and not member.run.rows
        alike[stem, None if by_name_alone else json.dumps(settings, sort_keys=True, default=str)].append(member)
    for stem, _ in [key for key in alike if key[1] is None]:  # Runs that failed before they wrote their settings.
        if siblings := [key for key in alike if key[0] == stem and key[1] is not None]:
            alike[siblings[0]] += alike.pop((stem, None))
    groups = []
    for (stem, _), some in alike.items():
        if len(some) > 1 and len({str(member.run.settings.get("seed")) for member in some}) == len(some):
            named_alone = stem and sum(key[0] == stem for key in alike) == 1
            groups.append(Group(stem if named_alone else ", ".join(member.run.name for member in some), some))
        else:
            groups += [Group(member.run.name, [member]) for member in some]
    return groups


def _text(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
    return printable(text if len(text) <= 80 else f"{text[:79]}…")
