"""Finds the files of a Hugging Face model on this machine."""

import json
from pathlib import Path

from farflung.errors import BadInputError, import_extra
from farflung.models.from_transformers import is_folder

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def folder_of(name: str) -> Path:
    """Gives the model's own folder, or that of its copy in the hub's cache. It downloads nothing."""
    if is_folder(name):
        return Path(name).expanduser()
    transformers = import_extra("transformers", "transformers", "A Hugging Face model")
    try:
        return Path(transformers.utils.cached_file(name, "config.json", local_files_only=True)).parent
    except (OSError, ValueError):
        raise BadInputError(f"The model {name} is neither a folder nor in Hugging Face's cache. Restore it.") from None


def weight_files(folder: Path) -> list[Path]:
    """Gives the safetensors files that `from_pretrained` reads from a folder."""
    stated = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    usual = _WHOLE if (folder / _WHOLE).is_file() else _INDEX
    path = folder / (stated or usual)
    if path.suffix != ".json" or not path.is_file():
        return [path]
    names = set(json.loads(path.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]
