"""Says in a few words what lies in a place that an option names. The same content anywhere gives the same words."""

from pathlib import Path
from typing import Any

from farflung._util.choices import Choice
from farflung.data.text.tokenizing import load_tokenizer
from farflung.models import from_transformers, pretrained_files
from farflung.runfolder.checksums import files_checksum, plain_checksum
from farflung.runfolder.files import read_json
from farflung.runfolder.weights import weight_files

_ABOUT_THE_COPY = ("_name_or_path", "_commit_hash", "transformers_version")


def model_content(choice: Choice) -> str | None:
    """Describes the files of a Hugging Face model, from a folder or from the hub. Other models have none."""
    if getattr(choice.target, "func", None) is not from_transformers.build:
        return None
    options = choice.defaults | choice.options
    return hugging_face_content(choice.name, with_weights=options["pretrained"])


def hugging_face_content(name: str, with_weights: bool) -> str:
    """Describes the configuration under a folder's or a hub model's name, and perhaps its weights."""
    folder = pretrained_files.folder_of(name)
    config = plain_checksum(_without_origin(read_json(folder / "config.json")))
    if not with_weights:
        return f"config.json {config}"
    return f"config.json {config}, weights {files_checksum(pretrained_files.weight_files(folder))}"


def tokenizer_content(tokenizer: Any) -> str:
    """Describes a tokenizer's vocabulary.

    Each version of its library writes its rules in another way, so those count through the tokens of the data.
    """
    vocabulary = load_tokenizer(tokenizer).get_vocab()
    return f"{len(vocabulary)} tokens, vocabulary {plain_checksum(vocabulary)}"


def weights_content(source: Path) -> str:
    """Describes the weights that `init_from` takes from a file, a checkpoint or a folder."""
    return f"weights {files_checksum(weight_files(source))}"


def _without_origin(config: Any) -> Any:
    """Drops the entries that say where a configuration came from and what wrote it."""
    if not isinstance(config, dict):
        return config
    return {key: _without_origin(value) for key, value in config.items() if key not in _ABOUT_THE_COPY}
