"""Starts a new run from saved weights."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from farflung.errors import BadInputError
from farflung.nodes.consensus import tensors_of
from farflung.training.checkpoints.store import MANIFEST, WEIGHTS, Checkpoint, checkpoints_in
from farflung.training.storage.folder import CHECKPOINTS, MODEL, SUMMARY


def load_weights(model: nn.Module, source: Path, preprocessing: dict[str, Any] | None) -> None:
    """`source` is a safetensors file, a checkpoint, or a run folder, finished or not."""
    path = _weights_file(source)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        before = json.loads((source / SUMMARY).read_bytes())["preprocessing"]
        if before and preprocessing and "mean" in before and before != preprocessing:
            warnings.warn(
                f"The weights in {source} were trained on inputs with {before}, but this run has {preprocessing}. "
                "To match them, keep that run's model options, normalize and image_size.",
                stacklevel=2,
            )
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInputError(
            f"Cannot read weights from {path} ({error}). init_from takes a run folder, a checkpoint or a "
            "safetensors file; pickled files are never opened."
        ) from None
    wanted = tensors_of(model)
    given = {wanted[name].data_ptr() for name in wanted.keys() & weights.keys()}  # A tied tensor needs one name.
    problems = [
        f"it lacks {name}" for name, tensor in wanted.items() if name not in weights and tensor.data_ptr() not in given
    ]
    problems += [f"the model has no {name}" for name in weights if name not in wanted]
    problems += [
        f"{name} is {list(weights[name].shape)} there and {list(tensor.shape)} in the model"
        for name, tensor in wanted.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    if problems:
        raise BadInputError(f"{path} does not fit the model: {'; '.join(problems[:3])}. Use the model that made it.")
    model.load_state_dict(weights, strict=False)


def _weights_file(source: Path) -> Path:
    if not source.is_dir():
        return source
    if not (source / SUMMARY).exists():  # An unfinished run's latest weights are in its checkpoints.
        source = next(reversed(checkpoints_in(source / CHECKPOINTS).values()), Checkpoint(source)).path
    if (source / MANIFEST).exists():
        try:
            Checkpoint(source).verify(WEIGHTS)
        except BadInputError as error:
            raise BadInputError(f"{error}. Point init_from at another checkpoint.") from None
        return source / WEIGHTS
    return source / MODEL
