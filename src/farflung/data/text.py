"""Text for language models, cut into windows of tokens."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from farflung.data.source import DataSource
from farflung.errors import BadInputError
from farflung.extras import require
from farflung.phrases import one_line

ContextLength = Annotated[int, Field(ge=2, le=2**31)]
HeldOutShare = Annotated[float, Field(ge=0, lt=1)]
USUAL_CONTEXT, USUAL_HELD_OUT = 128, 0.05

_PIECE_CHARACTERS = 2**20  # A tokenizer needs about a hundred times its input in memory.


class TextNeeds(Protocol):
    """What a model asks of a text."""

    @property
    def tokenizer(self) -> str | None: ...

    @property
    def longest_context(self) -> int | None: ...


class TokenWindows(Dataset[dict[str, Tensor]]):
    """The labels are the inputs, since a causal model shifts them itself."""

    def __init__(self, windows: NDArray[Any]) -> None:
        self._windows, self.content_checksum = windows, zlib.crc32(windows.data)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokens = torch.from_numpy(self._windows[index].astype(np.int64))
        return {"input_ids": tokens, "labels": tokens.clone()}


def text_file(
    data_dir: Path,
    needs: TextNeeds,
    context_length: ContextLength | None = None,
    held_out: HeldOutShare = USUAL_HELD_OUT,
) -> DataSource:
    """A UTF-8 text file, whose tail is held out for validation."""
    try:
        return text_source(str(data_dir), _pieces(data_dir), None, needs, context_length, held_out)
    except OSError as error:
        raise BadInputError(f"Cannot read {data_dir}: {error.strerror or error}.") from None
    except UnicodeError:
        raise BadInputError(f"{data_dir} is not UTF-8 text. Convert it, or unpack it if it is an archive.") from None


def text_source(
    name: str, train: Iterable[str], val: Iterable[str] | None, needs: TextNeeds, length: int | None, held_out: float
) -> DataSource:
    """Without `val`, the share `held_out` at the end of `train` takes its place."""
    length = length or min(USUAL_CONTEXT, needs.longest_context or USUAL_CONTEXT)
    if needs.longest_context and length > needs.longest_context:
        raise BadInputError(f"data.context_length is {length}, but the model takes at most {needs.longest_context}.")
    tokenizer = load_tokenizer(needs.tokenizer) if needs.tokenizer else None

    def windows(pieces: Iterable[str], least: int) -> NDArray[Any]:
        parts = [_tokens(piece, tokenizer) for piece in pieces]
        if (count := sum(map(len, parts))) < least * length:
            raise BadInputError(
                f"{name} has {count:,} tokens, but needs {least * length:,}. Add text, or lower data.context_length."
            )
        return np.concatenate(parts)[: count - count % length].reshape(-1, length)

    first = windows(train, 2 if val is None and held_out else 1)
    second = None if val is None else windows(val, 1)
    if second is None and held_out:
        first, second = np.split(first, [-min(max(1, round(held_out * len(first))), len(first) - 1)])
    test = None if second is None else TokenWindows(second)
    return DataSource(TokenWindows(first), test, (length,), 256 if tokenizer is None else len(tokenizer), is_text=True)


def _pieces(path: Path) -> Iterator[str]:
    if path.exists() and not path.is_file():
        raise BadInputError(f"{path} is not a text file.")
    with path.open(encoding="utf-8-sig") as file:
        while piece := file.read(_PIECE_CHARACTERS):
            if "\0" in piece:
                raise UnicodeError
            yield piece + file.readline(_PIECE_CHARACTERS)  # Ending at a line's end cuts no word in two.


def _tokens(text: str, tokenizer: Any) -> NDArray[Any]:
    if tokenizer is None:
        return np.frombuffer(text.encode(), np.uint8)
    return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)


def load_tokenizer(name: str) -> Any:
    transformers = require("transformers", "transformers", f"The tokenizer {name}")
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise BadInputError(f"Cannot load the tokenizer {name}: {one_line(error)}") from None
