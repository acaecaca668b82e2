"""The options of the loss, and of how gradients are computed."""

import operator
from typing import Annotated, Literal

import torch
from pydantic import Field

from farflung._util.declarations import Config, Function, Need, option, per_host, resumable
from farflung._util.validation import (
    BelowOne,
    Count,
    Fraction,
    Positive,
)
from farflung.engine.precision import Autocast

DEFAULT_LOSS = Need("loss", "applies to the default loss. Smooth the labels in your own.", operator.not_)
NO_TEXT = Need("is_text", "does not apply to text. There the model computes its own loss.", operator.not_)
FP16 = Need("autocast", "applies to autocast fp16. Set that, or leave it out.", lambda kind: kind == "fp16")
SCALING = Need("loss_scale", "does not apply when loss_scale is off. Leave it out.", lambda scale: scale != "off")


class LossConfig(Config):
    """What is minimized."""

    loss: Function | None = option(None, "a function of the model and a batch", unset="cross-entropy", flag=False)
    label_smoothing: BelowOne = option(
        0.0, "the default cross-entropy's label smoothing, in training only", needs=[DEFAULT_LOSS, NO_TEXT]
    )


class EngineConfig(Config):
    """The precision, the memory and the kernels of a step."""

    dtype: Literal["float32", "float64", "bfloat16"] | None = option(
        None, "the weights' type", unset="the model's", also_takes=torch.dtype
    )
    autocast: Autocast | None = option(None, "mixed precision over float32 weights; fp16 scales the loss")
    engine: Literal["auto", "loop"] = per_host("auto", "loop runs the nodes one by one, without any fast path")
    activation_checkpointing: bool = resumable(False, "save memory by running repeated blocks again in backward")
    compile: bool = resumable(False, "train through torch.compile")
    memory_check: bool = per_host(True, "refuse a run that is estimated not to fit in memory")
    deterministic: bool = resumable(False, "allow only kernels that repeat their results, which matters on a GPU")


class LossScaleConfig(Config, needs=[FP16], optional=True):
    """How the loss is scaled under fp16."""

    loss_scale: Positive | Literal["off"] = option(65536.0, "the first loss scale", metavar="X|off")
    loss_scale_growth: Annotated[float, Field(ge=1)] = option(
        2.0, "the scale's factor after an interval without overflow", needs=[SCALING]
    )
    loss_scale_backoff: Fraction = option(0.5, "the scale's factor after an overflow", needs=[SCALING])
    loss_scale_interval: Count = option(2000, "steps without overflow before the scale grows", needs=[SCALING])
    loss_scale_retries: Count = option(24, "how often one batch may be run again", needs=[SCALING])
