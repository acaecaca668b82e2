"""Data in columns: Hugging Face data sets, and Parquet files."""

import dataclasses
import glob
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from farflung.data.download import cache_dir
from farflung.data.encoded import EncodedImages
from farflung.data.source import DataSource
from farflung.data.text import USUAL_HELD_OUT, ContextLength, TextNeeds, text_source
from farflung.errors import BadInputError, suggestion
from farflung.extras import require
from farflung.phrases import one_line

_VAL_SPLITS = ("validation", "valid", "val", "dev", "test")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_MOST_CLASSES = 10**6


def hugging_face(
    repository: str,
    needs: TextNeeds,
    data_dir: Path | None = None,
    config: str | None = None,
    train_split: str = "train",
    val_split: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    text_column: str | None = None,
    context_length: ContextLength | None = None,
) -> DataSource:
    """A Hugging Face data set of labelled images or of text, such as clane9/imagenet-100."""
    datasets = require("datasets", "datasets", f"The data set {repository}")
    try:
        splits = datasets.load_dataset(repository, config, cache_dir=data_dir and str(data_dir))
    except Exception as error:  # The hub, the network and each format have errors of their own.
        raise BadInputError(
            f"{repository} is no file or folder, and Hugging Face cannot give it: {one_line(error)}"
        ) from None
    train, val = _split_names(repository, list(splits), train_split, val_split)
    reader = _Reader(repository, image_column, label_column, text_column, context_length)
    return reader.source(splits[train], splits[val] if val else None, needs)


def parquet(
    data_dir: Path,
    needs: TextNeeds,
    train_split: str = "train",
    val_split: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    text_column: str | None = None,
    context_length: ContextLength | None = None,
) -> DataSource:
    """Labelled images or text in a Parquet file, or in a folder of them named after their splits."""
    datasets = require("datasets", "datasets", "Parquet")
    files = _files_by_split(data_dir, [train_split, *([val_split] if val_split else []), *_VAL_SPLITS])
    train, val = _split_names(str(data_dir), list(files), train_split, val_split)

    def read(split: str) -> Any:
        try:
            patterns = [glob.escape(str(path)) for path in files[split]]
            return datasets.Dataset.from_parquet(patterns, cache_dir=str(cache_dir() / "parquet"))
        except Exception as error:
            raise BadInputError(f"Cannot read {data_dir} as Parquet: {one_line(error.__cause__ or error)}") from None

    reader = _Reader(str(data_dir), image_column, label_column, text_column, context_length)
    return reader.source(read(train), read(val) if val else None, needs)


def parquet_files(folder: Path) -> Iterator[Path]:
    found = folder.rglob("*.parquet")
    return (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def _files_by_split(location: Path, splits: Sequence[str]) -> dict[str, list[Path]]:
    """A file is of the split that its path names. If no path names one, all are for training."""
    paths = [location] if location.is_file() else sorted(parquet_files(location))
    if not paths:
        raise BadInputError(f"There are no Parquet files at {location}.")
    files: dict[str, list[Path]] = {}
    for path in paths:
        relative = str(path.relative_to(location))
        for split in splits:
            if re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", relative, re.IGNORECASE):
                files.setdefault(split, []).append(path)
                break
    return files or {"train": paths}


def _split_names(name: str, splits: Sequence[str], train: str, val: str | None) -> tuple[str, str | None]:
    for option, split in (("train_split", train), ("val_split", val)):
        if split is not None and split not in splits:
            raise BadInputError(f"{name} has no split {split}. Set data.{option} to one of: {', '.join(splits)}.")
    return train, val or next((split for split in _VAL_SPLITS if split in splits and split != train), None)


class ImageColumn(EncodedImages):
    """The table is mapped from its files, so processes share it."""

    def __init__(self, name: str, split: Any, column: str, targets: Tensor) -> None:
        super().__init__(targets)
        self._name, self._table, self._column = name, split.data, column
        self._version = hashlib.sha256(f"{split._fingerprint} {column}".encode()).hexdigest()

    def content(self, index: int) -> Path | bytes:
        cell = self._table.fast_slice(index, 1).column(self._column)[0].as_py()
        if isinstance(cell, Mapping):
            return cell.get("bytes") or (Path(cell["path"]) if cell.get("path") else b"")
        return cell if isinstance(cell, bytes) else b""

    def name(self, index: int) -> str:
        return f"in row {index} of {self._name}"

    def version(self) -> str:
        return self._version


@dataclasses.dataclass(frozen=True)
class _Reader:
    name: str
    image_column: str | None
    label_column: str | None
    text_column: str | None
    context_length: int | None

    def source(self, train: Any, val: Any, needs: TextNeeds) -> DataSource:
        splits = {"training": train} | ({} if val is None else {"validation": val})
        kinds = {field.name: str(field.type) for field in train.data.schema}
        for role, split in splits.items():
            if not len(split) or {*split.column_names} != {*kinds}:
                raise BadInputError(f"The {role} split of {self.name} is empty, or has other columns than the rest.")
        images = [column for column, kind in kinds.items() if re.match(r"(struct<.*bytes: )?(large_)?binary", kind)]
        if self.text_column or not (images or self.image_column):
            self._refuse("text", "image_column", "label_column")
            texts = [column for column, kind in kinds.items() if kind in ("string", "large_string")]
            column = self._column("text_column", texts, ("text", "content"))
            val_text = None if val is None else _texts(val, column)
            return text_source(self.name, _texts(train, column), val_text, needs, self.context_length, USUAL_HELD_OUT)
        self._refuse("images", "context_length")
        column = self._column("image_column", images, ("image", "img"))
        plain = [column for column, kind in kinds.items() if re.fullmatch(r"u?int\d+|(large_)?string|bool", kind)]
        labels, classes = self._labels(splits, self._column("label_column", plain, _LABEL_COLUMNS))
        sets = [ImageColumn(f"the {role} split of {self.name}", splits[role], column, labels[role]) for role in splits]
        return DataSource(sets[0], None if val is None else sets[1], sets[0].shape, classes)

    def _refuse(self, content: str, *options: str) -> None:
        for option in options:
            if getattr(self, option) is not None:
                raise BadInputError(f"data.{option} does not apply to {self.name}, which is read as {content}.")

    def _column(self, option: str, suitable: list[str], usual: Sequence[str]) -> str:
        given = getattr(self, option)
        guesses = [column for column in usual if column in suitable] or (suitable if len(suitable) == 1 else [])
        if (column := given or next(iter(guesses), None)) in suitable:
            return str(column)
        advice = suggestion(given or "", suitable) if suitable else "No column has the right type."
        problem = f"cannot be {given}" if given else "must be set"
        raise BadInputError(f"data.{option} {problem} for {self.name}. {advice}")

    def _labels(self, splits: Mapping[str, Any], column: str) -> tuple[dict[str, Tensor], int]:
        """Each split's class numbers, and the class count. Names are numbered in the training split's sorted order."""
        values = {role: split.data.column(column).to_pylist() for role, split in splits.items()}
        seen = sorted(set(values["training"]) - {None})
        if seen and isinstance(seen[0], str):
            numbers = {name: number for number, name in enumerate(seen)}
        else:
            declared = getattr(splits["training"].features[column], "num_classes", 0)
            count = declared or min(max(seen, default=0) + 1, _MOST_CLASSES)
            numbers = {number: number for number in range(count)}
        for role, labels in values.items():
            for wrong in set(labels) - numbers.keys():
                raise BadInputError(
                    f"The {role} split of {self.name} has the label {wrong!r}, which is no class of the training "
                    "split. Choose another split, or set data.label_column."
                )
        targets = {role: torch.from_numpy(np.array([numbers[x] for x in labels])) for role, labels in values.items()}
        return targets, len(numbers)


def _texts(split: Any, column: str) -> Iterator[str]:
    for rows in split.select_columns([column]).iter(batch_size=256):
        yield "".join(text if text.endswith("\n") else text + "\n" for text in rows[column] if text)
