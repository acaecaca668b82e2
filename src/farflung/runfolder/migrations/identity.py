"""Identities that were recorded before farflung compared models and tokenizers by their files."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from farflung._util.choices import is_plain
from farflung.runfolder.identity import CONTENT, OF_THE_MODEL, RunIdentity
from farflung.strategies.catalog import default_options
from farflung.strategies.core import Strategy

_BASE_CHECKSUM = "the checksum of the model under the adapters"


def comparable(stored: RunIdentity, now: RunIdentity, strategy: Strategy) -> RunIdentity:
    """Gives a stored identity in the form that today's is compared with."""
    settings = dict(stored.settings)
    for name, default in default_options(strategy).items():
        if is_plain(default):  # An option that was added later had its default's effect.
            settings.setdefault(f"strategy.{name}", default)

    # A path whose content was not recorded may have moved. The layers, the base and the tokens are still compared.
    for option in now.places - stored.places:
        if PurePath(str(settings.get(option))).is_absolute():
            del settings[option]

    facts = {key: value for key, value in stored.facts.items() if key != _BASE_CHECKSUM}
    for key, value in facts.items():
        if key.startswith(f"{OF_THE_MODEL}layer "):
            facts[key] = re.sub(", bias=(True|False)", "", value)
    return RunIdentity(settings, facts)


def base_has_changed(facts: Mapping[str, Any], frozen_checksum: Callable[[], str]) -> bool:
    """Checks the base of a run that stored only adapters, and summed that base in memory and not in its files."""
    return _BASE_CHECKSUM in facts and facts[_BASE_CHECKSUM] != frozen_checksum()


def search_identity(facts: Mapping[str, str], now: RunIdentity) -> RunIdentity:
    """Gives the identity in a search's flat facts, which held paths before they held contents.

    The checksums of its data and of its first weights are compared either way.
    """
    contents = {key: value for key, value in facts.items() if key.startswith(CONTENT)}
    others = {key: value for key, value in facts.items() if key not in contents}
    if not contents:
        contents = {CONTENT + option: now.facts[CONTENT + option] for option in now.places}
    return RunIdentity(others, contents)
