"""Checks that two hosts, or a run and its continuation, mean the same run, and names what differs."""

import re
import reprlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from farflung.comm.packing import bytes_of
from farflung.comm.transport import Transport
from farflung.data.batching import map_tensors
from farflung.data.shard import Shard
from farflung.errors import BadInputError
from farflung.network.descriptions import PRICING_OPTIONS
from farflung.nodes.randomness import seed_globals
from farflung.training.preparing.datasets import Datasets

_MAY_DIFFER_BY_HOST = (
    "data_dir",
    "init_from",
    "device",
    "engine",
    "timeout",
    "loader_workers",
    "pin_memory",
    "prefetch",
)
MAY_CHANGE_ON_RESUME = (
    *_MAY_DIFFER_BY_HOST,
    *("devices_per_node", "sharding", "mesh", *PRICING_OPTIONS),
    *("processes", "backend", "micro_batch_size", "log_interval", "format_version"),
    *("max_steps", "epochs", "schedule_steps", "val_interval", "val_size", "val_nodes"),
    *("val_epochs", "val_at_start", "val_batch_size", "target_accuracy", "activation_checkpointing", "compile"),
    *("deterministic", "profile", "log_nodes", "export_nodes", "snapshot_interval", "tensorboard", "run_name"),
    *("wandb", "wandb_project", "wandb_entity", "wandb_tags"),
    *("diagnostics_interval", "diagnostics_per_layer"),
    *("checkpoint_interval", "checkpoint_seconds", "checkpoint_epochs", "checkpoint_steps", "keep_checkpoints"),
)
_MODEL = "the model's"
_SAMPLES_COMPARED = 16


def require_hosts_agree(transport: Transport, facts: Mapping[str, Any]) -> None:
    everyone = transport.share({key: value for key, value in facts.items() if key not in _MAY_DIFFER_BY_HOST})
    for rank, theirs in enumerate(everyone):
        if difference := _difference(everyone[0], theirs, "in process 0", f"in process {rank}"):
            raise BadInputError(f"The hosts disagree: {difference}. Give every host the same settings, model and data.")


def require_same_run(stored: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> None:
    """What `stored` does not mention was added to farflung since, and is not compared."""
    keys = [key for key in {**stored, **now} if key in stored or key.startswith((_MODEL, "loss", "collate"))]
    fixed = [{key: facts.get(key) for key in keys if key not in MAY_CHANGE_ON_RESUME} for facts in (stored, now)]
    if difference := _difference(fixed[0], fixed[1], "in that run", "now"):
        raise BadInputError(
            f"Cannot resume {folder}: {difference}. Keep it as it was, or start a new run from the saved weights "
            f"with --init-from {folder} (init_from= in Python)."
        )


def model_facts(model: nn.Module) -> dict[str, str]:
    facts = {}
    for name, parameter in model.named_parameters():
        facts[f"{_MODEL} {name}"] = f"{list(parameter.shape)}{'' if parameter.requires_grad else ', frozen'}"
    for name, layer in model.named_modules():
        if name:
            facts[f"{_MODEL} layer {name}"] = re.sub(
                " at 0x[0-9a-f]+", "", f"{type(layer).__name__}({layer.extra_repr()})"
            )
    return facts


def data_facts(datasets: Datasets, across_hosts: bool) -> dict[str, Any]:
    """Data in memory is compared whole. Hosts compare other indexable data by a few samples."""
    sets = {"training": datasets.train[:1] if isinstance(datasets.train, list) else []}
    if across_hosts:
        sets["validation"] = datasets.val.sources if datasets.val else []
    facts: dict[str, Any] = {}
    for name, sources in sets.items():
        if len(sources) == 1 and isinstance(shard := sources[0], Shard):
            facts[f"the size of the {name} data"] = len(shard.dataset)
            if hasattr(shard.dataset, "content_checksum"):
                facts[f"the checksum of the {name} text or file names"] = shard.dataset.content_checksum
            if shard.in_memory or across_hosts:
                facts[f"the checksum of the {name} data"] = checksum(
                    shard.dataset.tensors if shard.in_memory else _few(shard)
                )
    if across_hosts:
        facts["whether there is validation data"] = datasets.val is not None
    return facts


def checksum(tree: Any) -> str:
    total = 0

    def add(tensor: Tensor) -> Tensor:
        nonlocal total
        total = zlib.crc32(bytes_of(tensor.cpu()).numpy().data, total)
        return tensor

    map_tensors(add, tree)
    return f"{total:08x}"


def _few(shard: Shard) -> list[Any]:
    def numbers(sample: Any) -> Any:
        if isinstance(sample, Mapping | list | tuple):
            return [numbers(part) for part in (sample.values() if isinstance(sample, Mapping) else sample)]
        try:  # Rounded, since transforms may differ in the last bits between processors.
            tensor = torch.as_tensor(list(sample.encode()) if isinstance(sample, str) else sample)
        except (TypeError, ValueError, RuntimeError):
            return None
        return tensor.bfloat16() if tensor.is_floating_point() else tensor

    seed_globals("compare data")
    return [numbers(sample) for sample in shard.samples(shard.indices[:: -(-len(shard) // _SAMPLES_COMPARED)])]


def _difference(first: Mapping[str, Any], second: Mapping[str, Any], first_place: str, second_place: str) -> str | None:
    show = reprlib.Repr()
    show.maxstring = 120
    for key in {**first, **second}:
        if first.get(key) != second.get(key):
            values = ["absent" if facts.get(key) is None else show.repr(facts[key]) for facts in (first, second)]
            return f"{key} is {values[0]} {first_place} but {values[1]} {second_place}"
    return None
