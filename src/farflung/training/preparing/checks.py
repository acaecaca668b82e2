"""Refuses options that contradict each other or would have no effect."""

import dataclasses

from torch import nn

from farflung.errors import BadInputError
from farflung.nodes.losses import check_loss
from farflung.training.options import Options
from farflung.training.preparing.datasets import Datasets

_NEED_A_FOLDER = ("resume", "tensorboard", "profile", "export_nodes", "snapshot_interval")
_MOST_TOKENS_OF_A_BYTE_MODEL = 1024
_NEED_VALIDATION = ("val_batch_size", "val_epochs", "val_at_start", "target_accuracy")


def check_options(options: Options) -> None:
    given = [
        field.name for field in dataclasses.fields(options) if "help" in field.metadata and getattr(options, field.name)
    ]
    for name in given:
        if (name in _NEED_A_FOLDER or name.startswith("checkpoint_") or name == "keep_checkpoints") and not options.out:
            raise BadInputError(f"{name} needs a run folder. Name one with out.")
        if name.startswith("loss_scale") and options.autocast != "fp16":
            raise BadInputError(f"{name} applies to autocast fp16. Set that, or leave it out.")
        if name.startswith("loss_scale_") and options.loss_scale == "off":
            raise BadInputError(f"{name} does not apply when loss_scale is off. Leave it out.")
        if name.startswith("wandb_") and not options.wandb:
            raise BadInputError(f"{name} applies to Weights & Biases. Set wandb to online or offline.")
    if options.run_name and not (options.wandb or options.tensorboard):
        raise BadInputError("run_name names the run in TensorBoard or wandb. Turn one on, or name the folder with out.")
    if options.loss:
        check_loss(options.loss)
        if options.label_smoothing:
            raise BadInputError("label_smoothing applies to the default loss. Smooth the labels in your own.")
    if isinstance(options.schedule, type):
        raise BadInputError("schedule is a function from completed steps to a multiplier, as LambdaLR takes.")


def check_data(options: Options, datasets: Datasets, model: nn.Module) -> None:
    for name in _NEED_VALIDATION if datasets.val is None else ():
        if getattr(options, name):
            raise BadInputError(f"{name} needs validation data, and there is none. Give some, or set val_split.")
    if "tokenizer" not in (datasets.preprocessing or {}):
        return
    if options.label_smoothing:
        raise BadInputError("label_smoothing does not apply to text, where the model computes its own loss.")
    tokens = getattr(getattr(model, "config", None), "vocab_size", 0)
    if datasets.preprocessing == {"tokenizer": None} and tokens > _MOST_TOKENS_OF_A_BYTE_MODEL:
        raise BadInputError(
            f"The model knows {tokens:,} tokens, but without its tokenizer the text would be read as bytes. "
            "Give the model by its name, or as a folder that holds its tokenizer."
        )
