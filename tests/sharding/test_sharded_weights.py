"""`sharding="weights"` against plain nodes, on four real processes that all the cases share."""

import functools
import shutil

import pytest
import safetensors.torch
import torch
from helpers import assert_same, read_metrics
from sharded_models import Routed, normalized, with_odd_weights
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import farflung
from farflung.strategies.asynchronous import AsyncStrategy
from farflung.strategies.catalog import STRATEGIES
from farflung.testing.problem import run, samples

pytestmark = pytest.mark.slow

TOLERANCE = 1e-10
SHARDED = {"devices_per_node": 2, "sharding": "weights"}
NETWORK = {
    "sites": {"all": {"nodes": 2, "bandwidth": "200kbit", "latency": "1s"}},
    "slow_nodes": {1: 2},
    "failures": {"mean_time_between": "8s", "time_to_return": "1s"},
}
SHAMPOO = {"name": "shampoo", "epsilon": 1e-3, "grafting": "sgd", "precondition_frequency": 2}
SHORT_ROUNDS = {"sparta": {"p": 0.2, "delay": 1}, "diloco-sparta": {"h": 2, "p": 0.2}}


def by_default(name):
    kind = STRATEGIES.entries[name]
    strategy = kind(**SHORT_ROUNDS.get(name, {"h": 2} if hasattr(kind, "h") else {}))
    return strategy, {"network": NETWORK} if isinstance(strategy, AsyncStrategy) else {}


CASES = {name: by_default(name) for name in STRATEGIES.entries} | {
    "muon, fragments, delay": (farflung.MuLoCo(h=3, fragments=3, delay=2), {}),
    "int2": (farflung.DiLoCo(h=3, fragments=3, delay=1, compress="int2"), {}),
    "topk, direction": (farflung.DiLoCo(h=2, compress="topk", aggregate="direction"), {}),
    "eager": (farflung.DiLoCo(h=2, eager=True), {}),
    "median, outages": (farflung.DiLoCo(h=2, aggregate="median"), {"num_nodes": 3, "outages": {1: [1]}}),
    "outer muon": (farflung.DiLoCo(h=2, outer_optimizer="muon"), {}),
    "sampled": (farflung.DiLoCo(h=2, participation=0.5, compress="int2"), {"num_nodes": 4}),
    "sampled scaffold": (farflung.SCAFFOLD(h=2, participation=0.5), {"num_nodes": 4}),
    "asynchronous int4": (STRATEGIES.entries["decoupled-diloco"](h=3, compress="int4"), {"network": NETWORK}),
    "distributed shampoo": (farflung.DDP(), {"optimizer": SHAMPOO}),
    "local shampoo": (farflung.DiLoCo(h=2), {"optimizer": SHAMPOO}),
}


def train(strategy, workers=None, **options):
    """No layer's size divides by two, nor does the batch."""
    settings = {"model": normalized, "num_nodes": 2, "clip_norm": 0.5, "max_steps": 6, "schedule_steps": 6}
    settings |= {"batch_size": 5, "bn_batches": 2, "engine": "loop"}
    return run(strategy, workers, **settings | options)


def assert_same_run(actual, expected, tolerance=TOLERANCE):
    assert_same([actual.consensus, *actual.nodes], [expected.consensus, *expected.nodes], tolerance)
    for key in ("train_loss", "val_loss", "val_accuracy", "node_val_loss", "val_samples"):
        assert actual.summary[key] == pytest.approx(expected.summary[key], abs=TOLERANCE)


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_moves_between_shards_and_plain_nodes_is_the_plain_run(name, workers, tmp_path):
    strategy, options = CASES[name]
    expected = train(strategy, **options)
    options = options | {"out": tmp_path, "resume": True}
    train(strategy, workers, max_steps=3, **SHARDED, **options)
    train(strategy, max_steps=4, **options)
    actual = train(strategy, workers, **SHARDED, **options)
    assert_same_run(actual, expected)
    assert actual.traffic == expected.traffic


def test_with_int4_a_resumed_run_has_the_same_bits(workers, tmp_path):
    strategy = farflung.MuLoCo(h=3, fragments=2, delay=2, compress="int4")
    expected = train(strategy, workers, **SHARDED)
    train(strategy, workers, max_steps=4, out=tmp_path / "a", **SHARDED)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert_same_run(train(strategy, workers, out=tmp_path / "a", resume=True, **SHARDED), expected, 0)
    on_four = train(strategy, workers, out=tmp_path / "b", resume=True, **SHARDED | {"devices_per_node": 4})
    assert_same(on_four.consensus, expected.consensus, 0.02)  # Its blocks of 128 numbers begin elsewhere.


def partly_labelled():
    data = samples(23)
    data.tensors[1][torch.arange(23) % 5 < 2] = -100
    return data


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(40))


@pytest.mark.parametrize(
    "options",
    [
        {"train_data": partly_labelled(), "batch_size": 7, "micro_batch_size": 5},
        {"train_data": partly_labelled(), "batch_size": 3, "model": Routed, "activation_checkpointing": True},
        {"train_data": list(samples(9)), "batch_size": 4, "val_batch_size": 9, "model": Routed},
        {"train_data": Stream(), "batch_size": 5, "micro_batch_size": 3},
        {"train_data": list(samples(9)), "batch_size": 3, "loader_workers": 1, "val_data": None},
    ],
    ids=["micro-batches", "recomputed", "other layers", "iterable", "loader workers"],
)
def test_uneven_and_empty_shares_give_the_whole_batchs_gradient(options, workers):
    options = options | {"num_nodes": 1, "max_steps": 3, "optimizer": {"name": "sgd", "weight_decay": 0.1}}
    sharded = train(farflung.DDP(), workers, devices_per_node=4, sharding="weights", **options)
    assert_same_run(sharded, train(farflung.DDP(), **options))


def with_class_weights(model, batch):
    scores = model(batch[0])
    weights = torch.arange(1, scores.shape[1] + 1, dtype=scores.dtype) ** 2
    return nn.CrossEntropyLoss(weights)(scores, batch[1])


def summed(model, batch):
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum").mean()}


def on_labelled_samples(model, batch):
    scores = model(batch[0])[batch[1] >= 0]
    return nn.functional.mse_loss(scores, torch.ones_like(scores))


def with_a_penalty(model, batch, criterion=nn.functional.cross_entropy):
    scores = model(batch[0])
    loss = criterion(scores, batch[1])
    loss += 0.1 * scores.square().mean()
    return loss


@pytest.mark.parametrize("loss", [with_class_weights, summed, on_labelled_samples, with_a_penalty])
def test_a_loss_without_a_count_is_that_of_the_whole_batch(loss, workers):
    data = samples(23) if loss is with_a_penalty else partly_labelled()
    options = {"loss": loss, "train_data": data, "val_data": data, "batch_size": 23, "val_batch_size": 9}
    options |= {"num_nodes": 1, "max_steps": 2, "optimizer": "sgd", "clip_norm": None}
    sharded = train(farflung.DDP(), workers, devices_per_node=4, sharding="weights", **options)
    assert_same_run(sharded, train(farflung.DDP(), **options))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_whose_shares_do_not_add_up_is_refused(reduction, workers):
    loss = functools.partial(with_a_penalty, criterion=nn.CrossEntropyLoss(reduction=reduction))
    with pytest.raises(farflung.BadInputError, match=r"no mean over samples.*Return \(loss, count\)"):
        train(farflung.DDP(), workers, loss=loss, train_data=partly_labelled(), batch_size=23, **SHARDED)


class Noting(Dataset):
    """Notes each sample that is read in a file."""

    def __init__(self, path):
        self.path = path
        self.data = samples(40)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        with self.path.open("a") as file:
            file.write(f"{index}\n")
        return self.data[index]


def test_a_sample_is_read_by_one_device_only(workers, tmp_path):
    def reads(name, workers=None, **options):
        options |= {"train_data": Noting(tmp_path / name), "val_data": Noting(tmp_path / name), "bn_batches": 0}
        train(farflung.DDP(), workers, num_nodes=1, **options)
        return len((tmp_path / name).read_text().split())

    options = {"val_batch_size": 8, "max_steps": 4}
    assert reads("sharded", workers, devices_per_node=4, sharding="weights", **options) == reads("plain", **options)


def test_several_nodes_per_device_with_every_kind_of_output(workers, tmp_path):
    def penalized(model, batch):
        penalty = sum(weight.square().sum() for weight in model.parameters())
        return nn.functional.cross_entropy(model(batch[0]), batch[1]) + 0.01 * penalty, {"mean": batch[0].mean()}

    options = {"model": functools.partial(with_odd_weights, normalized), "num_nodes": 3, "export_nodes": True}
    options |= {"diagnostics_interval": 2, "snapshot_interval": 4, "loss": penalized, "max_steps": 5}
    expected = train(farflung.MuLoCo(h=2), out=tmp_path / "a", **options)
    assert_same_run(train(farflung.MuLoCo(h=2), workers, out=tmp_path / "b", **SHARDED, **options), expected)
    files = ["model", "nodes/node-00002", "snapshots/step-00000004", "checkpoints/step-00000005/model"]
    assert_same(*([safetensors.torch.load_file(tmp_path / run / f"{f}.safetensors") for f in files] for run in "ba"))
    keys = ("consensus_distance", "grad_norm", "weight_norm", "weight_correlation")
    ours, theirs = ([row[key] for row in read_metrics(tmp_path / run) for key in keys if key in row] for run in "ba")
    assert len(ours) == 8
    assert ours == pytest.approx(theirs, abs=TOLERANCE)


def test_weights_of_several_types(workers):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(50, 9).bfloat16()
            self.first.bias.data = self.first.bias.data.float()
            self.last = nn.Linear(9, 3)

        def forward(self, images):
            return self.last((images.flatten(1).bfloat16() @ self.first.weight.T).float() + self.first.bias)

    options = {"model": Mixed, "dtype": None, "optimizer": "sgd", "max_steps": 2, "bn_batches": None}
    sharded = train(farflung.DiLoCo(h=2), workers, **SHARDED, **options)
    assert_same(sharded.consensus, train(farflung.DiLoCo(h=2), **options).consensus, 2**-9)  # A last bit.


def test_a_failure_on_one_device_ends_the_run_on_all(workers):
    def loss(model, batch):
        if model.training and len(batch[1]) == 2:
            raise farflung.BadInputError("The short share failed.")
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    with pytest.raises(farflung.BadInputError, match="The short share failed"):
        train(farflung.DDP(), workers, loss=loss, **SHARDED)


class Centering(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("center", torch.zeros(()), persistent=persistent)

    def forward(self, inputs):
        self.center.lerp_(inputs.mean().detach(), 0.1)
        return inputs


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_follows_the_batch_is_refused(workers, persistent):
    with pytest.raises(farflung.BadInputError, match=r"computes its buffer 0\.center from the batch"):
        train(farflung.DDP(), workers, model=lambda: nn.Sequential(Centering(persistent), normalized()), **SHARDED)
