"""Networks as users give them: a bandwidth and a latency, a preset, or a file of sites."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from farflung.errors import BadInputError, suggestion
from farflung.network.links import Network
from farflung.network.units import format_rate, format_seconds, parse_rate, parse_seconds
from farflung.validation import Count, CountOrZero, checked
from farflung.yaml_files import read_mapping

FORMAT_VERSION = 1
MOST_SITES = 256
PRESETS = {
    "data-centre": {"up": "25Gbit", "down": "25Gbit", "latency": "0.1ms"},
    "cross-region": {"up": "1Gbit", "down": "1Gbit", "latency": "80ms"},
    "home-broadband": {"up": "20Mbit", "down": "200Mbit", "latency": "40ms"},
}
DEFAULT_PRESET = "cross-region"

_OTHER_SPELLINGS = {"data-center": "data-centre", "datacenter": "data-centre", "datacentre": "data-centre"}
_Slowdown = Annotated[float, Field(gt=0, le=1e6)]


@dataclasses.dataclass(frozen=True)
class Pricing:
    """The options that say what a run is priced on. `network` is a preset's name, or the content of a file."""

    network: str | Mapping[str, Any] | None = None
    bandwidth: str | None = None
    latency: str | None = None
    step_time: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], reads_files: bool = True) -> "Pricing":
        """Takes its options from these settings, and checks all that does not depend on the node count."""
        given = {name: settings.get(name) for name in PRICING_OPTIONS}
        if given["network"] is not None and not isinstance(given["network"], Mapping):
            given["network"] = _preset_or_file(str(given["network"]), reads_files)
        pricing = cls(**given)
        if isinstance(pricing.network, Mapping) and (pricing.bandwidth or pricing.latency):
            raise BadInputError("The network file gives every link. Leave out bandwidth and latency, or edit the file.")
        for name, parse in (("bandwidth", parse_rate), ("latency", parse_seconds)):
            if given[name] is not None:
                parse(name, given[name])
        pricing.step_seconds()
        return pricing

    @property
    def names_links(self) -> bool:
        return self.network is not None or self.bandwidth is not None

    def step_seconds(self) -> float | None:
        return None if self.step_time is None else parse_seconds("step_time", self.step_time, may_be_zero=False)

    def links(self, num_nodes: int) -> Network:
        if isinstance(self.network, Mapping):
            try:
                return _from_sites(self.network, num_nodes)
            except BadInputError as error:
                raise BadInputError(f"In the network file: {error}") from None
        preset = self.network or (None if self.bandwidth else DEFAULT_PRESET)
        values = PRESETS.get(preset or "", {"latency": "0"})
        up, down = (parse_rate("bandwidth", self.bandwidth or values[way]) for way in ("up", "down"))
        latency = parse_seconds("latency", self.latency or values["latency"])
        rates = format_rate(up) if up == down else f"{format_rate(up)} up and {format_rate(down)} down"
        text = f"{rates} per node, {format_seconds(latency) if latency else 'no'} latency"
        matrices = [np.full((1, 1), value) for value in (up, down, latency)]
        sites = np.zeros(num_nodes, dtype=int)
        return Network(
            f"{preset} ({text})" if preset else text, sites, matrices[0], matrices[1], matrices[2], sites + 1.0
        )


PRICING_OPTIONS = tuple(field.name for field in dataclasses.fields(Pricing))


def _preset_or_file(name: str, reads_files: bool) -> str | dict[str, Any]:
    spelling = "-".join(name.lower().replace("_", " ").split())
    if (spelling := _OTHER_SPELLINGS.get(spelling, spelling)) in PRESETS:
        return spelling
    path = Path(name).expanduser()
    if not (reads_files and (path.suffix or path.is_file())):
        advice = suggestion(spelling, PRESETS, f"Give a YAML file of sites, or one of: {', '.join(PRESETS)}.")
        raise BadInputError(f"There is no network {name!r}. {advice}")
    return read_mapping(path, "network file")


def _from_sites(content: Mapping[str, Any], num_nodes: int) -> Network:
    content = _section("the file", content, ("format_version", "sites", "between", "links", "slow_nodes"), ("sites",))
    if (version := str(content.get("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise BadInputError(f"its format_version is {version}. Write 1, or if a newer farflung made it, use that.")
    named = {str(name): site for name, site in _section("sites", content["sites"]).items()}
    if not 0 < len(named) <= MOST_SITES:
        raise BadInputError(f"sites must name from 1 to {MOST_SITES} sites.")
    keys = ("nodes", "bandwidth", "latency", "up", "down", "slowdown")
    sites = {name: _section(f"sites.{name}", site, keys, ("nodes",)) for name, site in named.items()}
    counts = [checked(f"sites.{name}.nodes", site["nodes"], Count) for name, site in sites.items()]
    if sum(counts) != num_nodes:
        raise BadInputError(f"its sites have {sum(counts):,} nodes, and the run has {num_nodes:,}. Make them equal.")

    rates, latency = _between_sites(content, list(sites))
    up, down, slowdowns = rates.copy(), rates.copy(), []
    for index, (name, site) in enumerate(sites.items()):
        for way, limited in (("up", up[index]), ("down", down[:, index])):
            if way in site:
                limited[:] = np.minimum(limited, parse_rate(f"sites.{name}.{way}", site[way]))
        if counts[index] > 1 and "bandwidth" not in site:
            raise BadInputError(f"sites.{name} has several nodes, so it needs the bandwidth among them.")
        inside = parse_rate(f"sites.{name}.bandwidth", site["bandwidth"]) if "bandwidth" in site else np.inf
        up[index, index] = down[index, index] = inside
        latency[index, index] = parse_seconds(f"sites.{name}.latency", site.get("latency", "0"))
        slowdowns.append(checked(f"sites.{name}.slowdown", site.get("slowdown", 1), _Slowdown))
    slowdown = np.repeat(slowdowns, counts)
    for node, factor in checked("slow_nodes", content.get("slow_nodes", {}), dict[CountOrZero, _Slowdown]).items():
        if node >= num_nodes:
            raise BadInputError(f"slow_nodes names node {node}, but the ids run from 0 to {num_nodes - 1}.")
        slowdown[node] = factor
    description = f"the sites {', '.join(sites)}" if len(sites) <= 6 else f"{len(sites)} sites"
    return Network(description, np.repeat(np.arange(len(sites)), counts), up, down, latency, slowdown)


def _between_sites(content: Mapping[str, Any], names: list[str]) -> tuple[Any, Any]:
    def read(where: str, link: Mapping[str, Any]) -> tuple[float, float]:
        return parse_rate(f"{where}.bandwidth", link["bandwidth"]), parse_seconds(
            f"{where}.latency", link.get("latency", 0)
        )

    values, usual = np.full((len(names), len(names), 2), np.nan), {}
    if "between" in content:
        usual = _section("between", content["between"], ("bandwidth", "latency"), ("bandwidth",))
        values[:] = read("between", usual)
    seen = set()
    for number, link in enumerate(checked("links", content.get("links", []), list[Any]), 1):
        where = f"link {number}"
        link = _section(where, link, ("sites", "bandwidth", "latency"), ("sites",) if usual else ("sites", "bandwidth"))
        ends = checked(f"{where}.sites", link["sites"], tuple[str, str])
        for end in set(ends) - set(names):
            raise BadInputError(f"{where} names {end!r}, which is no site. {suggestion(end, names)}")
        if ends[0] == ends[1] or frozenset(ends) in seen:
            raise BadInputError(f"{where} must join two different sites that no other link joins.")
        seen.add(frozenset(ends))
        first, second = map(names.index, ends)
        values[first, second] = values[second, first] = read(where, usual | link)
    for first, second in np.argwhere(np.isnan(values[..., 0]) & ~np.eye(len(names), dtype=bool))[:1]:
        raise BadInputError(f"nothing joins {names[first]} and {names[second]}. Add `between`, or an entry in `links`.")
    return values[..., 0], values[..., 1].copy()


def _section(where: str, value: Any, known: Collection[str] = (), needed: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise BadInputError(f"{where} must hold lines of the form `key: value`.")
    section = {str(key).strip().lower().replace("-", "_") if known else key: item for key, item in value.items()}
    for key in sorted(section.keys() - known) if known else ():
        raise BadInputError(f"{where} has no key {key!r}. {suggestion(key, known)}")
    for key in sorted(needed - section.keys()):
        raise BadInputError(f"{where} needs the key {key}.")
    return section
