"""The parts of `--help` that are worked out from types and catalogs."""

import functools
import inspect
import shutil
import textwrap
import typing
from typing import Any

from farflung.choices import Catalog
from farflung.cli.vocabulary import CATALOGS

_METAVARS = {"normalize": "none|X,X", "sharding": "MODE", "mesh": "BxHxW", "bandwidth": "RATE", "network": "NAME|FILE"}
_METAVARS |= {"latency": "TIME", "step_time": "TIME"}


def metavar_of(name: str, annotation: Any) -> str:
    if name in _METAVARS:
        return _METAVARS[name]
    for part in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(part) is typing.Literal:
            return "|".join(typing.get_args(part))
    if annotation is bool:
        return "true|false"
    if name in CATALOGS:
        return "NAME"
    kinds = {"list[": "N,N", "Path": "PATH", "Annotated[int": "N", "Annotated[float": "X"}
    return next((metavar for kind, metavar in kinds.items() if kind in str(annotation)), "TEXT")


def catalog_help(catalog: Catalog) -> str:
    other = "a folder or a file" if catalog.kind == "data" else "an import path"
    lines = [f"--{catalog.kind} NAME (or {other}), with --{catalog.kind}.OPTION:"]
    width = max(40, shutil.get_terminal_size().columns - 22)
    for name, entry in catalog.entries.items():
        ours = entry.__module__.startswith("farflung")
        summary = " ".join((inspect.getdoc(entry) or "").split("\n\n")[0].split()) if ours else ""
        if isinstance(entry, functools.partial):
            changes = ", ".join(f"{key}={value}" for key, value in entry.keywords.items())
            lines.append(f"  {name:<18}{catalog.name_of(entry.func)} with {changes}")
            continue
        defaults = {
            key: parameter.default
            for key, parameter in catalog.parameters(entry).items()
            if ours or parameter.kind is not parameter.KEYWORD_ONLY
        }
        if catalog.kind == "strategy":  # Some defaults are filled in when the strategy is made.
            defaults = vars(entry())
        options = [
            key.replace("_", "-") + ("" if value is None else f"={value}".replace(" ", "").lower())
            for key, value in defaults.items()
        ]
        text = [
            line
            for part in (summary, ", ".join(options))
            for line in textwrap.wrap(part, width, break_on_hyphens=False)
        ]
        if len(name) >= 18:  # Too long for its column.
            lines, name = [*lines, f"  {name}"], ""
        lines += [f"  {name if index == 0 else '':<18}{line}" for index, line in enumerate(text)]
    return "\n".join(lines)
