"""Names what differs between two sets of facts."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple


class Difference(NamedTuple):
    """A key and its two values. A value is None on the side that lacks the key."""

    key: str
    first: Any
    second: Any

    def describe(self, first_place: str, second_place: str) -> str:
        return f"{self.key} is {_shown(self.first)} {first_place} but {_shown(self.second)} {second_place}"


def find_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> Difference | None:
    """Finds the first key whose values differ."""
    for key in {**first, **second}:
        if first.get(key) != second.get(key):
            return Difference(key, first.get(key), second.get(key))
    return None


def first_difference(
    first: Mapping[str, Any], second: Mapping[str, Any], first_place: str, second_place: str
) -> str | None:
    """Describes the first key whose values differ."""
    difference = find_difference(first, second)
    return None if difference is None else difference.describe(first_place, second_place)


def _shown(value: Any) -> str:
    if value is None:
        return "absent"
    shortener = reprlib.Repr()
    shortener.maxstring = 120
    return shortener.repr(value)
