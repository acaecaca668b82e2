"""The model that a run starts from: built or copied, checked, and given its first weights."""

import itertools
from typing import Any

import torch
from torch import nn

from farflung.choices import Choice, describe_object
from farflung.errors import BadInputError
from farflung.models.catalog import MODELS
from farflung.nodes.copies import replicate
from farflung.nodes.layout import trainable
from farflung.nodes.randomness import seed_globals
from farflung.training.checkpoints.store import checkpoints_in
from farflung.training.checkpoints.weights import load_weights
from farflung.training.options import Options
from farflung.training.preparing.datasets import Datasets
from farflung.training.storage.folder import CHECKPOINTS


def first_model(options: Options, choice: Choice | None, datasets: Datasets) -> tuple[nn.Module, Any]:
    """The model with its first weights, and how the run's record names it."""
    description: Any = describe_object(options.model)
    model: Any = options.model
    if choice:
        sizes = datasets.model_sizes() if {*MODELS.supplied} & choice.parameter_names else {}
        seed_globals(options.seed, "first weights")
        model, description = choice(**sizes), choice.describe()
    elif not isinstance(model, nn.Module):
        seed_globals(options.seed, "first weights")
        model = model()
    model = checked_module(model)
    try:
        model = replicate(model, share_weights=False).cpu()
    except Exception as error:
        raise BadInputError(f"Each node needs a copy of the model, but copy.deepcopy failed: {error}") from error
    if options.dtype:
        model.to(getattr(torch, options.dtype))
    check_weights(model)
    if options.init_from and not (options.resume and options.out and checkpoints_in(options.out / CHECKPOINTS)):
        load_weights(model, options.init_from, datasets.preprocessing)
    model.zero_grad()
    # Parts that were put in evaluation mode, such as frozen BatchNorm, stay so unless the whole model was.
    return model if model.training else model.train(), description


def checked_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise BadInputError(f"The model function gave a {type(model).__name__}. It must give an nn.Module.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise BadInputError("TorchScript modules cannot be copied for each node. Pass the model before scripting it.")
    if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        raise BadInputError("The model has lazy layers with no shape yet. Run one batch through it first.")
    return model


def check_weights(model: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in trainable(model).values()}
    if not dtypes:
        raise BadInputError("The model has no trainable parameters. Set requires_grad on at least one.")
    if len(dtypes) > 1 or not all(dtype.is_floating_point for dtype in dtypes):
        found = ", ".join(sorted(map(str, dtypes)))
        raise BadInputError(f"The model's trainable parameters must have one real type, not {found}. Set dtype.")
