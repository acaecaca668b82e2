"""What a plan is made for: a model without values, and the sizes of the data's shards."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from farflung.errors import BadInputError
from farflung.models.catalog import MODELS, needs_of
from farflung.models.needs import Needs
from farflung.report.hollow import META, build_hollow
from farflung.threads import split_evenly
from farflung.training.options import Options
from farflung.training.preparing.datasets import Datasets, open_datasets
from farflung.training.preparing.first_model import check_weights, checked_module

MOST_PARAMETERS = 10**13
_SCALES = {"": 1, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9, "g": 1e9}
_SCALES |= {"t": 1e12, "trillion": 1e12}
_BYTE_TEXT = {"vocab_size": 256, "context_length": 128}


@dataclasses.dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    shard_sizes: tuple[int, ...] | None

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())


def parse_parameters(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3}(?:,\d{3})+|[\d_]*\.?\d+(?:e\+?\d{1,2})?) ?([a-z]*)", text.strip().lower())
    count = round(float(re.sub("[,_]", "", match[1])) * _SCALES[match[2]]) if match and match[2] in _SCALES else 0
    if not 1 <= count <= MOST_PARAMETERS:
        raise BadInputError(f"--parameters cannot be {text!r}. Give a count up to 10T, such as 125M, 70B or 7e9.")
    return count


def make_subject(options: Options, num_nodes: int, parameters: int | None) -> Subject:
    assert isinstance(options.model, str | Mapping)
    choice = MODELS.choose(options.model)
    # The default data is images. A text model is planned without it.
    if options.data is None and not parameters and "vocab_size" in choice.parameter_names:
        sizes, shard_sizes = _BYTE_TEXT, None
    else:
        datasets, shard_sizes = _data(options, num_nodes, Needs() if parameters else needs_of(choice))
        sizes = datasets.model_sizes()
    if parameters:
        name, model = "a transformer", transformer_of(parameters)
    else:
        if "pretrained" in choice.parameter_names:
            choice = dataclasses.replace(choice, options=choice.options | {"pretrained": False})
        name, model = choice.name, checked_module(build_hollow(lambda: choice(**sizes)))
    if options.dtype:
        model.to(getattr(torch, options.dtype))
    check_weights(model)
    return Subject(name, model, shard_sizes)


def transformer_of(parameters: int) -> nn.Module:
    """Weights of exactly this count in a transformer's proportions, since compressors depend on their shapes.

    A block of width d, which is about 128 times the depth, has 12 d² numbers in matrices whose sides sum to 16 d.
    So has one matrix of 19 w by w, where w is 0.8 d, and that is quicker to go through than four.
    """
    width = max(1, min(round(0.8 * (parameters * 128 / 12) ** (1 / 3)), math.isqrt(parameters // 19)))
    width -= width % 64 if width > 64 else 0
    blocks, rest = divmod(parameters, 19 * width**2)
    shapes: list[Any] = [(19 * width, width)] * blocks + [(rest // width, width), (rest % width,)]
    return nn.ParameterList(torch.empty(shape, device=META) for shape in shapes if all(shape))


def _data(options: Options, num_nodes: int, needs: Needs) -> tuple[Datasets, tuple[int, ...] | None]:
    """The built-in sample may be too small for the nodes. Then, like an iterable, it has no epochs."""
    datasets = open_datasets(dataclasses.replace(options, partition=None), 1, needs)
    samples = len(datasets.train[0])
    if samples < num_nodes and options.data is None:
        return datasets, None
    if options.partition is None and samples >= num_nodes:
        return datasets, tuple(map(len, split_evenly(samples, num_nodes)))
    return datasets, tuple(map(len, open_datasets(options, num_nodes, needs).train))
