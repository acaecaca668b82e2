"""What a plan is made for: a model without values, and the sizes of the data's shards."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from farflung._util.threads import split_evenly
from farflung.config.options import Options
from farflung.data.base.source import Needs
from farflung.data.text.tokenizing import load_tokenizer, tokenizer_name
from farflung.data.text.windows import context_for
from farflung.errors import BadInputError
from farflung.models.catalog import MODELS, is_for_text, needs_of, without_weights
from farflung.models.lora import with_adapters
from farflung.models.meta import META, build_on_meta, emptied
from farflung.nodes.modules import replicate
from farflung.training.casting import cast
from farflung.training.datasets import Datasets
from farflung.training.default_optimizer import steps_for_muon
from farflung.training.initial_model import check_weights, checked_module, sizes_for

MOST_PARAMETERS = 10**13
_SCALES = {"": 1, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9, "g": 1e9}
_SCALES |= {"t": 1e12, "trillion": 1e12}


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: nn.Module
    shard_sizes: tuple[int, ...] | None
    tokens_per_sample: float | None
    steps_for_muon: float

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())


def parse_parameters(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3}(?:,\d{3})+|[\d_]*\.?\d+(?:e\+?\d{1,2})?) ?([a-z]*)", text.strip().lower())
    count = round(float(re.sub("[,_]", "", match[1])) * _SCALES[match[2]]) if match and match[2] in _SCALES else 0
    if not 1 <= count <= MOST_PARAMETERS:
        raise BadInputError(f"--parameters cannot be {text!r}. Give a count up to 10T, such as 125M, 70B or 7e9.")
    return count


def make_workload(options: Options, num_nodes: int, parameters: int | None) -> Workload:
    choice = MODELS.choose(options.model) if isinstance(options.model, str | Mapping) and not parameters else None
    for_text, shard_sizes, sizes = bool(choice and is_for_text(choice)), None, {}
    # The default data is images. A text model is planned without it.
    if not vars(options).keys() & {"data", "train_data"} and (for_text or (parameters and options.max_tokens)):
        vocabulary = 256 if options.tokenizer is None else len(load_tokenizer(tokenizer_name(options.tokenizer)))
        length = context_for(needs_of(choice) if choice else Needs(), None)
        sizes, tokens_per_sample = {"vocab_size": vocabulary, "context_length": length}, length - 1.0
    else:
        datasets, shard_sizes = _data(options, num_nodes, needs_of(choice) if choice else Needs())
        sizes = datasets.model_sizes(for_text) if choice and {*MODELS.supplied} & choice.parameter_names else {}
        sizes = sizes if choice or parameters else sizes_for(options.model, options, datasets)
        tokens_per_sample = datasets.tokens_per_sample() if options.max_tokens else 0
        for_text = for_text or datasets.text is not None

    def build() -> nn.Module:
        given: Any = without_weights(choice) if choice else options.model
        model = emptied(replicate(given)) if isinstance(given, nn.Module) else checked_module(given(**sizes))
        return with_adapters(model, options.lora)[0] if options.lora else model

    if parameters and options.lora:
        raise BadInputError("lora needs a model, not only its size. Give a model, or the adapters' size as parameters.")
    model = transformer_of(parameters) if parameters else emptied(build_on_meta(build))
    if options.dtype:
        cast(model, getattr(torch, options.dtype))
    check_weights(model)
    name = choice.name if choice else "a transformer" if parameters else "a model"
    for_muon = math.inf if parameters else steps_for_muon(model, choice, options, on_text=for_text)
    return Workload(name, model, shard_sizes, tokens_per_sample, for_muon)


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
    datasets = Datasets(options.replace(partition=None), 1, needs)
    samples = len(datasets.train[0]) if isinstance(datasets.train, list) else 0
    if not samples or (samples < num_nodes and not vars(options).keys() & {"data", "train_data"}):
        return datasets, None
    if "partition" not in vars(options) and samples >= num_nodes:
        return datasets, tuple(map(len, split_evenly(samples, num_nodes)))
    return datasets, tuple(map(len, Datasets(options, num_nodes, needs).train))
