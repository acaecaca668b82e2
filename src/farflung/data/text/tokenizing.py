"""Turns documents into one stream of tokens, with the end-of-text token after each."""

import copy
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from farflung.data.text.documents import PIECE_CHARACTERS, Document, Note
from farflung.errors import BadInputError, first_line, import_extra

MOST_TOKENS = 2**24
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_PIECES_PER_CORE, _MOST_CORES = 2000, 16


@runtime_checkable
class Tokenizes(Protocol):
    """A tokenizer of transformers or of tokenizers."""

    def get_vocab(self) -> dict[str, int]: ...


def load_tokenizer(given: Any) -> Any:
    """A tokenizer of transformers, from its name, its folder, a tokenizer.json, or an object of either library."""
    transformers = import_extra("transformers", "transformers", "A tokenizer")
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return given
    try:
        if not isinstance(given, str | Path):
            return transformers.PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(given))
        if str(given).startswith((".", "/")) and not Path(given).exists():
            raise FileNotFoundError("there is no such file or folder")
        if Path(given).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=str(given))
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(given), trust_remote_code=False)
    except Exception as error:  # tokenizers raises the base class.
        raise BadInputError(
            f"Cannot load the tokenizer {given} ({first_line(error)}). "
            "Give a Hugging Face name, a folder that save_pretrained wrote, or a tokenizer.json."
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes one up from a model's config.
        raise BadInputError(f"{given} holds no tokenizer. Save one there, or name another with tokenizer.")
    return tokenizer


def tokenizer_name(given: Any) -> Any:
    """For the run's record. A path is made absolute, so that the run can be resumed from anywhere."""
    if isinstance(given, str | Path) and os.path.exists(path := os.path.expanduser(given)):  # noqa: PTH110, PTH111
        return str(Path(path).resolve())
    return str(given) if isinstance(given, Path) else given


class Chunk(NamedTuple):
    """`place` says where the highest of the `tokens` came from."""

    tokens: NDArray[Any]
    place: str


class Tokenizer:
    """Without a tokenizer, text becomes its bytes, and each document ends in a line break."""

    def __init__(self, given: Any) -> None:
        self._inner = None if given is None else load_tokenizer(given)
        self.size = None if self._inner is None else len(self._inner)

    @functools.cached_property
    def digest(self) -> str:
        """Of all that decides its tokens."""
        if (inner := self._inner) is None:
            return "bytes"
        rules = json.loads(inner.backend_tokenizer.to_str()) if hasattr(inner, "backend_tokenizer") else {}
        rules = {key: value for key, value in rules.items() if key not in ("padding", "truncation")}
        facts = type(inner).__name__, rules or inner.get_vocab(), inner.chat_template, inner.special_tokens_map
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    @functools.cached_property
    def _end(self) -> int | None:
        if self._inner is None:
            return None
        usual = (self._inner.get_vocab().get(name) for name in _USUAL_ENDS)
        eos: int | None = self._inner.eos_token_id
        return next((token for token in usual if token is not None), None) if eos is None else eos

    def stream(self, documents: Iterable[Document], note: Note) -> Iterator[Chunk]:
        """Chunks of one type: uint8 for bytes, or else the smallest that holds every token."""
        dtype, ending = None, np.zeros(0, np.int64)
        for batch in _batches(self._pieces(documents, note)):
            texts = iter(self._encode([(piece, each.place) for piece, each in batch if isinstance(piece, str)]))
            parts, highest = [], (-1, "")
            for piece, document in batch:
                if piece is None:
                    parts.append(self._separator(ending, document, note))
                    continue
                if (own := self._type_for(document)) is not (dtype := dtype or own):
                    raise mixed_error(document.place)
                tokens = next(texts) if isinstance(piece, str) else self._checked(piece, document.place)
                if len(tokens):
                    ending, highest = (
                        tokens,
                        max(highest, (int(tokens.max()), document.place), key=lambda pair: pair[0]),
                    )
                    parts.append(tokens)
            if parts:
                yield Chunk(np.concatenate(parts, dtype=dtype, casting="unsafe"), highest[1])

    def _type_for(self, document: Document) -> type:
        if self.size is None:
            return np.uint32 if document.kind == "tokens" else np.uint8
        return np.uint16 if self.size <= 2**16 else np.uint32

    def _pieces(self, documents: Iterable[Document], note: Note) -> Iterator[tuple[Any, Document]]:
        """Each piece of text or of tokens, and None after a document's last."""
        for document in documents:
            pieces = document.content if document.kind == "text" else [document.content]
            empty = True
            for piece in [self._chat_text(document, note)] if document.kind == "chat" else pieces:
                empty = False
                yield piece, document
            if not empty:
                yield None, document

    def _encode(self, texts: list[tuple[str, str]]) -> list[NDArray[Any]]:
        encoded = []
        for text, place in texts:
            try:
                encoded.append(np.frombuffer(text.encode(), np.uint8))
            except UnicodeError:
                raise BadInputError(f"There is half a surrogate pair in {place}, which is no character.") from None
        if self._inner is None or not texts:
            return encoded
        options = {"add_special_tokens": False, "verbose": False, "return_attention_mask": False}
        return [np.array(ids, np.int64) for ids in self._inner([text for text, _ in texts], **options)["input_ids"]]

    def _checked(self, tokens: NDArray[Any], place: str) -> NDArray[Any]:
        for token in (tokens.min(initial=0), tokens.max(initial=0)):
            require_known(int(token), place, self.size or MOST_TOKENS)
        pad = getattr(self._inner, "pad_token_id", None)
        return tokens if pad in (None, self._end) else tokens[tokens != pad]

    def _separator(self, ending: NDArray[Any], document: Document, note: Note) -> NDArray[Any]:
        """Nothing follows a document that ends in the separator already."""
        if document.packed and document.kind == "text":
            return ending[:0]
        if self._end is not None:
            separator = [self._end]
            if document.packed and (ending == self._end).any():
                return ending[:0]
        elif self._inner is not None:
            note("The tokenizer has no end-of-text token, so documents are parted by line breaks.")
            separator = self._inner("\n", add_special_tokens=False)["input_ids"]
        else:
            separator = [] if document.kind == "tokens" else [ord("\n")]
        return ending[:0] if ending[-1:].tolist() == separator[-1:] else np.array(separator, np.int64)

    def _chat_text(self, document: Document, note: Note) -> str:
        try:
            if self._inner is not None and self._inner.chat_template:
                return str(self._inner.apply_chat_template(document.content, tokenize=False))
            if self._inner is not None:
                note("The tokenizer has no chat template, so each message is written as a line 'role: content'.")
            return "".join(f"{turn['role']}: {turn['content']}\n" for turn in document.content)
        except Exception as error:  # A template may raise anything.
            raise BadInputError(f"The chat in {document.place} cannot be written out: {first_line(error)}.") from None


def require_known(token: int, place: str, vocabulary: int) -> None:
    if not 0 <= token < vocabulary:
        raise BadInputError(
            f"The token {token:,} in {place} is beyond the vocabulary of {vocabulary:,}. Use the model and tokenizer "
            "that these tokens were made for" + ", and check data.token_type" * place.endswith(".bin") + "."
        )


def mixed_error(place: str) -> BadInputError:
    return BadInputError(f"With {place}, the data has both text and tokens. Name the tokens' tokenizer with tokenizer.")


def _batches(pieces: Iterable[tuple[Any, Document]]) -> Iterator[list[tuple[Any, Document]]]:
    """The tokenizer spreads a batch over the cores."""
    cores, batch, size = min(os.cpu_count() or 1, _MOST_CORES), [], 0
    for piece in pieces:
        batch.append(piece)
        size += 0 if piece[0] is None else len(piece[0])
        if size >= cores * PIECE_CHARACTERS or len(batch) >= cores * _PIECES_PER_CORE:
            yield batch
            batch, size = [], 0
    yield batch
