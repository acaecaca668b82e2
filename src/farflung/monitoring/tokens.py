"""Counts the tokens that a step predicts."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from farflung.data.text.token_samples import token_counter
from farflung.engine.executors import Batches


class TokenCount:
    """`window` is the length of every sample, if that is known. Otherwise the first batch shows how to count."""

    def __init__(self, window: int | None) -> None:
        self._window, self._looked = window, False
        self._count: Callable[[Any], Tensor] | None = None

    @property
    def needs_batches(self) -> bool:
        return not self._window and (self._count is not None or not self._looked)

    def __call__(self, batches: Batches | None, rows: Sequence[int], samples: int) -> int | Tensor:
        """0 for data that is not a language model's. Only where `needs_batches` must they be given."""
        if self._window:
            return samples * (self._window - 1)
        if batches and rows and not self._looked:
            self._looked, self._count = True, token_counter(batches.parts(rows[0])[0][0])
        if self._count is None or batches is None:
            return 0
        return sum(self._count(batch) for row in rows for batch, _ in batches.parts(row))
