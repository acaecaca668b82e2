"""Hugging Face's causal language models, by hub name or folder. No code and no pickle of theirs is ever loaded."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from farflung.errors import BadInputError
from farflung.extras import require
from farflung.models.needs import Needs
from farflung.phrases import first_line

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def is_folder(name: str) -> bool:
    return (Path(name).expanduser() / "config.json").is_file()


def spelled(name: str) -> str:
    """A folder is recorded in full, so that the run can be resumed from anywhere."""
    if is_folder(name):
        return str(Path(name).expanduser().resolve())
    if name.startswith((".", "/", "~")) or name.count("/") != 1 or Path(name).exists():
        raise BadInputError(
            f"The model {name!r} is neither a folder that holds a config.json nor a hub name like owner/model. "
            "To start from saved weights, name the model and use --init-from."
        )
    return name


def build(name: str, vocab_size: int, context_length: int, pretrained: bool = True) -> nn.Module:
    config, loader = _config(name), _library().AutoModelForCausalLM
    if vocab_size > (known := config.get_text_config().vocab_size):
        raise BadInputError(f"The text has {vocab_size} kinds of token, but {name} knows {known}. Use its tokenizer.")
    if (longest := _longest_context(config)) and context_length > longest:
        raise BadInputError(
            f"{name} takes at most {longest} tokens at once, not {context_length}. Shorten the context."
        )
    with _loading(name):
        if pretrained:
            _require_safetensors(name, config)
            model = loader.from_pretrained(name, config=config, trust_remote_code=False, use_safetensors=True)
        else:
            model = loader.from_config(config, trust_remote_code=False)
    model.shifts_labels = True
    # Weights are often stored in half precision, which is too coarse to take small updates.
    return model.to(torch.get_default_dtype()).train()


def needs(name: str, pretrained: bool) -> Needs:
    has_tokenizer = not is_folder(name) or any((Path(name) / file).is_file() for file in _TOKENIZER_FILES)
    return Needs(tokenizer=name if has_tokenizer else None, longest_context=_longest_context(_config(name)))


def _library() -> Any:
    return require("transformers", "transformers", "A Hugging Face model")


def _config(name: str) -> Any:
    library = _library()
    with _loading(name):
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # transformers would also put a causal head on an encoder like BERT, which sees the tokens that it predicts.
    encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if encoder or type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise BadInputError(
            f"{name} is a {config.model_type} model, not a causal language model. "
            "For other kinds, give the import path of a function that builds the model."
        )
    return config


def _longest_context(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _require_safetensors(name: str, config: Any) -> None:
    """Left alone, transformers asks a service to convert pickles, and opens any file that an index lists."""

    def fetch(file: str) -> Path | None:
        with contextlib.suppress(OSError):
            found = _library().utils.cached_file(name, file)
            return Path(found) if found else None
        return None

    stated = getattr(config, "transformers_weights", None)
    candidates = [stated] if stated else ["model.safetensors", "model.safetensors.index.json"]
    if path := next(filter(None, map(fetch, candidates)), None):
        files = json.loads(path.read_text())["weight_map"].values() if path.suffix == ".json" else [path.name]
        if all(file.endswith(".safetensors") for file in files):
            return
    raise BadInputError(
        f"Cannot get safetensors weights for {name}, and pickled ones are never opened. "
        "Convert them, or start from random weights with --model.pretrained false."
    )


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError:
        raise
    except Exception as error:  # transformers, the hub's client and safetensors each have their own classes.
        if "trust_remote_code" in str(error):
            raise BadInputError(
                f"{name} comes with code of its own, which is never run. "
                "If you trust it, give the import path of a function that builds the model."
            ) from None
        raise BadInputError(f"Cannot load the Hugging Face model {name} ({first_line(error)}).") from None
