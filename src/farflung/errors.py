"""The errors that farflung raises on purpose. Each message names the cause and, where there is one, the fix."""

import difflib
from collections.abc import Iterable


class FarflungError(Exception):
    """The base of farflung's own errors."""


class BadInputError(FarflungError, ValueError):
    """An option, a file or an object that farflung cannot work with. The command exits with 2."""


class RunFailedError(FarflungError, RuntimeError):
    """Training started but could not go on. The command exits with 1."""


class PeerLostError(RunFailedError):
    """Another process of the run died or went silent."""


class Interrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped the run at the end of a step. The command exits with 130."""


def suggestion(wrong: str, known: Iterable[str], fallback: str | None = None) -> str:
    """A sentence that offers the name nearest to `wrong`, or else `fallback`, or else all of them."""
    names = list(known)
    for nearest in difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest}?"
    return fallback or f"Choose from: {', '.join(names)}."


def require_format(what: object, found: object, known: int) -> None:
    """Refuses a stored file of another format version."""
    if str(found) != str(known):
        raise BadInputError(f"{what} has format {found}, which needs a newer farflung.")
