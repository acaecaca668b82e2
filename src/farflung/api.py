"""`farflung.train`."""

import numbers
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from farflung._util.choices import Named
from farflung.config.options import Options
from farflung.data.batching import Collate
from farflung.engine.losses import Loss
from farflung.experiments.results import Result
from farflung.launch.launcher import run_to_end
from farflung.optim.factory import OptimizerSpec, ParamGroups
from farflung.reports.runs import run_in_memory
from farflung.sharding.mesh import Mode
from farflung.strategies.core import Strategy
from farflung.training.monitoring.observer import StepInfo


def train(
    model: nn.Module | Callable[[], nn.Module] | Named = Options.model,
    train_data: Any = None,
    val_data: Any = None,
    *,
    strategy: Strategy | Named = Options.strategy,
    optimizer: OptimizerSpec | None = None,
    tokenizer: Any = None,
    lora: int | Mapping[str, Any] | None = None,
    data: Named | Path | Sequence[str | os.PathLike[str]] | None = None,
    data_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    partition: Named | None = None,
    subset: float | None = None,
    normalize: Literal["none"] | Sequence[float] | Sequence[Sequence[float]] | None = None,
    image_size: int | None = None,
    skip_bad_images: bool = Options.skip_bad_images,
    augment: Literal["none", "crop-flip", "resized-crop"] = Options.augment,
    crop_padding: int | None = None,
    randaugment_depth: int | None = None,
    randaugment_magnitude: int | None = None,
    mixup: float | None = None,
    loader_workers: int = Options.loader_workers,
    pin_memory: bool = Options.pin_memory,
    prefetch: int | None = None,
    num_nodes: int | None = None,
    batch_size: int = Options.batch_size,
    total_batch_size: int | None = None,
    micro_batch_size: int | None = None,
    drop_last: bool = Options.drop_last,
    shuffle: bool = Options.shuffle,
    max_steps: int | None = None,
    epochs: int | None = None,
    max_tokens: int | None = None,
    steps_per_epoch: int | None = None,
    outage_probability: float | None = None,
    outages: Mapping[int, Sequence[int]] | None = None,
    seed: int = Options.seed,
    edition: int = Options.edition,
    lr: float | None = None,
    schedule: Named | Callable[[int], float] = Options.schedule,
    schedule_steps: int | None = None,
    schedule_epochs: int | None = None,
    schedule_extensions: Sequence[int] | None = None,
    warmup_steps: int | None = None,
    warmup_epochs: float | None = None,
    clip_norm: float | None = None,
    label_smoothing: float = Options.label_smoothing,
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
    val_at_start: bool = Options.val_at_start,
    val_batch_size: int | None = None,
    val_size: int | Literal["all"] | None = None,
    val_split: float | None = None,
    skip_test: bool = False,
    val_nodes: int = Options.val_nodes,
    bn_batches: int | None = None,
    target_accuracy: float | None = None,
    target_loss: float | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
    network: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    step_time: str | None = None,
    processes: int | None = None,
    devices_per_node: int = Options.devices_per_node,
    sharding: Mode | Sequence[Mode] | None = None,
    mesh: str | None = None,
    device: str | torch.device = Options.device,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: float = Options.timeout,
    join: str | None = None,
    nodes: int | Sequence[int] | None = None,
    bind: str | None = None,
    replay: str | os.PathLike[str] | None = None,
    engine: Literal["auto", "loop"] = Options.engine,
    activation_checkpointing: bool = Options.activation_checkpointing,
    compile: bool = Options.compile,
    memory_check: bool = Options.memory_check,
    deterministic: bool = Options.deterministic,
    out: str | os.PathLike[str] | None = None,
    log_interval: int = Options.log_interval,
    log_nodes: bool = Options.log_nodes,
    diagnostics_interval: int | None = None,
    diagnostics_per_layer: bool = Options.diagnostics_per_layer,
    progress: bool = Options.progress,
    export_nodes: bool = Options.export_nodes,
    snapshot_interval: int | None = None,
    profile: bool = Options.profile,
    tensorboard: bool = Options.tensorboard,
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
    resume: bool = Options.resume,
    from_step: int | None = None,
    loss: Loss | None = None,
    collate: Collate | None = None,
    callback: Callable[[StepInfo], object] | None = None,
) -> Result:
    """Trains one model on `num_nodes` nodes, and gives the mean of their weights.

    Keywords match the options of `farflung train`, whose `--help` explains each. The caller's model,
    random state and thread settings stay as they were.

    Args:
        model: a module, a function that builds one, or a name.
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

    Raises:
        BadInputError: an option, the model or the data cannot be used.
        RunFailedError: the loss was not finite, or a process or the disk failed.
        KeyboardInterrupt: a signal such as SIGTERM stopped the run. With `out`, a checkpoint was saved first.
    """
    given: dict[str, Any] = dict(locals())
    given |= {"device": str(device), "dtype": dtype and str(dtype).removeprefix("torch.")}
    for name, default in (train.__kwdefaults__ or {}).items():
        if given[name] is default or (isinstance(given[name], numbers.Real) and given[name] == default):
            del given[name]
    options = Options(**given)
    finished = run_to_end(options, started=time.time())
    return Result(finished.model, finished.summary, run_in_memory(finished, options.out))
