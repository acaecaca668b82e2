"""Tells which of a variant's settings name files or folders, whose content counts and whose path does not."""

import os
from collections.abc import Mapping
from typing import Any

from farflung.data.catalog import DATA
from farflung.models.catalog import MODELS
from farflung.models.from_transformers import is_folder
from farflung.strategies.parts.topologies import NAMES


def places_in(settings: Mapping[str, Any]) -> set[str]:
    """Gives the options whose value is a path that exists. A built-in name wins over a file that is called the same."""
    places = set()
    for option, value in settings.items():
        if option == "data":
            value = DATA.as_name(value)  # Several paths become one name.
        if isinstance(value, str | os.PathLike) and _is_place(option, os.fspath(value)):
            places.add(option)
    return places


def _is_place(option: str, name: str) -> bool:
    exists = os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  (These never raise.)
    match option:
        case "data":
            return DATA.path_in(name) is not None
        case "model":
            return exists and name.lower() not in MODELS.entries and is_folder(name)
        case "strategy.topology":
            return exists and name.lower() not in NAMES
        case _:
            return exists and option == "tokenizer"
