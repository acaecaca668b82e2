"""DGC's warm-up, which version 0.1.0 and its predecessor stored as three options."""

from collections.abc import Mapping
from typing import Any

_EPOCHS = "strategy.warmup_epochs"
_STEPS_PER_EPOCH = "strategy.steps_per_epoch"
_STEPS = "strategy.warmup_steps"
_OLD_DEFAULT_EPOCHS = 4


def with_one_warmup(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces DGC's three old options by the `strategy.warmup` that gives the same density in every step.

    Args:
        settings: flat and dotted, with numbers or their text. Those of another strategy come back as they are,
            and so do those that have `strategy.warmup` already.
    """
    if settings.get("strategy") != "dgc" or "strategy.warmup" in settings:
        return dict(settings)
    kept = {key: value for key, value in settings.items() if key not in (_EPOCHS, _STEPS_PER_EPOCH, _STEPS)}
    return kept | {"strategy.warmup": _warmup(settings)}


def _warmup(settings: Mapping[str, Any]) -> int | str | list[int]:
    phases = _count(settings.get(_EPOCHS))
    if phases is None:
        phases = _OLD_DEFAULT_EPOCHS
    steps = _count(settings.get(_STEPS))
    epoch = _count(settings.get(_STEPS_PER_EPOCH))
    if steps is None and epoch is not None:
        steps = phases * epoch

    if phases == 0 or steps == 0:
        return 0
    if steps is None:
        return f"{phases}epochs"  # Only the data tells how long the run's epoch is.
    if phases == 4:  # That is how many phases a number of steps stands for.
        return steps
    return [(phase * steps + phases - 1) // phases for phase in range(1, phases + 1)]


def _count(value: Any) -> int | None:
    if str(value).lower() in ("none", "null", "~"):
        return None
    return int(float(value))
