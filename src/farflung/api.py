"""`farflung.train`."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

import torch
from torch import nn

from farflung._util.choices import Named
from farflung._util.validation import checked
from farflung.config.options import Options
from farflung.config.recipes import flatten
from farflung.data.batching import Collate
from farflung.engine.losses import Loss
from farflung.experiments.results import Result
from farflung.launch.launcher import run_to_end
from farflung.monitoring.observer import StepInfo
from farflung.optim.factory import OptimizerSpec, ParamGroups
from farflung.reports.runs import run_in_memory
from farflung.runfolder.stored_options import continues_a_run, with_stored_options
from farflung.sharding.mesh import Mode
from farflung.strategies.core import Strategy


def train(
    model: nn.Module | Callable[[], nn.Module] | Named | EllipsisType = ...,
    train_data: Any = None,
    val_data: Any = None,
    *,
    strategy: Strategy | Named | None = None,
    optimizer: OptimizerSpec | None = None,
    tokenizer: Any = None,
    lora: int | Mapping[str, Any] | None = None,
    data: Named | Path | Sequence[str | os.PathLike[str]] | None = None,
    data_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    partition: Named | None = None,
    subset: float | None = None,
    normalize: Literal["none"] | Sequence[float] | Sequence[Sequence[float]] | None = None,
    image_size: int | None = None,
    skip_bad_images: bool | None = None,
    augment: Literal["none", "crop-flip", "resized-crop"] | None = None,
    crop_padding: int | None = None,
    randaugment_depth: int | None = None,
    randaugment_magnitude: int | None = None,
    mixup: float | None = None,
    loader_workers: int | None = None,
    pin_memory: bool | None = None,
    prefetch: int | None = None,
    num_nodes: int | None = None,
    batch_size: int | None = None,
    total_batch_size: int | None = None,
    micro_batch_size: int | None = None,
    drop_last: bool | None = None,
    shuffle: bool | None = None,
    max_steps: int | None = None,
    epochs: int | None = None,
    max_tokens: int | None = None,
    steps_per_epoch: int | None = None,
    outage_probability: float | None = None,
    outages: Mapping[int, Sequence[int]] | None = None,
    seed: int | None = None,
    lr: float | None = None,
    schedule: Named | Callable[[int], float] | None = None,
    schedule_steps: int | None = None,
    schedule_epochs: int | None = None,
    schedule_extensions: Sequence[int] | None = None,
    warmup_steps: int | None = None,
    warmup_epochs: float | None = None,
    clip_norm: float | None = None,
    label_smoothing: float | None = None,
    param_groups: ParamGroups | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: Literal["bf16", "fp16"] | None = None,
    loss_scale: float | Literal["off"] | None = None,
    loss_scale_growth: float | None = None,
    loss_scale_backoff: float | None = None,
    loss_scale_interval: int | None = None,
    loss_scale_retries: int | None = None,
    init_from: str | os.PathLike[str] | None = None,
    val_interval: int | None = None,
    val_epochs: int | None = None,
    val_at_start: bool | None = None,
    val_batch_size: int | None = None,
    val_size: int | Literal["all"] | None = None,
    val_split: float | None = None,
    skip_test: bool | None = None,
    val_nodes: int | None = None,
    bn_batches: int | None = None,
    target_accuracy: float | None = None,
    target_loss: float | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
    network: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    step_time: str | None = None,
    processes: int | None = None,
    devices_per_node: int | None = None,
    sharding: Mode | Sequence[Mode] | None = None,
    mesh: str | None = None,
    device: str | torch.device | None = None,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: float | None = None,
    join: str | None = None,
    nodes: int | Sequence[int] | None = None,
    bind: str | None = None,
    replay: str | os.PathLike[str] | None = None,
    engine: Literal["auto", "loop"] | None = None,
    activation_checkpointing: bool | None = None,
    compile: bool | None = None,
    memory_check: bool | None = None,
    deterministic: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    log_interval: int | None = None,
    log_nodes: bool | None = None,
    diagnostics_interval: int | None = None,
    diagnostics_per_layer: bool | None = None,
    progress: bool | None = None,
    export_nodes: bool | None = None,
    snapshot_interval: int | None = None,
    profile: bool | None = None,
    tensorboard: bool | None = None,
    wandb: Literal["online", "offline", "disabled"] | None = None,
    wandb_project: str | None = None,
    wandb_entity: str | None = None,
    wandb_tags: Sequence[str] | None = None,
    run_name: str | None = None,
    checkpoint_interval: int | None = None,
    checkpoint_epochs: int | None = None,
    checkpoint_steps: Sequence[int] | None = None,
    checkpoint_seconds: float | None = None,
    keep_checkpoints: int | None = None,
    resume: bool | None = None,
    from_step: int | None = None,
    trust: bool = False,
    loss: Loss | None = None,
    collate: Collate | None = None,
    callback: Callable[[StepInfo], object] | None = None,
) -> Result:
    """Trains one model on `num_nodes` nodes, and gives the mean of their weights.

    Keywords match the options of `farflung train`, whose `--help` explains each. One that is left at None has its
    default, or on a resume the stored run's value. The caller's model, random state and thread settings stay as
    they were.

    Args:
        model: a module, a function that builds one, or a name (default: lenet5).
        train_data: a Dataset, indexable or iterable, or a function `(node, num_nodes) -> Dataset`.
            Without it, the run uses the built-in set that `data` names.
        val_data: validation data in any of the forms of `train_data`, or None.
        strategy: a strategy, its name, or a mapping such as `{"name": "diloco", "h": 50}`.
        optimizer: a function from parameters to a torch optimizer, a name, or such a mapping.
        tokenizer: a Hugging Face name, a path, or a tokenizer of transformers or tokenizers.
        lora: a rank, or a mapping such as `{"rank": 8, "alpha": 16}`.
        partition: a name, or a mapping such as `{"name": "dirichlet", "alpha": 0.1}`.
        schedule: a name, a mapping such as `{"name": "cosine", "floor": 0.1}`, or
            a function from completed steps to a multiplier of the learning rate.
        loss: `loss(model, batch)`, which gives the mean loss or `(mean_loss, count)`, perhaps followed by
            a dict of further metrics. By default, (inputs, targets) gets cross-entropy and a dict
            calls `model(**batch).loss`.
        collate: joins a list of samples into a batch, in place of torch's `default_collate`.
        callback: gets a `StepInfo` after every step.
        out: the run folder. Without it nothing is written.
        trust: lets a run that is resumed import the code that its folder names, though it is not your own.

    Raises:
        BadInputError: an option, the model or the data cannot be used.
        RunFailedError: the loss was not finite, or a process or the disk failed.
        KeyboardInterrupt: a signal such as SIGTERM stopped the run. With `out`, a checkpoint was saved first.
    """
    given = {name: value for name, value in locals().items() if value is not None and name not in ("model", "trust")}
    if model is not ...:  # None would be a mistake, as when a function forgot to return its module.
        given["model"] = model
    given |= {name: str(given[name]).removeprefix("torch.") for name in given.keys() & {"device", "dtype"}}
    options = Options(**given)
    if options.out and continues_a_run(options):
        options = with_stored_options(flatten(given), options.out, checked("trust", trust, bool))
    finished = run_to_end(options, started=time.time())
    return Result(finished.model, finished.summary, run_in_memory(finished, options.out))
