"""The metrics of format 1, which counted no tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def completed_journal(journal: Mapping[str, Any], labels_are_tokens: bool) -> dict[str, Any]:
    """Gives a checkpoint's running figures with all that format 1 lacks. Newer ones come back as they are.

    Args:
        labels_are_tokens: the run's loss counts just the predicted tokens, as a causal model's default loss does.
            For any other loss, the tokens so far are unknown.
    """
    completed = {"means": {}, "records": journal["best"], **journal}
    for key in ("window", "lifetime"):
        sums = list(journal.get(key, [0.0] * 3))  # Of loss, labels and right answers.
        if len(sums) == 3:
            sums.append(sums[1] if labels_are_tokens else math.nan)
        completed[key] = sums
    return completed


def is_text_without_token_counts(settings: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> bool:
    """Says whether a run whose rows of metrics have no `tokens` trained on text."""
    return settings.get("data") == "text" or any("val_perplexity" in row for row in rows)
