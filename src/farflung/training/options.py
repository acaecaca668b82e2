"""Every setting of a run, with its type, default and help. The command line is made from this class."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf
from torch import nn
from torch.optim import Optimizer

from farflung.choices import Named, refuse_python_object
from farflung.data.augmentation import Crop
from farflung.data.randaugment import MOST_MAGNITUDE
from farflung.errors import BadInputError
from farflung.nodes.precision import Autocast
from farflung.optim.recipe import OptimizerSpec, ParamGroups
from farflung.sharding.mesh import Mode
from farflung.strategies.base import Strategy
from farflung.validation import BelowOne, Checked, Count, CountOrZero, Decay, NonNegative, Positive, Share

MOST_NODES = 1_000_000
MOST_PROCESSES = 256

RIVALS = (
    ("max_steps", "epochs"),
    ("batch_size", "total_batch_size"),
    ("warmup_steps", "warmup_epochs"),
    ("val_interval", "val_epochs"),
)
"""Pairs of options that say one thing in two ways."""

Function = Callable[..., Any]


def refuse_rivals(is_given: Callable[[str], bool]) -> None:
    for first, second in RIVALS:
        if is_given(first) and is_given(second):
            raise BadInputError(f"{first} and {second} both set the same thing. Give one of them.")


def _option(default: Any, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """A field without help can only be given from Python."""

    strategy: Named | InstanceOf[Strategy] = _option("diloco", "how the nodes communicate")
    optimizer: OptimizerSpec | None = _option(None, "each node's optimizer (default: adamw)")
    model: Named | InstanceOf[nn.Module] | Function = _option(
        "lenet5", "a name below; a torchvision, timm or Hugging Face model, which takes --model.pretrained"
    )
    data: Named | Path | None = _option(
        None, "a name below, a folder, a file or a Hugging Face name (default: fashion-mnist-sample, built in)"
    )
    data_dir: Path | None = _option(None, "where the data set's files are (default: download them to a cache)")
    partition: Named | None = _option(None, "how the training data is split among the nodes (default: iid)")
    subset: Count | None = _option(None, "train on this many samples, picked by the seed (default: all)")
    normalize: Literal["none"] | list[float] | list[list[float]] | None = _option(
        None, "the pixels' means and then deviations, such as 0.5,0.25 (default: the model's, else the data's)"
    )
    image_size: Annotated[Count, Field(le=8192)] | None = _option(
        None, "the side that images are scaled to (default: the model's, else the data's; 224 for files)"
    )
    skip_bad_images: bool = _option(False, "leave out and count the images that cannot be read")
    augment: Crop = _option("none", "how training images are cropped and flipped")
    randaugment_depth: Annotated[CountOrZero, Field(le=100)] | None = _option(
        None, "RandAugment's operations per image; 0 for none"
    )
    randaugment_magnitude: Annotated[CountOrZero, Field(le=MOST_MAGNITUDE)] | None = _option(
        None, "their strength, from 0 to 30 (default: 9)"
    )
    mixup: NonNegative | None = _option(None, "blend pairs of images and labels by a Beta share with this alpha")
    loader_workers: Annotated[CountOrZero, Field(le=MOST_PROCESSES)] = _option(
        0, "processes that read data for each training process"
    )
    pin_memory: bool = _option(False, "copy batches to a CUDA device through pinned memory")
    prefetch: Annotated[Count, Field(le=1000)] | None = _option(
        None, "steps that the loader workers keep ready on the device (default: 2, or enough to keep them busy)"
    )

    num_nodes: Annotated[Count, Field(le=MOST_NODES)] | None = _option(
        None, "how many nodes train (default: 4, or one per process if that is more)"
    )
    batch_size: Count = _option(32, "samples per node and step")
    total_batch_size: Count | None = _option(None, "samples per step on all nodes together, in place of batch_size")
    micro_batch_size: Count | None = _option(None, "samples per backward pass (default: the whole batch)")
    drop_last: bool = _option(False, "skip the short batch that ends a pass over a shard")
    shuffle: bool = _option(True, "false keeps the samples in their given order")
    max_steps: Count | None = _option(None, "the run's length (default: 1000)")
    epochs: Count | None = _option(None, "the run's length in passes over the largest shard")
    steps_per_epoch: Count | None = _option(None, "an epoch's length, in place of a pass over the largest shard")
    outage_probability: Decay | None = _option(None, "the chance that a node misses a round's communication")
    outages: dict[CountOrZero, list[Count]] | None = _option(None, "the rounds that nodes miss, such as {2: [3, 4]}")
    seed: CountOrZero = _option(0, "fixes the first weights, the data order and every other random choice")

    lr: NonNegative | None = _option(
        None, "the peak learning rate (default: the strategy's own; 0.1 for sgd, 0.03 for adagrad)"
    )
    schedule: Named | Function = _option("cosine", "how the rate changes after warm-up")
    schedule_steps: Count | None = _option(None, "the schedule's length (default: the run's; on resume, as it was)")
    warmup_steps: CountOrZero | None = _option(
        None, "steps over which the rate rises (default: 5% of a cosine or linear schedule, at most 1000; else none)"
    )
    warmup_epochs: NonNegative | None = _option(None, "the warm-up in epochs, in place of steps")
    clip_norm: Positive | None = _option(None, "scale a gradient down to at most this norm")
    label_smoothing: BelowOne = _option(0.0, "of the default cross-entropy, in training only")
    param_groups: ParamGroups | None = _option(
        None, "optimizer options by pattern of parameter names, such as {'*.bias': {weight_decay: 0}}"
    )
    dtype: Literal["float32", "float64", "bfloat16"] | None = _option(None, "the weights' type (default: the model's)")
    autocast: Autocast | None = _option(None, "mixed precision; fp16 scales the loss dynamically")
    loss_scale: Positive | Literal["off"] | None = _option(None, "fp16's first loss scale, or off (default: 65536)")
    loss_scale_growth: Annotated[float, Field(ge=1)] | None = _option(
        None, "its factor after an interval without overflow (default: 2)"
    )
    loss_scale_backoff: Annotated[float, Field(gt=0, lt=1)] | None = _option(
        None, "its factor after an overflow (default: 0.5)"
    )
    loss_scale_interval: Count | None = _option(None, "steps in that interval (default: 2000)")
    loss_scale_retries: Count | None = _option(None, "how often a batch that overflows is run again (default: 24)")
    init_from: Path | None = _option(None, "start from the weights in a run folder, a checkpoint or a safetensors file")

    val_interval: CountOrZero | None = _option(
        None,
        "steps between evaluations; 0 for the last step only (default: a tenth of the run, at least 100)",
    )
    val_epochs: Count | None = _option(None, "epochs between evaluations, in place of steps")
    val_at_start: bool = _option(False, "also evaluate before the first step")
    val_batch_size: Count | None = _option(None, "samples per evaluation batch (default: 4 micro-batches)")
    val_size: Count | None = _option(None, "samples to evaluate on (default: all)")
    val_split: Annotated[float, Field(gt=0, lt=1)] | None = _option(
        None, "hold out this share of the training data for validation, and report the test set apart"
    )
    val_nodes: CountOrZero = _option(16, "the most nodes whose own models are evaluated, evenly spaced")
    bn_batches: Count | None = _option(None, "estimate the consensus model's BatchNorm statistics on this many batches")
    target_accuracy: Share | None = _option(None, "exit with 21 unless the best evaluation reaches this, from 0 to 1")

    bandwidth: str | None = _option(None, "price the run on links of this rate per node, such as 100Mbit or 12.5MB/s")
    latency: str | None = _option(
        None, "and of this round trip, as ping gives it, such as 50ms (default: none, or the preset's)"
    )
    network: dict[str, Any] | str | Path | None = _option(
        None, "or on data-centre, cross-region, home-broadband, or a YAML file of sites"
    )
    step_time: str | None = _option(None, "one node's compute time for a step there, such as 0.3s (default: measured)")

    processes: Annotated[Count, Field(le=MOST_PROCESSES)] | None = _option(
        None, "local processes that hold the nodes (default: 1, or one for each device of sharded nodes)"
    )
    devices_per_node: Annotated[Count, Field(le=MOST_PROCESSES)] = _option(1, "devices that share each node's work")
    sharding: Annotated[list[Mode], Field(min_length=1)] | None = _option(
        None, "what those devices split: any of batch, spatial, conv and linear (default: batch)"
    )
    mesh: str | None = _option(None, "their shape as batch x height x width, such as 1x2x2 (default: from their count)")
    device: str = _option("auto", "cpu, cuda, cuda:N or mps; auto takes the fastest there is")
    backend: Literal["gloo", "nccl"] | None = _option(
        None, "how processes talk (default: nccl between GPUs, else gloo)"
    )
    timeout: Annotated[Positive, Field(le=1e6)] = _option(600.0, "seconds to wait for a silent peer")
    engine: Literal["auto", "loop"] = _option("auto", "loop runs the nodes one by one, without any fast path")
    activation_checkpointing: bool = _option(
        False, "save memory by running the model's repeated blocks again in backward"
    )
    compile: bool = _option(False, "train through torch.compile, one node at a time")
    deterministic: bool = _option(False, "allow only kernels that repeat their results, which matters on a GPU")
    out: Path | None = _option(None, "the run folder (default: a new one in runs/)")
    log_interval: Count = _option(10, "steps between rows of metrics.jsonl")
    log_nodes: bool = _option(False, "also log each node's loss and accuracy")
    diagnostics_interval: Count | None = _option(None, "steps between measures of how far apart the nodes are")
    diagnostics_per_layer: bool = _option(False, "also measure each tensor apart")
    progress: bool = _option(True, "show progress and a closing summary")
    export_nodes: bool = _option(False, "also write each node's own model at the end")
    snapshot_interval: Count | None = _option(None, "write the consensus weights at the start and every so many steps")
    profile: bool = _option(False, "write a Chrome trace of five steps")
    tensorboard: bool = _option(False, "log to TensorBoard, in the run folder")
    wandb: Literal["online", "offline", "disabled"] | None = _option(None, "log to Weights & Biases")
    wandb_project: str | None = _option(None, "its project (default: farflung)")
    wandb_entity: str | None = _option(None, "its user or team")
    wandb_tags: list[str] | None = _option(None, "its tags, such as baseline,h50")
    run_name: str | None = _option(None, "the run's name in those two (default: made from the settings)")

    checkpoint_interval: Count | None = _option(None, "save every so many steps")
    checkpoint_epochs: Count | None = _option(None, "save every so many epochs")
    checkpoint_steps: list[Count] | None = _option(None, "save at these steps, such as 100,500, and keep those")
    checkpoint_seconds: NonNegative | None = _option(None, "save after so many seconds; 0 for never (default: 600)")
    keep_checkpoints: Count | None = _option(None, "how many of the latest to keep, beside the best (default: 3)")
    resume: bool = _option(False, "continue the run in the run folder, or start it if there is none")
    from_step: Count | None = _option(None, "resume from this kept checkpoint (default: the newest)")

    train_data: Any = None
    val_data: Any = None
    loss: Function | None = None
    collate: Function | None = None
    callback: Function | None = None

    @property
    def fast_paths(self) -> bool:
        return self.engine == "auto" and not self.compile and self.devices_per_node == 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            refuse_python_object(field.name, getattr(self, field.name))
        if isinstance(self.strategy, type):
            raise BadInputError(f"strategy must be an instance, not a class. Write {self.strategy.__name__}().")
        if isinstance(self.optimizer, Optimizer):
            raise BadInputError(
                "Each node needs its own optimizer, so pass a function that builds one, such as "
                f"functools.partial(torch.optim.{type(self.optimizer).__name__}, lr=...)."
            )
        super().__post_init__()
        for name in ("out", "data_dir", "init_from"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, path.expanduser())
        refuse_rivals(lambda name: getattr(self, name) != getattr(Options, name))
        if self.micro_batch_size and not self.total_batch_size and self.micro_batch_size > self.batch_size:
            raise BadInputError(
                f"micro_batch_size {self.micro_batch_size} is more than batch_size {self.batch_size}. "
                "A micro-batch is a part of one node's batch, so lower it or raise batch_size."
            )
        if self.train_data is not None and (self.data or self.data_dir):
            raise BadInputError("data and data_dir name a built-in set. Leave them out when you pass train_data.")
        if self.diagnostics_per_layer and not self.diagnostics_interval:
            raise BadInputError("diagnostics_per_layer adds to the diagnostics. Set diagnostics_interval too.")
        if self.from_step and not self.resume:
            raise BadInputError("from_step picks the checkpoint to resume from. Set resume too, or use init_from.")
