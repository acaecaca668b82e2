"""Reads documents: each text file is one, and so is each row of a table."""

import contextlib
import io
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from farflung.data.text.files import COMPRESSIONS, kind_of
from farflung.errors import BadInputError, one_line, suggestion

Note = Callable[[str], None]
"""Takes a warning, which is repeated whenever the cached result is used."""

Kind = Literal["text", "chat", "tokens"]
PIECE_CHARACTERS = 2**20  # A tokenizer needs about a hundred times its input in memory.

_ROWS_SAMPLED, _LONGEST_LINE = 100, 2**28
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_USUAL_COLUMNS = ("text", "content", *_CHAT_COLUMNS, "input_ids", "tokens")
_NO_CONTENT = re.compile(r"(.*[-_ ])?(id|uid|uuid|url|hash|name|path|date|source|label|lang|language)", re.I)
_ROLES = {"human": "user", "gpt": "assistant"}


class Document(NamedTuple):
    """`content` is pieces of text, a chat's messages, or token ids. What is `packed` is parted already."""

    kind: Kind
    content: Any
    place: str
    packed: bool = False


def read_files(paths: Iterable[Path], column: str | None, note: Note) -> Iterator[Document]:
    for path in paths:
        if kind_of(path) == "json":
            yield from read_rows(_json_rows(path), str(path), column, note)
        elif kind_of(path) == "parquet":
            yield from read_rows(_parquet_rows(path, column), str(path), column, note)
        else:
            yield Document("text", text_pieces(path, note), str(path))


def read_verbatim(paths: Iterable[Path], note: Note) -> Iterator[Document]:
    """Reads files of any kind as plain text, to which nothing is added."""
    for path in paths:
        # The user has asked for this, so a file that looks like a table needs no note.
        yield Document("text", text_pieces(path, lambda message: None), str(path), packed=True)


def numbered(rows: Iterable[Any], name: str) -> Iterator[tuple[str, Any]]:
    return ((f"row {number} of {name}", row) for number, row in enumerate(rows))


def read_rows(rows: Iterator[tuple[str, Any]], name: str, column: str | None, note: Note) -> Iterator[Document]:
    """A row comes with its place. It is a mapping of columns, or the content itself. Empty ones are skipped."""
    first = list(itertools.islice(rows, _ROWS_SAMPLED))
    samples = [row for _, row in first if isinstance(row, Mapping)]
    given, column = column, _choose_column(samples, name, column) if samples else column
    if column not in (given, *_USUAL_COLUMNS):
        note(f"Reading the column {column} of {name}. To choose one yourself, set data.text_column.")
    packed = len(samples) > 1 and len({len(row[column]) if _kind(row.get(column)) else 0 for row in samples}) == 1
    for place, row in itertools.chain(first, rows):
        if column is not None and not (isinstance(row, Mapping) and column in row):
            raise BadInputError(f"The column {column} is missing in {place}. Mend or delete that one.")
        value = row if column is None else row[column]
        if value is None or (isinstance(value, str | list) and not value):
            continue
        if column in _CHAT_COLUMNS and isinstance(value, str):  # Some tables hold a chat as its JSON.
            with contextlib.suppress(ValueError):
                value = parsed if _kind(parsed := json.loads(value)) == "chat" else value
        if (kind := _kind(value)) == "text":
            yield Document(
                kind, _pieces(io.StringIO(value, newline="\n")) if len(value) > PIECE_CHARACTERS else [value], place
            )
        elif kind == "chat":
            system = row.get("system") if isinstance(row, Mapping) else None
            opening = [{"role": "system", "content": system}] if system and isinstance(system, str) else []
            messages = [_message(turn, place) for turn in value]
            yield Document(kind, messages if messages[0]["role"] == "system" else opening + messages, place)
        elif kind == "tokens":
            yield Document(kind, _token_ids(value, row, name, place, note), place, packed)
        else:
            hint = " Write each object on a line of its own." * (column is None and isinstance(value, list))
            raise BadInputError(
                f"There is no text, chat or list of tokens in {place}, but {reprlib.repr(value)}.{hint}"
            )


def _kind(value: Any) -> Kind | None:
    if isinstance(value, str):
        return "text"
    if hasattr(value, "tolist"):
        value = value[:1].tolist() if value.ndim else None
    if not (isinstance(value, list | tuple) and value):
        return None
    if all(isinstance(turn, Mapping) and ("role" in turn or {"from", "value"} <= turn.keys()) for turn in value):
        return "chat"
    return "tokens" if type(value[0]) is int or isinstance(value[0], np.integer) else None


def _choose_column(rows: Sequence[Mapping[str, Any]], name: str, given: str | None) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    suitable = [column for column in columns if any(_kind(row.get(column)) and len(row[column]) for row in rows)]
    if given is not None and given not in columns:
        raise BadInputError(f"data.text_column cannot be {given} for {name}. {suggestion(given, suitable or columns)}")
    if usual := given or next((column for column in _USUAL_COLUMNS if column in suitable), None):
        return usual
    likely = [column for column in columns if _may_hold_content(column, [row.get(column) for row in rows])]
    if len(likely) == 1 and likely[0] in suitable:
        return likely[0]
    choices = f"Choose from: {', '.join(suitable)}." if suitable else "No column holds text, chats or tokens."
    raise BadInputError(
        f"data.text_column must be set for {name}, which has the columns {', '.join(columns)}. {choices}"
    )


def _may_hold_content(column: str, values: list[Any]) -> bool:
    """A column that is empty so far may, and so may one that is called like a label but has sentences."""
    if _NO_CONTENT.fullmatch(column):
        return any(isinstance(value, str) and len(value.split(maxsplit=2)) > 2 for value in values)
    return all(value is None for value in values) or any(isinstance(v, Mapping | list) or _kind(v) for v in values)


def _message(turn: Mapping[str, Any], place: str) -> dict[str, Any]:
    """ShareGPT's chats use other words. Parquet gives every message every field, and None where it has no value."""
    if "role" not in turn:
        return {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    message = {key: value for key, value in turn.items() if value is not None}
    if not (turn.keys() & {"content", "tool_calls", "function_call"}):
        raise BadInputError(f"A message in {place} has no content, but {', '.join(turn)}. Call its text content.")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
            raise BadInputError(f"A message in {place} has a part that is not text. Leave such chats out.")
        message["content"] = "".join(part["text"] for part in parts)
    return {"content": ""} | message


def _token_ids(value: Any, row: Any, name: str, place: str, note: Note) -> Any:
    others = row if isinstance(row, Mapping) else {}
    try:
        ids = np.asarray(value).astype(np.int64, casting="same_kind").reshape(len(value))
        kept = np.asarray(mask, bool) if (mask := others.get("attention_mask")) is not None else slice(None)
        if (labels := others.get("labels")) is not None and not np.array_equal(np.atleast_1d(labels)[kept], ids[kept]):
            note(f"The labels in {name} are not used: every token is predicted. To use them, pass it as train_data.")
        return ids[kept]
    except (TypeError, ValueError, IndexError):
        raise BadInputError(
            f"The tokens in {place} are not one list of whole numbers with a mask of its length."
        ) from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    """A byte that is not UTF-8 becomes a surrogate, so that its line can be named."""
    import pyarrow

    try:
        with path.open("rb") as file:
            stream = pyarrow.input_stream(file, COMPRESSIONS.get(path.suffix.lower()))
            yield io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    except (OSError, pyarrow.ArrowException) as error:
        raise BadInputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or one_line(error)}.") from None


def _require_utf8(text: str, path: Path, lines_before: int) -> None:
    if bad := re.search("[\0\udc80-\udcff]", text) if "\0" in text or not text.isascii() else None:
        line = lines_before + text.count("\n", 0, bad.start()) + 1
        nul = ", which has a NUL" * (bad[0] == "\0")
        raise BadInputError(
            f"{path} is not UTF-8 text, in line {line}{nul}. Convert it, or unpack it if it is an archive."
        )


def _pieces(file: io.TextIOBase) -> Iterator[str]:
    while piece := file.read(PIECE_CHARACTERS):
        yield piece + file.readline(PIECE_CHARACTERS)  # Ending at a line's end cuts no word in two.


def text_pieces(path: Path, note: Note) -> Iterator[str]:
    lines = 0
    with _opened(path) as file:
        for piece in _pieces(file):
            _require_utf8(piece, path, lines)
            if not lines and (re.match(r'\s*\{\s*".*\}\s*(\n|$)', piece) or {".csv", ".tsv"} & {*path.suffixes}):
                note(f"{path} looks like a table, but is read as plain text. Tables must be .jsonl or .parquet files.")
            lines += piece.count("\n")
            yield piece


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            _require_utf8(line, path, number - 1)
            if not (line := line.removeprefix("\ufeff").strip()):  # Files that were joined may each bring a BOM.
                continue
            try:
                yield f"line {number} of {path}", json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = "it is too long" if len(line) >= _LONGEST_LINE - 1 else getattr(error, "msg", "too deep")
                if number == 1 and line in "[{":
                    problem = "the file seems to be one JSON document, not JSON Lines"
                raise BadInputError(
                    f"Cannot read line {number} of {path} as JSON ({problem}). Each line must hold one whole object."
                ) from None


@contextlib.contextmanager
def opened_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise BadInputError(f"Cannot read {path} as Parquet: {one_line(error)}") from None


def _parquet_rows(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    with opened_parquet(path) as file:
        for first in itertools.islice(file.iter_batches(_ROWS_SAMPLED), 1):
            wanted = {_choose_column(first.to_pylist(), str(path), column), "attention_mask", "labels", "system"}
            batches = file.iter_batches(256, columns=[name for name in first.schema.names if name in wanted])
            yield from numbered((row for batch in batches for row in batch.to_pylist()), str(path))
