"""How the first two releases read, split and evaluated data, as explicit values of today's options.

The settings are flat, by dotted name. Their values may be typed, as in a manifest, or text, as in a recipe.
"""

from collections.abc import Mapping
from typing import Any

from farflung._util.choices import PYTHON_OBJECT
from farflung._util.validation import literal

_TEXT_CHECKSUM = "the checksum of the training text or file names"
_FINGERPRINT = "the fingerprint of the {} data"
_WITH_ONLY_A_TEST_SET = ("fashion-mnist-sample", "fashion-mnist", "mnist", "cifar10", "cifar100")
_FOR_VALIDATION_ONLY = ("val_interval", "val_epochs", "val_at_start", "val_size")


def pin_first_release(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pins what only the first release did: it added no end-of-text tokens, and matched no labels by name."""
    return {**settings, "data.verbatim": True} if _is_text_or_table(settings) else dict(settings)


def pin_both_releases(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pins what both releases did: they held out nothing beside a test set, and evaluated on all samples."""
    pinned = dict(settings)
    validated = literal(settings.get("val_interval")) is not None
    # A search's best.yaml records no interval, but every search validated.
    from_a_search = "val_interval" not in settings and _is_text_or_table(settings)
    # A run that validated without its test set had true validation data, and today's default gives it the same.
    had_true_validation = (validated or from_a_search) and literal(settings.get("skip_test"))
    if literal(settings.get("val_split")) is None and not had_true_validation:
        pinned["val_split"] = 0.0
    # Only a run's record has the interval. Other settings tell by what they validate on.
    will_validate = literal(settings.get("val_split")) or "val_data" in settings or settings.get("data") == "text"
    if literal(settings.get("val_size")) is None and (validated or ("val_interval" not in settings and will_validate)):
        pinned["val_size"] = "all"
    return pinned


def as_recipe(pinned: Mapping[str, Any]) -> dict[str, Any]:
    """Fits pinned settings for a new run, which is refused the options of a validation that it does not have."""
    data = literal(pinned.get("data")) or _WITH_ONLY_A_TEST_SET[0]
    has_validation = data not in _WITH_ONLY_A_TEST_SET or literal(pinned.get("val_split")) != 0
    has_validation = has_validation or "train_data" in pinned
    return {key: value for key, value in pinned.items() if has_validation or key not in _FOR_VALIDATION_ONLY}


def comparable_facts(facts: Mapping[str, Any], settings: Mapping[str, Any], first_release: bool) -> dict[str, Any]:
    """Gives a manifest's facts without those that today's readers work out in another way.

    None is renamed. A test set that stood in for validation data has left its fingerprint under that name, but the
    run now has no validation data to compare it with.
    """
    # Under val_split, a validation split was the test set even where the data had one of its own.
    dropped = {_FINGERPRINT.format("test")}
    if _is_text_or_table(settings) and _TEXT_CHECKSUM in facts:
        # One source's test split may have been mixed with another's validation data.
        dropped.add(_FINGERPRINT.format("validation"))
        if first_release:  # It summed the windows in memory. Their number is still compared.
            dropped |= {_TEXT_CHECKSUM, _FINGERPRINT.format("training")}
    return {key: value for key, value in facts.items() if key not in dropped}


def _is_text_or_table(settings: Mapping[str, Any]) -> bool:
    data = str(settings.get("data"))
    is_on_the_hub = "/" in data and not data.startswith(PYTHON_OBJECT)
    return data in ("text", "parquet") or is_on_the_hub
