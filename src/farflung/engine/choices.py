"""What the engine may do, and what it has decided."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from farflung.engine.probe import Draws

# The fast paths, in the order in which they are given up.
PATHS = {
    "traced": "tracing",
    "batched": "batching",
    "channels_last": "channels-last",
    "pools_first": "early pooling",
    "threaded": "threads",
}


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    """What follows from the run's options.

    Attributes:
        paths: the fast paths that may be tried.
        precision: the coarsest type that the model computes in.
        check_every: the fast paths are checked at this step, at twice this step, at four times, and so on.
        is_labelled: whether every sample so far had labels, if that is known without a look at the counts.
        compile: the trace, or else each module, goes through `torch.compile`.
        single_samples_are_rare: a full micro-batch has several samples, so BatchNorm can learn statistics from those.
    """

    seed: int
    paths: frozenset[str]
    precision: torch.dtype
    check_every: int
    is_labelled: Callable[[], bool]
    compile: bool
    single_samples_are_rare: bool


@dataclasses.dataclass(frozen=True)
class Choices:
    """Checkpoints store these fields.

    Attributes:
        fast: anything but the plain loop is allowed.
        device: the kind of device that they were made for.
        watched: the probe has run.
        draws: where the model draws random numbers. Under activation checkpointing it does so throughout.
        form: that of the first batch, which is the one that a trace is made for.
        group: the most nodes in one batched call, where that is not the usual number for a CPU.
        stateful: the model changes its Python attributes, or objects in them.
        checked: these very choices have passed a check against the loop.
        fallbacks: each `path` that was given up, with the `step` and the `reason`.
    """

    fast: bool = True
    device: str = "cpu"
    watched: bool = False
    draws: Draws = "never"
    channels_last: bool = False
    traced: bool = False
    form: str = ""
    batched: bool = False
    group: int | None = None
    pools_first: bool = True
    threaded: bool = True
    stateful: bool = False
    checked: bool = False
    fallbacks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
