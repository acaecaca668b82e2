"""Weights that a run writes on request, beside `model.safetensors`."""

import functools
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from farflung.data.text import load_tokenizer
from farflung.nodes.consensus import tensors_of
from farflung.nodes.nodes import Nodes
from farflung.training.processes.team import by_the_first
from farflung.training.storage.files import write_tensors, writing


def write_snapshot(folder: Path, step: int, weights: dict[str, Tensor]) -> None:
    _write(folder / "snapshots" / f"step-{step:08}.safetensors", weights)


def write_nodes(folder: Path, nodes: Nodes) -> None:
    """Each process writes its own nodes."""
    inside = nodes.placement.inside
    for node, module in zip(nodes.ids, nodes.modules, strict=True):
        weights = nodes.placement.whole_weights(tensors_of(module), wanted=inside.rank == 0)
        by_the_first(inside, functools.partial(_write, folder / "nodes" / f"node-{node:05}.safetensors", weights))


def write_transformers_config(folder: Path, model: nn.Module, tokenizer: str | None) -> None:
    """With its configuration and tokenizer beside the weights, `from_pretrained` opens the run folder."""
    config: Any = getattr(model, "config", None)
    if hasattr(config, "save_pretrained") and hasattr(model, "from_pretrained"):
        with writing(folder / "config.json"):
            config.save_pretrained(folder)
            if tokenizer:
                load_tokenizer(tokenizer).save_pretrained(folder)


def _write(path: Path, weights: dict[str, Tensor]) -> None:
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_tensors(path, weights)
