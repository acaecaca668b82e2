"""Every option of a run, in groups. A new one is declared here, added to `train`'s signature, and used."""

import contextlib
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf
from torch import nn
from torch.optim import Optimizer

from farflung._util.choices import Named, describe
from farflung._util.validation import BelowOne, Count, CountOrZero, Decay, NonNegative, Positive, Rate, Share
from farflung.config.option import Flat, Group, Need, Option, changed, option, per_host, resumable
from farflung.data.catalog import DATA, DEFAULT_DATA, data_traits
from farflung.data.images.augmentation import Crop
from farflung.data.images.randaugment import MOST_MAGNITUDE
from farflung.data.partitions import PARTITIONS
from farflung.data.text.tokenizing import Tokenizes
from farflung.engine.precision import Autocast
from farflung.errors import BadInputError
from farflung.models.catalog import MODELS
from farflung.models.lora import LORA
from farflung.optim.factory import OPTIMIZERS, OptimizerSpec, ParamGroups
from farflung.optim.schedules import SCHEDULES
from farflung.sharding.mesh import Mode
from farflung.strategies.catalog import STRATEGIES, strategy_traits
from farflung.strategies.core import Strategy

MOST_NODES, MOST_PROCESSES = 1_000_000, 256


def _listed_ids(value: Any) -> Any:
    if isinstance(value, str) and (span := re.fullmatch(r"(\d{1,6})-(\d{1,6})", value.strip())):
        if int(span[1]) > int(span[2]):
            raise BadInputError(f"The nodes {span[0]} run backwards. Write {span[2]}-{span[1]}.")
        return [*range(int(span[1]), int(span[2]) + 1)]
    return [value] if isinstance(value, int) else value


NodeIds = Annotated[list[CountOrZero], Field(min_length=1), BeforeValidator(_listed_ids)]
Function = Callable[..., Any]
Processes = Annotated[Count, Field(le=MOST_PROCESSES)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
# 1 is one sample, but 1.0 is the share that ends a row such as 0.25, 0.5, 1.0.
Subset = Annotated[Count | Fraction | None, BeforeValidator(lambda value: None if str(value) == "1.0" else value)]

JOINS = Need("join", "names the nodes of a host in a live run. Set join too, or for their number, set num_nodes.")
NAMED_DATA = Need("train_data", "cannot be used with train_data. Leave one of them out.", lambda data: data is None)
SCALING = Need("loss_scale", "does not apply when loss_scale is off. Leave it out.", lambda scale: scale != "off")
DEVICES = Need("devices_per_node", "needs several devices per node. Raise devices_per_node.", lambda count: count > 1)
OPTIMIZER = Need(
    "takes_optimizer",
    "needs an inner optimizer. Leave it out: {strategy} has an update rule of its own.",
)
OUTAGES = Need(
    "survives_outages",
    "needs fedavg, qsr, gossip, the DiLoCo family, or your own with survives_outages. Others cannot run with outages. "
    "For an asynchronous strategy, put failures in the network file.",
)
LINKS = Need("is_priced", "needs a network to price the run on. Give bandwidth or network too.")
IMAGES = Need("has_images", "is for images chosen with the option data. It does not apply to {data}, so leave it out.")
FILES = Need("has_files", "needs image files. Leave it out: {data} has no image files.")
PADDED = Need("augment", "applies to augment crop-flip. Set that, or leave it out.", lambda kind: kind == "crop-flip")
FP16 = Need("autocast", "applies to autocast fp16. Set that, or leave it out.", lambda kind: kind == "fp16")
DEFAULT_LOSS = Need("loss", "applies to the default loss. Smooth the labels in your own.", operator.not_)
NO_TEXT = Need("is_text", "does not apply to text. There the model computes its own loss.", operator.not_)
TEXT = Need("is_text", "is for text. It does not apply to {data}, so leave it out.")
VALIDATES = Need("validates", "needs validation data. Pass val_data, or set val_split above 0.")
SCORED = Need("is_scored", "needs validation data, or a test set. Pass val_data, or set val_split above 0.")
LOGGER = Need("tensorboard or wandb", "needs {subjects}. Turn one on, or name the folder with out.")
WANDB = Need("wandb", "applies to Weights & Biases. Set wandb to online or offline.")


def _other_update_rule(recipe: Flat, typed: Flat) -> bool:
    rules: list[object] = [None, None]
    for side, values in enumerate((recipe, typed) if "strategy" in recipe.keys() & typed.keys() else ()):
        with contextlib.suppress(BadInputError):
            kind = STRATEGIES.find(str(values["strategy"]))[1]
            rules[side] = kind if getattr(kind, "own_update", False) else None
    return rules[0] != rules[1]


class Update(Group):
    """Strategy and optimizer"""

    strategy: Named | InstanceOf[Strategy] = option(
        "diloco", "how the nodes communicate", catalog=STRATEGIES, implies=strategy_traits
    )
    optimizer: OptimizerSpec | None = option(
        None,
        "each node's optimizer",
        unset="muon for a language model or a named one from scratch, else adamw",
        catalog=OPTIMIZERS,
        needs=[OPTIMIZER],
    )
    lr: Rate | None = option(
        None,
        "the peak learning rate",
        unset="the strategy's; 0.1 for sgd, 0.03 for adagrad",
        dropped=_other_update_rule,
    )
    param_groups: ParamGroups | None = option(
        None, "optimizer options by parameter name, such as {'*.bias': {weight_decay: 0}}", needs=[OPTIMIZER]
    )
    clip_norm: Positive | None = option(None, "scale a node's gradient, or DDP's mean, down to at most this norm")
    schedule: Named | Function = option("cosine", "how the rate changes after warm-up", catalog=SCHEDULES)
    warmup_steps: CountOrZero | None = option(
        None, "steps over which the rate rises", unset="5% of a cosine, linear or wsd schedule, at most 1000; else 0"
    )
    warmup_epochs: NonNegative | None = option(None, "the warm-up in epochs", excludes=["warmup_steps"])
    outage_probability: Decay | None = option(None, "the chance that a node misses a round", needs=[OUTAGES])
    outages: dict[CountOrZero, list[Count]] | None = option(
        None, "the rounds that nodes miss, by node id, such as {2: [3, 4]}", needs=[OUTAGES]
    )


class Model(Group):
    """Model, loss and consensus"""

    model: Named | InstanceOf[nn.Module] | Function = option(
        "lenet5", "a built-in, torchvision, timm or Hugging Face model, or an import path", catalog=MODELS
    )
    tokenizer: str | Path | InstanceOf[Tokenizes] | None = option(
        None, "a Hugging Face name, a folder or a tokenizer.json", unset="the model's, else bytes", needs=[TEXT]
    )
    lora: Count | Named | None = option(None, "train only LoRA adapters of this rank", catalog=LORA, metavar="RANK")
    init_from: Path | None = per_host(
        None, "take the first weights from a run, checkpoint or safetensors file", refused_by=["resume", "plan"]
    )
    loss: Function | None = option(None, "a function of the model and a batch", unset="cross-entropy", flag=False)
    val_nodes: CountOrZero = resumable(16, "the most nodes whose own models are evaluated, evenly spaced")
    bn_batches: CountOrZero | None = option(
        None,
        "batches on which the consensus model's BatchNorm statistics are estimated; 0 takes the nodes' mean",
        unset="32, unless the nodes run with the consensus weights",
    )
    label_smoothing: BelowOne = option(
        0.0, "the default cross-entropy's label smoothing, in training only", needs=[DEFAULT_LOSS, NO_TEXT]
    )


class Data(Group):
    """Data"""

    data: Named | Path = option(
        DEFAULT_DATA,
        "a data set's name, path or import path; text may have several paths",
        optional=True,
        catalog=DATA,
        needs=[NAMED_DATA],
        implies=data_traits,
    )
    data_dir: Path | Annotated[list[Path], Field(min_length=1)] | None = per_host(
        None,
        "where the data set's files are",
        unset="download them to a cache",
        metavar="PATH",
        needs=[NAMED_DATA],
        dropped=lambda recipe, typed: changed("data", recipe, typed) or DATA.path_in(typed.get("data", "")),
    )
    train_data: Any = per_host(None, "your own training data", flag=False, recorded=False)
    val_data: Any = per_host(None, "your own validation data", flag=False, recorded=False)
    collate: Function | None = option(None, "a function from a list of samples to a batch", flag=False)
    partition: Named = option("iid", "how the data is split among the nodes", optional=True, catalog=PARTITIONS)
    subset: Subset = option(None, "train on this many samples, or on a share up to 1.0", unset="all", metavar="N|X")
    val_split: BelowOne | None = option(
        None,
        "validate on this share of the training data; 0 holds out nothing",
        unset="a tenth, up to 5,000, of named images that have no validation set",
    )
    skip_test: bool = resumable(False, "do not score the test set at the end")
    loader_workers: Annotated[CountOrZero, Field(le=MOST_PROCESSES)] = per_host(
        0, "processes that read data for each training process"
    )
    pin_memory: bool = per_host(False, "copy batches to a CUDA device through pinned memory")
    prefetch: Annotated[Count, Field(le=1000)] | None = per_host(
        None, "steps that the loader workers keep ready", unset="at least 2", needs=[Need("loader_workers")]
    )


class Images(Group, needs=[IMAGES]):
    """Images"""

    normalize: Literal["none"] | list[float] | list[list[float]] | None = option(
        None, "the pixels' means, then deviations", unset="the model's, else the data's", metavar="none|X,X"
    )
    image_size: Annotated[Count, Field(le=8192)] | None = option(
        None, "the side that images are scaled to", unset="the model's, else the data's, else 224"
    )
    skip_bad_images: bool = option(
        False,
        "leave out unreadable images",
        needs=[FILES],
    )
    augment: Crop = option("none", "how training images are cropped and flipped")
    crop_padding: Annotated[CountOrZero, Field(le=1024)] | None = option(
        None, "the pixels that crop-flip adds on each side", unset="an eighth of the image", needs=[PADDED]
    )
    randaugment_depth: Annotated[CountOrZero, Field(le=100)] | None = option(
        None, "RandAugment's operations per image", cleared_with="augment"
    )
    randaugment_magnitude: Annotated[CountOrZero, Field(le=MOST_MAGNITUDE)] = option(
        9,
        "RandAugment's strength, from 0 to 30",
        optional=True,
        needs=[Need("randaugment_depth", test=lambda depth: depth is not None)],
        cleared_with="augment",
    )
    mixup: NonNegative | None = option(None, "mixup's alpha, for blending pairs of samples", cleared_with="augment")


class Batches(Group):
    """Nodes and batches"""

    num_nodes: Annotated[Count, Field(le=MOST_NODES)] = option(
        4, "how many nodes train; the default rises to one per process", optional=True
    )
    batch_size: Count = option(32, "samples per node and step")
    total_batch_size: Count | None = option(None, "samples per step on all nodes together", excludes=["batch_size"])
    micro_batch_size: Count | None = resumable(None, "samples per backward pass", unset="the whole batch")
    drop_last: bool = option(False, "skip the short batch that ends a pass over a shard")
    shuffle: bool = option(True, "draw the samples in a random order, not the given one")
    steps_per_epoch: Count | None = option(None, "an epoch's length", unset="a pass over the largest shard")
    seed: CountOrZero = option(0, "fixes the first weights, the data order and every other random choice")


class Length(Group):
    """Length"""

    max_steps: Count = resumable(1000, "the run's length in steps", optional=True, chosen_for=["epochs"])
    epochs: Count | None = resumable(
        None, "the run's length in epochs; beside max_steps, the shorter one counts", chosen_for=["max_steps"]
    )
    max_tokens: Count | None = resumable(
        None, "the run's length in predicted tokens, over all nodes", excludes=["max_steps", "epochs"], needs=[TEXT]
    )
    schedule_steps: Count | None = resumable(None, "the schedule's length", unset="the run's; on resume, as it was")
    schedule_epochs: Count | None = resumable(None, "the schedule's length in epochs", excludes=["schedule_steps"])
    schedule_extensions: list[Count] | None = resumable(
        None,
        "the steps to which the schedule has been extended, which a run records by itself",
        unset="the run's end, if that is past the schedule's",
        chosen_for=["schedule_steps", "schedule_epochs"],
    )


class Compute(Group):
    """Precision, memory and kernels"""

    dtype: Literal["float32", "float64", "bfloat16"] | None = option(None, "the weights' type", unset="the model's")
    autocast: Autocast | None = option(None, "mixed precision over float32 weights; fp16 scales the loss")
    engine: Literal["auto", "loop"] = per_host("auto", "loop runs the nodes one by one, without any fast path")
    activation_checkpointing: bool = resumable(False, "save memory by running repeated blocks again in backward")
    compile: bool = resumable(False, "train through torch.compile")
    memory_check: bool = per_host(True, "refuse a run that is estimated not to fit in memory")
    deterministic: bool = resumable(False, "allow only kernels that repeat their results, which matters on a GPU")


class Scaling(Group, needs=[FP16], optional=True):
    """Loss scaling"""

    loss_scale: Positive | Literal["off"] = option(65536.0, "the first loss scale", metavar="X|off")
    loss_scale_growth: Annotated[float, Field(ge=1)] = option(
        2.0, "the scale's factor after an interval without overflow", needs=[SCALING]
    )
    loss_scale_backoff: Fraction = option(0.5, "the scale's factor after an overflow", needs=[SCALING])
    loss_scale_interval: Count = option(2000, "steps without overflow before the scale grows", needs=[SCALING])
    loss_scale_retries: Count = option(24, "how often one batch may be run again", needs=[SCALING])


class Validation(Group):
    """Validation"""

    val_interval: CountOrZero | None = resumable(
        None,
        "steps between evaluations; 0 for the last step only",
        unset="a tenth of the run, at least 100",
        needs=[VALIDATES],
    )
    val_epochs: Count | None = resumable(
        None, "epochs between evaluations", excludes=["val_interval"], needs=[VALIDATES]
    )
    val_at_start: bool = resumable(False, "also evaluate before the first step", needs=[VALIDATES])
    val_batch_size: Count | None = resumable(
        None, "samples per evaluation batch", unset="4 micro-batches", needs=[SCORED]
    )
    val_size: Count | Literal["all"] | None = resumable(
        None,
        "validation samples to evaluate on",
        unset="at most 10,000, or 262,144 tokens of a text",
        metavar="N|all",
        needs=[VALIDATES],
    )
    target_accuracy: Share | None = resumable(
        None,
        "exit with 21 unless the accuracy reaches this, from 0 to 1",
        needs=[SCORED],
        reporting=True,
        refused_by=["plan"],
    )
    target_loss: float | None = resumable(
        None,
        "exit with 21 unless the validation loss falls to this",
        excludes=["target_accuracy"],
        needs=[SCORED],
        reporting=True,
        refused_by=["plan"],
        metavar="X",
    )


class Links(Group, reporting=True):
    """The network that a run is priced on"""

    bandwidth: str | None = resumable(None, "a node's rate, such as 100Mbit", metavar="RATE", chosen_for=["network"])
    latency: str | None = resumable(
        None, "the round trip, as ping gives it, such as 50ms", metavar="TIME", needs=[LINKS], chosen_for=["network"]
    )
    network: dict[str, Any] | str | Path | None = resumable(
        None,
        "data-centre, cross-region, home-broadband, or a YAML file of sites",
        metavar="NAME|FILE",
        dropped=lambda recipe, typed: "bandwidth" in typed and isinstance(recipe["network"], dict),
    )
    step_time: str | None = resumable(
        None, "one node's compute time for a step, such as 0.3s", unset="measured", metavar="TIME", needs=[LINKS]
    )


class Layout(Group):
    """Processes and devices"""

    processes: Processes | None = resumable(
        None,
        "how many to start on this host",
        unset="1, or one per sharded device",
        chosen_for=["devices_per_node", "sharding"],
    )
    devices_per_node: Processes = resumable(1, "devices that share each node's work", cleared_with="sharding")
    sharding: Annotated[list[Mode], Field(min_length=1)] = resumable(
        ["batch"], "any of batch, spatial, conv and linear", optional=True, metavar="MODE", needs=[DEVICES]
    )
    mesh: str | None = resumable(
        None,
        "how they divide the batch, height and width, such as 1x2x2",
        metavar="BxHxW",
        needs=[DEVICES],
        chosen_for=["devices_per_node", "sharding"],
    )
    device: str = per_host("auto", "cpu, cuda, cuda:N, mps, xla or another accelerator; auto takes torch's own")
    backend: Literal["gloo", "nccl"] | None = resumable(None, "how processes talk", unset="nccl on GPUs, else gloo")
    timeout: Annotated[Positive, Field(le=1e6)] = per_host(
        600.0, "seconds to wait for a silent peer, or in a live run for enough hosts"
    )


class Live(Group, refused_by=["compare", "plan"], why="whose runs are simulated. Use farflung train"):
    """Live runs"""

    join: str | None = per_host(None, "be a host of the live run whose coordinator listens here", metavar="HOST:PORT")
    nodes: NodeIds | None = option(
        None, "the ids of this host's nodes, such as 0,1 or 0-7", per_host=True, metavar="N,N", needs=[JOINS]
    )
    bind: str | None = per_host(
        None,
        "where this host listens for the others",
        unset="any port of the address that leads to the coordinator",
        metavar="HOST:PORT",
        needs=[Need("join")],
    )
    replay: Path | None = per_host(None, "repeat the rounds of the live run in this folder", excludes=["join"])


class Output(Group):
    """Output"""

    out: Path | None = option(
        None,
        "the run folder",
        unset="a new one in runs/; from Python, none",
        per_host=True,
        recorded=False,
        refused_by=["resume", "plan"],
    )
    progress: bool = per_host(True, "show progress and a closing summary", recorded=False)
    callback: Function | None = per_host(None, "gets a StepInfo after each step", flag=False, recorded=False)
    log_interval: Count = resumable(10, "steps between rows of metrics.jsonl")
    log_nodes: bool = resumable(False, "also log each node's loss and accuracy")
    diagnostics_interval: Count | None = resumable(None, "steps between measures of how far apart the nodes are")
    diagnostics_per_layer: bool = resumable(
        False, "also measure each tensor apart", needs=[Need("diagnostics_interval")]
    )
    wandb: Literal["online", "offline", "disabled"] | None = resumable(None, "log to Weights & Biases")
    wandb_project: str = resumable("farflung", "the wandb project", optional=True, needs=[WANDB])
    wandb_entity: str | None = resumable(None, "the wandb user or team", needs=[WANDB])
    wandb_tags: list[str] | None = resumable(None, "the run's wandb tags, such as baseline,h50", needs=[WANDB])
    run_name: str | None = resumable(None, "the run's name in the loggers", unset="from the settings", needs=[LOGGER])


class Folder(Group, needs=[Need("has_folder", "needs a run folder. Name one with out.")]):
    """Checkpoints and other files"""

    export_nodes: bool = resumable(False, "also write each node's own model at the end")
    snapshot_interval: Count | None = resumable(None, "steps between saved copies of the consensus model")
    profile: bool = resumable(False, "write a Chrome trace of five steps")
    tensorboard: bool = resumable(False, "log to TensorBoard, in the run folder")
    checkpoint_interval: Count | None = resumable(None, "steps between checkpoints")
    checkpoint_epochs: Count | None = resumable(None, "epochs between checkpoints")
    checkpoint_steps: list[Count] | None = resumable(None, "steps whose checkpoints are saved and kept")
    checkpoint_seconds: NonNegative = resumable(
        600.0, "save a checkpoint when the last is this old; 0 for never", optional=True
    )
    keep_checkpoints: Count = resumable(3, "how many of the latest to keep, beside the best", optional=True)
    resume: bool = option(
        False, "continue the folder's run, or else start it", recorded=False, refused_by=["resume", "compare", "plan"]
    )
    from_step: Count | None = resumable(
        None,
        "resume from this kept checkpoint",
        unset="the newest",
        needs=[Need("resume")],
        recorded=False,
        refused_by=["compare", "plan"],
    )


class Options(
    Update, Model, Data, Images, Batches, Length, Compute, Scaling, Validation, Links, Layout, Live, Output, Folder
):
    """One run's options, each checked alone. `vars()` of it holds those that were given."""

    def __init__(self, **given: Any) -> None:
        if isinstance(strategy := given.get("strategy"), type):
            raise BadInputError(f"strategy must be an instance, not a class. Write {strategy.__name__}().")
        if callable(data := given.get("data")):
            path = f"{getattr(data, '__module__', 'module')}:{getattr(data, '__name__', 'function')}"
            raise BadInputError(f"data takes a function by its import path, as in {path!r}. Or pass train_data.")
        if isinstance(given.get("schedule"), type):
            raise BadInputError("schedule is a function from completed steps to a multiplier, as LambdaLR takes.")
        if isinstance(optimizer := given.get("optimizer"), Optimizer):
            raise BadInputError(
                "Each node needs its own optimizer, so pass a function that builds one, such as "
                f"functools.partial(torch.optim.{type(optimizer).__name__}, lr=...)."
            )
        values = {name: OPTIONS[name].checked(value) for name, value in given.items()}
        vars(self).update({name: value for name, value in values.items() if value is not None})
        for name in vars(self):
            for rival in vars(self).keys() & OPTIONS[name].excludes:
                raise BadInputError(f"{rival} and {name} both set the same thing. Give one of them.")
        if self.micro_batch_size and not self.total_batch_size and self.micro_batch_size > self.batch_size:
            raise BadInputError(
                f"micro_batch_size {self.micro_batch_size} is more than batch_size {self.batch_size}. "
                "A micro-batch is a part of one node's batch, so lower it or raise batch_size."
            )

    def replace(self, **changes: Any) -> "Options":
        return Options(**vars(self) | changes)

    def check_needs(self, **facts: Any) -> None:
        """Refuses an option that lacks what it needs, as far as the other options and these facts tell."""
        known = {name: getattr(self, name) for name in OPTIONS} | facts
        for name, value in vars(self).items():
            for need in OPTIONS[name].needs:
                if value and value != "none" and need.fails(known):
                    raise BadInputError(f"{name} {need.message.format(subjects=need.subjects, **known)}")

    def record(self) -> dict[str, Any]:
        """As plain data for the run's config."""
        kept = [each for each in OPTIONS.values() if each.recorded and (each.flag or each.name in vars(self))]
        return {
            each.name: describe(vars(self).get(each.name, None if each.optional else each.default)) for each in kept
        }

    @property
    def samples_per_pass(self) -> int:
        return self.micro_batch_size or self.batch_size

    @property
    def fast_paths(self) -> bool:
        return self.engine == "auto" and self.devices_per_node == 1


OPTIONS = {name: each for group in Options.__bases__ for name, each in vars(group).items() if isinstance(each, Option)}
FLAGS = {name: each for name, each in OPTIONS.items() if each.flag}
