"""A run's training, validation and test data, from whatever the user gave."""

import dataclasses
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from farflung.choices import Choice, describe_object
from farflung.data.augmentation import Augmentation
from farflung.data.batching import Batcher
from farflung.data.catalog import DEFAULT_DATA, load_data
from farflung.data.feed import Feed, Sampling
from farflung.data.held_out import HeldOut
from farflung.data.partitions import PARTITIONS
from farflung.data.pool import Pool
from farflung.data.shard import Shard, open_dataset
from farflung.data.streams import IterableStream
from farflung.errors import BadInputError
from farflung.models.needs import Needs
from farflung.nodes.randomness import generator, seed_globals
from farflung.training.options import Options
from farflung.training.preparing.image_options import preprocessing_of, present, refuse_image_options

_MOST_CLASS_COUNTS = 10_000_000


@dataclasses.dataclass(frozen=True)
class Datasets:
    """`train` is one shard per node, an iterable for all of them, or a function of the node."""

    options: Options
    num_nodes: int
    train: Any
    val: HeldOut | None
    test: HeldOut | None
    description: Any
    sizes: dict[str, Any] | None
    partition: dict[str, Any] | None
    class_counts: list[list[int]] | None
    data_dir: Path | None = None
    augmentation: Augmentation | None = None
    skipped_images: int | None = None
    preprocessing: dict[str, Any] | None = None

    def batcher(self, device: torch.device, dtype: torch.dtype) -> Batcher:
        """A process makes one, since it holds the loader workers. Closing the feed ends them."""
        options = self.options
        if options.pin_memory and device.type != "cuda":
            raise BadInputError(f"pin_memory speeds up copies to a CUDA device, but the run is on {device.type}.")
        pool = Pool(options.loader_workers, options.timeout) if options.loader_workers else None
        return Batcher(device, dtype, options.collate, options.pin_memory, pool)

    def feed(self, ids: range, batcher: Batcher) -> Feed:
        options = self.options
        micro_batch_size = options.micro_batch_size or options.batch_size
        sampling = Sampling(options.batch_size, micro_batch_size, options.drop_last, options.shuffle, options.seed)
        sampling = dataclasses.replace(sampling, augmentation=self.augmentation, prefetch=options.prefetch)
        sources: list[Shard | Iterable[Any]] | IterableStream
        if isinstance(self.train, list):
            sources = self.train[ids.start : ids.stop]
        elif _is_function(self.train):
            sources = _of_nodes(self.train, "train_data", ids, self.num_nodes, options.seed)
        else:
            sources = IterableStream(self.train, "train_data")
        return Feed(sources, ids, self.num_nodes, sampling, batcher)

    def model_sizes(self) -> dict[str, Any]:
        """The input shape and class count that a named model is built for."""
        if self.sizes is not None:
            return self.sizes
        if isinstance(self.train, list):
            labels = [shard.labels() for shard in self.train]
            image = self.train[0].samples(self.train[0].indices[:1])[0][0]
            return {
                "input_shape": tuple(image.shape),
                "num_classes": max(int(part.max()) for part in labels) + 1,
            }
        raise BadInputError("A named model takes its sizes from an indexable data set. Pass an nn.Module instead.")


def open_datasets(options: Options, num_nodes: int, needs: Needs) -> Datasets:
    train, val, sizes = options.train_data, options.val_data, None
    if options.prefetch and not options.loader_workers:
        raise BadInputError("prefetch is how far the loader workers read ahead. Set loader_workers too.")
    data_dir = augmentation = skipped = preprocessing = None
    if train is None:
        source, description, data_dir = load_data(options.data or DEFAULT_DATA, options.data_dir, needs)
        source, augmentation, skipped = present(source, description["name"], options, needs)
        preprocessing = preprocessing_of(source, needs)
        train, val, sizes = source.train, source.test if val is None else val, source.model_sizes()
    else:
        description = describe_object(train)
        refuse_image_options(options, "train_data, which makes its own samples")
    if not _is_function(train):
        train = open_dataset(train, "train_data")

    val_sources, test = None, None
    if _is_function(val):
        val_sources = _of_nodes(val, "val_data", range(num_nodes), num_nodes, options.seed)
    elif val is not None:
        val_sources = [open_dataset(val, "val_data")]
    if options.val_split:
        test = HeldOut(val_sources) if val_sources else None
        train, held_out = _split(train, options.val_split, options.seed)
        val_sources = [held_out]
    if options.subset:
        train = _subset(train, options.subset, options.seed)
    if val_sources is None and (options.val_size or options.val_interval):
        raise BadInputError("val_size and val_interval need validation data. Pass val_data, or set val_split.")

    partition = class_counts = None
    if isinstance(train, Shard):
        choice = PARTITIONS.choose(options.partition or "iid")
        (train, class_counts), partition = _partition(train, choice, num_nodes, options), choice.describe()
    elif options.partition is not None:
        raise BadInputError("partition splits one indexable training set. Leave it out for a function or an iterable.")
    val = HeldOut(val_sources, options.val_size) if val_sources else None
    return Datasets(
        options=options,
        num_nodes=num_nodes,
        train=train,
        val=val,
        test=test,
        description=description,
        sizes=sizes,
        partition=partition,
        class_counts=class_counts,
        data_dir=data_dir,
        augmentation=augmentation,
        skipped_images=skipped,
        preprocessing=preprocessing,
    )


def _subset(train: Any, count: int, seed: int) -> Shard:
    if not isinstance(train, Shard):
        raise BadInputError("subset picks from one indexable training set. Leave it out for a function or an iterable.")
    if count > len(train):
        raise BadInputError(f"subset is {count:,}, but there are only {len(train):,} training samples.")
    return train.select(torch.randperm(len(train), generator=generator(seed, "subset"))[:count].sort().values)


def _partition(
    train: Shard, choice: Choice, num_nodes: int, options: Options
) -> tuple[list[Shard], list[list[int]] | None]:
    """The shards, and each one's count of every class if the labels are at hand."""
    if len(train) < num_nodes:
        raise BadInputError(f"{len(train)} training samples are too few for {num_nodes} nodes. Lower num_nodes.")
    labels = train.labels() if "labels" in choice.parameter_names else train.listed_labels()
    parts = choice(samples=len(train), labels=labels, num_nodes=num_nodes, seed=options.seed, shuffle=options.shuffle)
    parts = [torch.as_tensor(part, dtype=torch.int64) for part in parts]
    if len(parts) != num_nodes or not all(map(len, parts)):
        raise BadInputError(
            f"The partition {choice.name} must give {num_nodes} lists of positions, none of them empty."
        )
    counts = None
    if (
        labels is not None
        and labels.min() >= 0
        and (classes := int(labels.max()) + 1) * num_nodes <= _MOST_CLASS_COUNTS
    ):
        counts = [labels[part].bincount(minlength=classes).tolist() for part in parts]
    return [train.select(part) for part in parts], counts


def _is_function(data: Any) -> bool:
    return callable(data) and (
        isinstance(data, type) or not (hasattr(data, "__getitem__") or isinstance(data, Iterable))
    )


def _of_nodes(function: Any, name: str, ids: range, num_nodes: int, seed: int) -> list[Shard | Iterable[Any]]:
    try:
        inspect.signature(function).bind(0, num_nodes)
    except TypeError:
        raise BadInputError(
            f"A function given as {name} must take (node, num_nodes) and give that node's data."
        ) from None
    sources = []
    for node in ids:
        seed_globals(seed, name, node)
        sources.append(open_dataset(function(node, num_nodes), f"The {name} of node {node}"))
    return sources


def _split(train: Any, share: float, seed: int) -> tuple[Shard, Shard]:
    if not isinstance(train, Shard):
        raise BadInputError("val_split needs one indexable training set. Split yours, and pass val_data.")
    count = round(share * len(train))
    if not 0 < count < len(train):
        raise BadInputError(f"val_split {share} of {len(train)} samples leaves one side empty. Move it towards 0.5.")
    order = torch.randperm(len(train), generator=generator(seed, "val_split"))
    return train.select(order[count:].sort().values), train.select(order[:count].sort().values)
