"""The rows of `tuned.py`: what each holds fixed, what it searches, and the saving that it must reach."""

import dataclasses
from typing import Any

from farflung import Range

TRIALS, CLOSER_TRIALS = 8, 4


@dataclasses.dataclass(frozen=True)
class Row:
    fixed: dict[str, Any]
    search: dict[str, Any]
    saving: int | None = None
    closer: dict[str, Any] | None = None  # The ranges of a last wave of trials.


ADAMW = {"optimizer": "adamw"}
RATES = {"lr": Range(0.003, 0.05, log=True)}
OUTER = {"strategy.outer_lr": Range(0.4, 1.6, log=True), "strategy.outer_momentum": Range(0.1, 0.9)}
# In the ranges above, these rounds want the highest outer rate and the lowest momentum.
LONG_ADAMW_ROUNDS = {
    "lr": Range(0.001, 0.02, log=True),
    "strategy.outer_lr": Range(0.7, 3, log=True),
    "strategy.outer_momentum": Range(0, 0.6),
}


def coded_rounds(saving: int) -> dict[str, Any]:
    """Four bits need rounds of about saving / 8 steps, and two bits half of that."""
    return {"strategy.h": Range(saving // 25, saving // 6, log=True), "strategy.compress": ["int4", "int2"]}


def sparse_rounds(saving: int) -> dict[str, Any]:
    return {
        "optimizer": ["muon", "adamw"],
        "strategy.h": Range(saving // 100, saving // 12, log=True),
        "strategy.density": Range(0.015, 0.4, log=True),
        "strategy.decay": Range(0.7, 1),
        "strategy.outer_lr": Range(0.5, 3, log=True),
    }


TEXT = {
    "ddp-adamw": Row({"strategy": "ddp", **ADAMW}, RATES),
    "ddp-muon": Row({"strategy": "ddp", "optimizer": "muon"}, RATES),
    "alone": Row({"strategy": "ddp", "num_nodes": 1, **ADAMW}, RATES),
    "diloco-200x": Row({"strategy": "diloco", **ADAMW}, RATES | OUTER | coded_rounds(200), 200),
    "muloco-200x": Row({"strategy": "muloco"}, RATES | OUTER | coded_rounds(200), 200),
    "sparseloco-200x": Row({"strategy": "sparseloco"}, RATES | sparse_rounds(200), 200),
    "diloco-1000x": Row({"strategy": "diloco", **ADAMW}, LONG_ADAMW_ROUNDS | coded_rounds(1000), 1000),
    "muloco-1000x": Row({"strategy": "muloco"}, RATES | OUTER | coded_rounds(1000), 1000),
    "sparseloco-1000x": Row({"strategy": "sparseloco"}, RATES | sparse_rounds(1000), 1000),
    # These three choose their own savings. Without a floor, each would turn itself into DDP.
    "demo": Row(
        {"strategy": "demo"}, {"lr": Range(0.001, 0.02, log=True), "strategy.topk": Range(4, 64, log=True)}, 20
    ),
    "sparta": Row({"strategy": "sparta", **ADAMW}, RATES | {"strategy.p": Range(0.005, 0.2, log=True)}, 20),
    "noloco": Row({"strategy": "noloco", **ADAMW}, RATES | OUTER | {"strategy.h": Range(5, 50, log=True)}, 20),
}

IMAGE_WORKLOAD = {"model": "lenet5", "data": "fashion-mnist", "val_split": 0.1, "val_nodes": 0}
IMAGE_WORKLOAD |= {"num_nodes": 8, "batch_size": 32, "max_steps": 2000, "warmup_steps": 100}
LINEAR_MUON = {"name": "muon", "convolutions": False}  # AdamW trains the convolutions.
INNER = {"lr": Range(0.002, 0.05, log=True), "optimizer": [LINEAR_MUON, "adamw"]}
WIDE_OUTER = OUTER | {"strategy.outer_lr": Range(0.4, 2.5, log=True)}
# The loss draws a search to AdamW, whereas Muon has the best accuracy in each row.
WITH_MUON = {"lr": Range(0.008, 0.03, log=True), "optimizer": [LINEAR_MUON]}


def diloco_on_images(saving: int) -> Row:
    closer = {
        "strategy.outer_lr": Range(0.6, 1.2, log=True),
        "strategy.outer_momentum": Range(0.4, 0.8),
        "strategy.h": Range(saving // 16, saving // 7, log=True),
    }
    return Row({"strategy": "diloco"}, INNER | WIDE_OUTER | coded_rounds(saving), saving, WITH_MUON | closer)


IMAGES = {
    "ddp": Row({"strategy": "ddp"}, INNER, closer=WITH_MUON),
    "diloco-200x": diloco_on_images(200),
    "diloco-1000x": diloco_on_images(1000),
}
ROWS = {"text": TEXT, "images": IMAGES}
