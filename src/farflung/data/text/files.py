"""Finds a corpus's files, and tells their kinds, their splits and their sources from their names."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from farflung.errors import BadInputError

Kind = Literal["text", "json", "parquet", "tokens"]
_VAL_SPLITS = ("validation", "valid", "val", "dev")
HELD_OUT_SPLITS = (*_VAL_SPLITS, "test")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}

_KINDS: dict[str, Kind] = {".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".parquet": "parquet"}
_KINDS |= {".jsonl": "json", ".ndjson": "json", ".json": "json", ".bin": "tokens"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_\w+|state|meta|metadata)\.(json|pkl)", re.I)


class Splits(NamedTuple):
    """The names of the splits that a run uses."""

    train: str
    val: str | None
    test: str | None


def _plain_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name)


def kind_of(path: Path) -> Kind | None:
    return _KINDS.get(_plain_name(path).suffix.lower())


def visible_files(folder: Path) -> Iterator[Path]:
    """Links to folders are followed, each folder once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        visible = (name for name in sorted(folders) if not name.startswith((".", "__MACOSX", "__pycache__")))
        folders[:] = [name for name in visible if os.path.realpath(Path(parent, name)) not in seen]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def matches(pattern: Path) -> Iterator[Path]:
    """What a glob stands for. The part of it that exists is taken as it is, whatever its characters."""
    base = next(parent for parent in pattern.parents if os.path.isdir(parent))  # noqa: PTH112  (It never raises.)
    rest = str(pattern.relative_to(base))
    for found in base.glob(re.sub(r"\*\*(?=[^/*])", "**/*", rest)) if re.search(r"[*?\[]", rest) else ():
        if not any(part.startswith(".") for part in found.relative_to(base).parts):
            yield found


def files_at(location: Path) -> tuple[Path, list[Path]]:
    """The files that a file, folder or glob stands for, in the order of their paths, and the folder above them."""
    if location.is_file():
        return location.parent, [location]
    if location.is_dir():
        root, files = location, _data_files(location)
    else:
        found = sorted(matches(location))
        root = Path(os.path.commonpath([path.parent for path in found] or [location]))
        files = sorted({file for path in found for file in (_data_files(path) if path.is_dir() else [path])})
    if not files:
        raise BadInputError(f"There are no files of text, JSON Lines, Parquet or .bin tokens at {location}.")
    return root, files


def _data_files(folder: Path) -> list[Path]:
    files = sorted(visible_files(folder))
    if any(kind_of(path) not in ("text", None) for path in files):
        files = [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    tokens = [path for path in files if kind_of(path) == "tokens"]
    documents = [path for path in files if kind_of(path) not in ("tokens", None)]
    # Beside token files there often lies the text that they were made from, and beside text some other .bin file.
    kept = tokens if not documents or any(split_named_in(Path(path.name), ["train"]) for path in tokens) else documents
    if kept and (others := sorted({*files} - {*kept})):
        warnings.warn(
            f"Left out {len(others):,} of the files in {folder}, such as {others[0].name}, which are not of the "
            f"kind of {kept[0].name}. To read them, name them with a glob.",
            stacklevel=2,
        )
    return kept


def split_named_in(path: Path, splits: Sequence[str]) -> str | None:
    return next(
        (split for split in splits if re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", str(path), re.I)), None
    )


def by_split(root: Path, files: Sequence[Path], train: str, val: str | None) -> dict[str, list[Path]]:
    """A word in a path names its split if every path has one, or if the same path exists for training.

    Otherwise `unit-test.txt` is a document like any other, and only a name such as `val/` at the top counts.
    """
    splits = list(dict.fromkeys([train, *([val] if val else []), *HELD_OUT_SPLITS, "eval"]))
    relative = [path.relative_to(root) for path in files]
    named = [split_named_in(path, splits) for path in relative]
    if not all(named) or train not in named:
        forms = [split and _form(path, split) for split, path in zip(named, relative, strict=True)]
        sure = {form for form, split in zip(forms, named, strict=True) if split == train}
        plain = (val, "validation", "valid", "val")
        named = [
            split if form in sure or (form == "*" and split in plain) else "train"
            for form, split in zip(forms, named, strict=True)
        ]
    grouped: dict[str, list[Path]] = {}
    for split, path in zip(named, files, strict=True):
        if len({*named}) == 1 or not _ABOUT_THE_DATA.fullmatch(path.name):
            grouped.setdefault("val" if split == "eval" != val and "val" not in named else str(split), []).append(path)
    return {"train": list(files)} if len(grouped) == 1 and train == "train" else grouped


def _form(path: Path, split: str) -> str:
    """The path up to the part that names the split, without that word, a shard's number and the suffixes."""
    before, after = re.split(rf"(?<![a-z]){re.escape(split)}(?![a-z])", str(path), maxsplit=1, flags=re.I)
    return f"{before}*{re.sub(r'[-_0-9]+(of[-_0-9]+)?$', '', re.split('[/.]', after)[0])}"


def split_names(name: str, splits: Sequence[str], train: str, val: str | None) -> Splits:
    """Gives each role its split. The one named test is for testing, unless the user gives it another role."""
    for option, split in (("train_split", train), ("val_split", val)):
        if split is not None and split not in splits:
            raise BadInputError(f"{name} has no split {split}. Set data.{option} to one of: {', '.join(splits)}.")
    val = val or next((split for split in _VAL_SPLITS if split in splits and split != train), None)
    return Splits(train, val, "test" if "test" in splits and "test" not in (train, val) else None)


def by_source(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    """Each folder in `root` is a source, and the files beside them make one more. Without folders, each file is one.

    The splits' own folders and names do not count, so `train/code.jsonl` and `code-val.jsonl` are both of `code`.
    """
    words = "|".join(("train", "eval", *HELD_OUT_SPLITS))
    paths = [[part for part in path.relative_to(root).parts if not re.fullmatch(words, part, re.I)] for path in files]
    nested, sources = any(len(parts) > 1 for parts in paths), dict[str, list[Path]]()
    for parts, path in zip(paths, files, strict=True):
        own = re.sub(rf"[-_.]?(?<![a-z])({words})(?![a-z])([-_.]?\d+(-of-\d+)?)?", "", _plain_name(path).stem).strip(
            "-_."
        )
        sources.setdefault(parts[0] if len(parts) > 1 else root.name if nested else own or root.name, []).append(path)
    return sources


def source_names(locations: Sequence[Path]) -> list[str]:
    """The shortest ends of their paths that tell them apart. A glob goes by its folder if that is enough."""
    short = [
        path.name if path.is_dir() else _plain_name(path).stem if path.exists() else path.parent.name
        for path in locations
    ]
    longer = [["/".join(path.parts[-depth:]) for path in locations] for depth in range(1, 100)]
    for names in [short, *longer]:
        if len({*names}) == len(names):
            return names
    raise BadInputError("data names one path twice. Give each source once.")
