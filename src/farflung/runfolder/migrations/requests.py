"""`.asked.json`, in which `compare` and `tune` record the options that a run was asked for."""

from collections.abc import Mapping
from typing import Any

_OF_THE_OUTER_SYNC = ("density", "fragments", "pattern", "delay", "mixing")


def withheld_options(request: Mapping[str, Any]) -> set[str]:
    """The shared options that the run did not get. In version 1, some strategies left these to the others."""
    options = request.get("options")
    if request.get("format_version") != 1 or not isinstance(options, dict):
        return set()
    names = ("compress",) if options.get("strategy") == "ddp" else _OF_THE_OUTER_SYNC
    return {f"strategy.{name}" for name in names} - options.keys()
