"""`farflung.train`."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from farflung.choices import Named
from farflung.data.batching import Collate
from farflung.nodes.losses import Loss
from farflung.optim.recipe import OptimizerSpec, ParamGroups
from farflung.report.runs import Run, run_in_memory
from farflung.sharding.mesh import Mode
from farflung.strategies.base import Strategy
from farflung.training.execute import execute
from farflung.training.options import Options
from farflung.training.reporting.observer import StepInfo


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run gives back. In a notebook it shows its summary and plots.

    Attributes:
        model: an ordinary module with the consensus weights, on the CPU and in evaluation mode.
        summary: the content of `summary.json`.
    """

    model: nn.Module = dataclasses.field(repr=False)
    summary: dict[str, Any]
    _run: Run = dataclasses.field(repr=False, compare=False)

    def _repr_html_(self) -> str:
        from farflung.report.page import notebook_view  # matplotlib takes a second to import.

        return notebook_view(self._run)


def train(
    model: nn.Module | Callable[[], nn.Module] | Named = "lenet5",
    train_data: Any = None,
    val_data: Any = None,
    *,
    strategy: Strategy | Named = "diloco",
    optimizer: OptimizerSpec | None = None,
    data: Named | Path | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    partition: Named | None = None,
    subset: int | None = None,
    normalize: Literal["none"] | Sequence[float] | Sequence[Sequence[float]] | None = None,
    image_size: int | None = None,
    skip_bad_images: bool = False,
    augment: Literal["none", "crop-flip", "resized-crop"] = "none",
    randaugment_depth: int | None = None,
    randaugment_magnitude: int | None = None,
    mixup: float | None = None,
    loader_workers: int = 0,
    pin_memory: bool = False,
    prefetch: int | None = None,
    num_nodes: int | None = None,
    batch_size: int = 32,
    total_batch_size: int | None = None,
    micro_batch_size: int | None = None,
    drop_last: bool = False,
    shuffle: bool = True,
    max_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    outage_probability: float | None = None,
    outages: Mapping[int, Sequence[int]] | None = None,
    seed: int = 0,
    lr: float | None = None,
    schedule: Named | Callable[[int], float] = "cosine",
    schedule_steps: int | None = None,
    warmup_steps: int | None = None,
    warmup_epochs: float | None = None,
    clip_norm: float | None = None,
    label_smoothing: float = 0.0,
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
    val_at_start: bool = False,
    val_batch_size: int | None = None,
    val_size: int | None = None,
    val_split: float | None = None,
    val_nodes: int = 16,
    bn_batches: int | None = None,
    target_accuracy: float | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
    network: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    step_time: str | None = None,
    processes: int | None = None,
    devices_per_node: int = 1,
    sharding: Mode | Sequence[Mode] | None = None,
    mesh: str | None = None,
    device: str | torch.device = "auto",
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: float = 600.0,
    engine: Literal["auto", "loop"] = "auto",
    activation_checkpointing: bool = False,
    compile: bool = False,
    deterministic: bool = False,
    out: str | os.PathLike[str] | None = None,
    log_interval: int = 10,
    log_nodes: bool = False,
    diagnostics_interval: int | None = None,
    diagnostics_per_layer: bool = False,
    progress: bool = True,
    export_nodes: bool = False,
    snapshot_interval: int | None = None,
    profile: bool = False,
    tensorboard: bool = False,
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
    resume: bool = False,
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
        val_data: the same, or None.
        strategy: a strategy, its name, or a mapping such as `{"name": "diloco", "h": 50}`.
        optimizer: a function from parameters to a torch optimizer, a name, or such a mapping.
        partition: a name, or a mapping such as `{"name": "dirichlet", "alpha": 0.1}`.
        schedule: a name, a mapping such as `{"name": "cosine", "floor": 0.1}`, or
            a function from completed steps to a multiplier of the learning rate.
        loss: `loss(model, batch)`, which gives the mean loss or `(mean_loss, count)`. By default,
            (inputs, targets) gets cross-entropy and a dict calls `model(**batch).loss`.
        collate: joins a list of samples into a batch, in place of torch's `default_collate`.
        callback: gets a `StepInfo` after every step.
        out: the run folder. Without it nothing is written.

    Raises:
        BadInputError: an option, the model or the data cannot be used.
        RunFailedError: the loss was not finite, or a process or the disk failed.
        KeyboardInterrupt: SIGINT or SIGTERM stopped the run. With `out`, a checkpoint was saved first.
    """
    given: dict[str, Any] = dict(locals())
    given |= {"device": str(device), "dtype": dtype and str(dtype).removeprefix("torch.")}
    options = Options(**given)
    trained = execute(options, started=time.time())
    return Result(trained.model, trained.summary, run_in_memory(trained, options.out))
