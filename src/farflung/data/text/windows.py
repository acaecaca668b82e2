"""Streams of tokens, cut into the windows that a language model trains on."""

import bisect
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from farflung.data.base.source import DataSource, Needs
from farflung.data.text.token_files import TokenFile, highest_of
from farflung.data.text.tokenizing import MOST_TOKENS, Tokenizer, mixed_error, require_known
from farflung.errors import BadInputError

ContextLength = Annotated[int, Field(ge=2, le=2**31)]
HeldOutShare = Annotated[float, Field(ge=0, lt=1)]
USUAL_CONTEXT, USUAL_HELD_OUT = 128, 0.05


class Source(NamedTuple):
    """The files of each split, whose tokens follow one another."""

    train: Sequence[TokenFile]
    val: Sequence[TokenFile] = ()


class TokenWindows(Dataset[dict[str, Tensor]]):
    """Windows that do not overlap. `parts` has each source's files, and which of their windows belong here."""

    def __init__(self, parts: Mapping[str, tuple[Sequence[TokenFile], range]], length: int) -> None:
        self._length, self._files = length, [file for files, _ in parts.values() for file in files]
        self._file_ends = list(itertools.accumulate(file.count for file in self._files))
        self._ends = list(itertools.accumulate(len(windows) for _, windows in parts.values()))
        origins = itertools.accumulate((_count(files) for files, _ in parts.values()), initial=0)
        self._stops = [
            origin + windows.stop * length for origin, (_, windows) in zip(origins, parts.values(), strict=False)
        ]
        self.source_ends = dict(zip(parts, self._ends, strict=True))
        self.content_checksum = zlib.crc32(repr([self._stops, *(file.checksum for file in self._files)]).encode())

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Tensor]]:
        return list(map(as_sample, self.take(indices)))

    def take(self, indices: Sequence[int]) -> NDArray[np.int64]:
        windows, mapped = np.empty((len(indices), self._length), np.int64), dict[int, NDArray[Any]]()
        for window, index in zip(windows, indices, strict=True):
            source = bisect.bisect(self._ends, index)
            start = self._stops[source] - (self._ends[source] - index) * self._length
            while len(window):  # It may go on in the next file.
                file = self._files[number := bisect.bisect(self._file_ends, start)]
                if number not in mapped:
                    mapped[number] = file.mapped()
                tokens = mapped[number][start - self._file_ends[number] + file.count :][: len(window)]
                window[: len(tokens)] = tokens
                window, start = window[len(tokens) :], start + len(tokens)
        return windows


def as_sample(window: NDArray[np.int64]) -> dict[str, Tensor]:
    """The labels are the inputs, since a causal model shifts them itself."""
    return {"input_ids": torch.from_numpy(window), "labels": torch.from_numpy(window.copy())}


def context_for(needs: Needs, length: int | None) -> int:
    length = length or min(USUAL_CONTEXT, needs.longest_context or USUAL_CONTEXT)
    if needs.longest_context and length > needs.longest_context:
        raise BadInputError(f"data.context_length is {length}, but the model takes at most {needs.longest_context}.")
    return length


def window_count(name: str, tokens: int, length: int, least: int, remedy: str = "Add text") -> int:
    if tokens < least * length:
        raise BadInputError(
            f"{name} has {tokens:,} tokens, but needs {least * length:,}. {remedy}, or lower data.context_length."
        )
    return tokens // length


def held_out_count(windows: int, share: float) -> int:
    return min(max(1, round(share * windows)), windows - 1) if share else 0


def text_source(
    sources: Mapping[str, Source],
    tests: Mapping[str, Callable[[], Sequence[TokenFile]]],
    tokenizer: Tokenizer,
    needs: Needs,
    length: int,
    held_out: float,
) -> DataSource:
    """Cuts the sources into windows. One without a validation split has the share `held_out` at its end held out.

    `tests` reads the test split of each source that has one.
    """
    whole = {name for name, source in sources.items() if source.val or (name in tests and needs.has_val_split)}
    if held_out != USUAL_HELD_OUT and whole == sources.keys():
        reason = (
            "a validation split" if any(each.val for each in sources.values()) else "a test split, and val_split is set"
        )
        raise BadInputError(f"data.held_out does not apply, since the data has {reason}. Leave it out.")
    train, val, test = {}, {}, {}
    for name, source in sources.items():
        label = name if len(sources) == 1 else f"The source {name}"
        share = 0 if name in whole else held_out
        count = window_count(label, _count(source.train), length, 2 if share else 1)
        kept = count - held_out_count(count, share)
        train[name] = source.train, range(kept)
        if source.val:
            val[name] = _all_windows(f"The validation split of {name}", source.val, length, "Add text")
        elif share:
            val[name] = source.train, range(kept, count)
    if not needs.skip_test:
        for name, read in tests.items():
            test[name] = _all_windows(f"The test split of {name}", read(), length, "Set skip_test")
    files = [file for part in (train, val, test) for some, _ in part.values() for file in some if file.count]
    if len(are_bytes := {file.dtype == "uint8" for file in files}) > 1:
        raise mixed_error(files[-1].place)
    highest, is_bytes = highest_of(files), are_bytes.pop()
    require_known(*highest, min(tokenizer.size or MOST_TOKENS, needs.vocab_size or MOST_TOKENS))
    vocabulary = 256 if is_bytes else tokenizer.size or highest[0] + 1
    return DataSource(
        TokenWindows(train, length),
        TokenWindows(test, length) if test else None,
        (length,),
        vocabulary,
        is_text=True,
        is_bytes=is_bytes,
        highest_token=highest,
        val=TokenWindows(val, length) if val else None,
    )


def _all_windows(name: str, files: Sequence[TokenFile], length: int, remedy: str) -> tuple[Sequence[TokenFile], range]:
    return files, range(window_count(name, _count(files), length, 1, remedy))


def _count(files: Sequence[TokenFile]) -> int:
    return sum(file.count for file in files)
