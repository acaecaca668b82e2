"""Text for language models, from files or from a user's function."""

import functools
import hashlib
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from farflung._util.choices import option_types
from farflung.data.base.source import DataSource, Needs
from farflung.data.text import cache
from farflung.data.text.documents import Document, Note, numbered, read_files, read_rows, read_verbatim
from farflung.data.text.files import Splits, by_source, by_split, files_at, kind_of, source_names, split_names
from farflung.data.text.token_files import TokenFile, TokenType
from farflung.data.text.tokenizing import Tokenizer
from farflung.data.text.windows import USUAL_HELD_OUT, ContextLength, HeldOutShare, Source, context_for, text_source
from farflung.errors import BadInputError


class _Files(NamedTuple):
    """A source's files of each split."""

    train: list[Path]
    val: list[Path]
    test: list[Path]


def corpus(
    data_dir: Path | list[Path],
    needs: Needs,
    context_length: ContextLength | None = None,
    held_out: HeldOutShare = USUAL_HELD_OUT,
    text_column: str | None = None,
    token_type: TokenType | None = None,
    train_split: str = "train",
    val_split: str | None = None,
    verbatim: bool = False,
) -> DataSource:
    """Files, folders or globs of text, JSON Lines, Parquet or .bin tokens."""
    length = context_for(needs, context_length)
    if verbatim and (text_column or token_type):
        raise BadInputError(
            "data.verbatim reads files as plain text, without columns or token types. Give one of them."
        )
    found = _sources(data_dir if isinstance(data_dir, list) else [data_dir], train_split, val_split, needs)
    kinds = {kind_of(path) for splits in found.values() for paths in splits for path in paths}
    if text_column and not kinds & {"json", "parquet"}:
        raise BadInputError("data.text_column applies to .jsonl and .parquet files, and there are none. Leave it out.")
    if token_type and "tokens" not in kinds:
        raise BadInputError("data.token_type applies to .bin files, and there are none. Leave it out.")
    tokenizer = Tokenizer(needs.tokenizer)

    def tokens_of(paths: Sequence[Path]) -> list[TokenFile]:
        if verbatim and paths:
            identity = [{"verbatim": True}, *map(cache.state_of, paths)]
            return [cache.tokenized(identity, functools.partial(read_verbatim, paths), tokenizer)]
        files = []
        for are_tokens, group in itertools.groupby(paths, lambda path: kind_of(path) == "tokens"):
            if are_tokens:
                files += [cache.scanned(path, token_type) for path in group]
            else:
                read = functools.partial(read_files, some := list(group), text_column)
                files.append(cache.tokenized([text_column, *map(cache.state_of, some)], read, tokenizer))
        return files

    sources = {name: Source(tokens_of(each.train), tokens_of(each.val)) for name, each in found.items() if each.train}
    tests = {name: functools.partial(tokens_of, each.test) for name, each in found.items() if each.test}
    return text_source(sources, tests, tokenizer, needs, length, held_out)


def _sources(locations: list[Path], train_split: str, val_split: str | None, needs: Needs) -> dict[str, _Files]:
    """Finds each source's files."""
    sources, places, look_inside = {}, list(map(files_at, locations)), needs.by_source
    root = Path(os.path.commonpath([path.parent for path in locations]))
    if len(listed := by_split(root, locations, train_split, val_split)) > 1:  # As in --data train.txt val.txt.
        locations, places = [root], [(root, [path for _, files in places for path in files])]
        look_inside |= len(listed.get(train_split, ())) > 1
    for name, location, (root, files) in zip(source_names(locations), locations, places, strict=True):
        splits = by_split(root, files, train_split, val_split)
        names = split_names(str(location), [*splits], train_split, val_split)
        files_of = _Files(*(splits.get(split or "", []) for split in names))
        if len(locations) > 1 or not look_inside:
            sources[name if len(locations) > 1 else str(location)] = files_of
            continue
        training, validation, testing = (by_source(root, paths) for paths in files_of)
        for other in validation.keys() - training.keys():
            raise BadInputError(
                f"{validation[other][0]} validates none of the sources {', '.join(itertools.islice(training, 10))}. "
                "Give each source its own validation files, or none, and then its end is held out."
            )
        sources = {
            source: _Files(training.get(source, []), validation.get(source, []), testing.get(source, []))
            for source in training | testing
        }
    return sources


def from_splits(
    name: str,
    splits: Splits,
    tokens_of: Callable[[str, Tokenizer], TokenFile],
    needs: Needs,
    length: int | None,
    held_out: float,
) -> DataSource:
    """A corpus of one source. `tokens_of` reads the split of a name."""
    length = context_for(needs, length)
    tokenizer = Tokenizer(needs.tokenizer)

    def read(split: str | None) -> list[TokenFile]:
        return [] if split is None else [tokens_of(split, tokenizer)]

    tests = {name: functools.partial(read, splits.test)} if splits.test else {}
    return text_source({name: Source(read(splits.train), read(splits.val))}, tests, tokenizer, needs, length, held_out)


def tokenized_rows(
    name: str, identity: Any, rows: Callable[[], Iterable[Any]], column: str | None, tokenizer: Tokenizer
) -> TokenFile:
    """Tokenizes each row as a document. `identity` changes whenever the rows do."""

    def read(note: Note) -> Iterable[Document]:
        return read_rows(numbered(rows(), name), name, column, note)

    return cache.tokenized([identity, column], read, tokenizer)


@functools.cache
def imported(name: str, function: Callable[..., Any]) -> Callable[..., DataSource]:
    """A reader of the documents that a user's function gives. It has the function's options beside its own."""

    def read(
        needs: Needs,
        *,
        context_length: ContextLength | None = None,
        held_out: HeldOutShare = USUAL_HELD_OUT,
        text_column: str | None = None,
        **options: Any,
    ) -> DataSource:
        def rows(split: str) -> Iterable[Any]:
            given = function(**options)
            given = given[split] if isinstance(given, Mapping) else given
            if isinstance(given, str | bytes) or not (isinstance(given, Iterable) or hasattr(given, "__len__")):
                raise BadInputError(
                    f"{name} must give documents, such as a list of texts, not a {type(given).__name__}."
                )
            return given if isinstance(given, Iterable) else map(given.__getitem__, range(len(given)))

        def same_rows(split: str, digest: str) -> Iterable[Any]:
            """Otherwise the cache would keep other tokens under that digest."""
            if _digest(rows(split), name, text_column) != digest:
                raise BadInputError(
                    f"{name} gave other documents when it was called again. Make its generator anew in each call, "
                    "and seed any shuffle."
                )
            return rows(split)

        def tokens_of(split: str, tokenizer: Tokenizer) -> TokenFile:
            digest = _digest(rows(split), name, text_column)
            return tokenized_rows(name, digest, functools.partial(same_rows, split, digest), text_column, tokenizer)

        if isinstance(given := function(**options), Mapping) and "train" not in given:
            raise BadInputError(f"{name} gave a mapping without the split train. Give the documents as a list.")
        splits = split_names(name, list(given) if isinstance(given, Mapping) else ["train"], "train", None)
        return from_splits(name, splits, tokens_of, needs, context_length, held_out)

    ours = [each for each in inspect.signature(read).parameters.values() if each.kind is not each.VAR_KEYWORD]
    theirs = [each for each in inspect.signature(function).parameters.values() if not each.kind.name.startswith("VAR")]
    for taken in {each.name for each in ours} & {each.name for each in theirs}:
        raise BadInputError(f"{name} has a parameter {taken}, and data.{taken} is an option of farflung's. Rename it.")
    vars(read)["__signature__"] = inspect.Signature([*ours, *(each.replace(kind=each.KEYWORD_ONLY) for each in theirs)])
    read.__annotations__ |= option_types(function)
    return read


def _digest(rows: Iterable[Any], name: str, column: str | None) -> str:
    """Nothing else tells whether a function gives what it gave before, and this is far quicker than tokenizing."""
    digest = hashlib.sha256()
    for document in read_rows(numbered(rows, name), name, column, lambda message: None):
        for part in document.content if document.kind != "tokens" else [document.content]:
            digest.update(part.tobytes() if document.kind == "tokens" else repr(part).encode())
        digest.update(f"end of {document.kind} {document.packed}".encode())
    return digest.hexdigest()
