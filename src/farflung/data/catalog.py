"""Data sets by name, by path, or by their name on Hugging Face."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from farflung.choices import Catalog, Named, refuse_python_object
from farflung.data.fake import fake
from farflung.data.fashion_mnist import fashion_mnist, fashion_mnist_sample
from farflung.data.folders import image_folder
from farflung.data.published import cifar10, cifar100, imagenette, mnist
from farflung.data.source import DataSource
from farflung.data.tables import hugging_face, parquet, parquet_files
from farflung.data.text import TextNeeds, text_file
from farflung.errors import BadInputError, suggestion

DEFAULT_DATA = "fashion-mnist-sample"
_AT_A_PATH = ("image-folder", "parquet", "text")


class DataCatalog(Catalog):
    """A path is short for the name of its kind with that path as `data_dir`, and is recorded so."""

    def find(self, name: str) -> tuple[str, Callable[..., Any]]:
        refuse_python_object(self.kind, name)
        if path := self.path_in(name):
            kind = _kind_at(path)
            return kind, self.entries[kind]
        if (spelling := _spelling(name)) in self.entries:
            return spelling, self.entries[spelling]
        if _could_be_on_the_hub(name):
            return name, hugging_face
        others = f"Give a path, a Hugging Face name, or one of: {', '.join(self.entries)}."
        advice = suggestion(spelling, self.entries, others)
        raise BadInputError(f"There is no data set {name!r}, and no such file or folder. {advice}")

    def path_in(self, name: str) -> Path | None:
        """A built-in name wins over a folder that is called the same."""
        path = os.path.expanduser(name)  # noqa: PTH111  (Unlike Path's, these never raise.)
        return Path(path) if _spelling(name) not in self.entries and os.path.exists(path) else None  # noqa: PTH110


DATA = DataCatalog(
    "data",
    {
        DEFAULT_DATA: fashion_mnist_sample,
        "fashion-mnist": fashion_mnist,
        "mnist": mnist,
        "cifar10": cifar10,
        "cifar100": cifar100,
        "imagenette": imagenette,
        "fake": fake,
        "image-folder": image_folder,
        "parquet": parquet,
        "text": text_file,
        "owner/name": hugging_face,
    },
    supplied=("data_dir", "needs", "repository"),
)


def load_data(named: Named | Path, data_dir: Path | None, needs: TextNeeds) -> tuple[DataSource, Any, Path | None]:
    """The data, how the run's record names it, and the absolute path of its files if the user gave one."""
    given: dict[str, Any] = dict(named) if isinstance(named, Mapping) else {"name": named}
    if isinstance(given.get("name"), Path):
        given["name"] = str(given["name"].absolute())
    choice = DATA.choose(given)
    if path := DATA.path_in(given["name"]):
        if data_dir is not None:
            raise BadInputError(f"data is the path {path}, so data_dir does not apply. Give one of them.")
        data_dir = path
    if data_dir is None and choice.name in _AT_A_PATH:
        raise BadInputError(f"The data {choice.name} needs a path. Give it as data_dir, or in place of the name.")
    if data_dir is not None and "data_dir" not in choice.parameter_names:
        hint = "Did you mean --data fashion-mnist?" if choice.name == DEFAULT_DATA else "Leave it out."
        raise BadInputError(f"data_dir does not apply to {choice.name}, which needs no files. {hint}")
    data_dir = data_dir and data_dir.absolute()
    return choice(data_dir=data_dir, needs=needs, repository=choice.name), choice.describe(), data_dir


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace("cifar-", "cifar")


def _kind_at(path: Path) -> str:
    if not path.is_dir():
        return "parquet" if path.suffix.lower() == ".parquet" else "text"
    train = path / "train"
    if train.is_dir():  # Searching all of an image folder would take as long as listing it.
        return "parquet" if any(train.glob("*.parquet")) else "image-folder"
    return "parquet" if any(parquet_files(path)) else "image-folder"


def _could_be_on_the_hub(name: str) -> bool:
    """A mistyped path should not be sent to the hub."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.lower().endswith((".txt", ".parquet"))
    return bool(shaped) and not Path(name).parent.is_dir()
