"""Reads a YAML recipe into the same flat text that the command line gives."""

import os
import re
from pathlib import Path
from typing import Any

from farflung.errors import BadInputError, require_format
from farflung.training.storage.folder import FORMAT_VERSION
from farflung.yaml_files import read_mapping

_KEPT_WHOLE = ("param_groups", "outages", "network", "grid")  # Their keys are not options of theirs.
_PATHS = ("data", "data_dir", "out", "init_from", "network")


def read_recipe(path: Path) -> dict[str, Any]:
    """The recipe's values, as text, by dotted option name."""
    content = read_mapping(path, "recipe")
    try:
        values = flatten(content)
        values |= {key: _expanded(key, values[key]) for key in _PATHS if isinstance(values.get(key), str)}
    except BadInputError as error:
        raise BadInputError(f"Cannot use the recipe {path}: {error}.") from None
    require_format(f"The recipe {path}", values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return values


def option_key(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_")


def _expanded(key: str, path: str) -> str:
    """Replaces ${NAME}, $NAME and ${NAME:-default} from the environment, and $$ with $."""

    def replace(match: re.Match[str]) -> str:
        name, default = match["braced"] or match["bare"], match["default"]
        value = (os.environ.get(name) or default) if name else "$"
        if value is None:
            raise BadInputError(f"{key} needs the environment variable {name}; set it, or write $$ for a dollar sign")
        return value

    return re.sub(r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>\w+)(?::-(?P<default>[^}]*))?\})", replace, path)


def flatten(mapping: dict[str, Any], parent: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for spelling, value in mapping.items():
        key = parent if parent and spelling == "name" else f"{parent}.{option_key(spelling)}".lstrip(".")
        entries = flatten(value, key) if isinstance(value, dict) and key not in _KEPT_WHOLE else {key: value}
        for repeated in entries.keys() & flat.keys():
            raise BadInputError(f"the key {repeated} is repeated in another spelling; keep one")
        flat |= entries
    return flat
