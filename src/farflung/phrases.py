"""Turns sizes, users' names and other libraries' errors into text for a message."""

import re


def format_bytes(count: float) -> str:
    """A size in decimal units, such as `17.3 MB`."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5 or unit == "PB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a user's file cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


def one_line(reason: object) -> str:
    return " ".join(str(reason).split())
