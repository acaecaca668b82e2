"""Strategies and optimizers, against separate plain modules and optimizers."""

from functools import partial

import pytest
import torch
from helpers import (
    assert_same,
    on_all,
    perceptron,
    plain_nodes,
    points,
    read_metrics,
    seeded,
    shards_of,
    train,
    train_nodes,
)
from torch import nn, optim
from torch.utils.data import TensorDataset

from farflung import DDP, DiLoCo, FedAvg

pytestmark = pytest.mark.usefixtures("two_threads")

NESTEROV = partial(optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
ADAMW = partial(optim.AdamW, lr=0.02, weight_decay=0.1)
OPTIMIZERS = {
    "adamw": ADAMW,
    "sgd": lambda tensors: optim.SGD(tensors, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "adafactor": partial(optim.Adafactor, lr=0.05),
    "rmsprop": partial(optim.RMSprop, lr=0.01, momentum=0.5),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
each_strategy = pytest.mark.parametrize(
    ("strategy", "plain"),
    [
        (DDP(), {}),
        (FedAvg(h=4), {"h": 4}),
        (DiLoCo(h=2, outer_lr=0.7, outer_momentum=0.9), {"h": 2, "outer": NESTEROV}),
    ],
    ids=["ddp", "fedavg", "diloco"],
)


@each_strategy
@each_optimizer
def test_any_inner_optimizer(strategy, plain, optimizer):
    _, states = train_nodes(perceptron(), shards_of(5), strategy=strategy, optimizer=optimizer)
    assert_same(states, plain_nodes(perceptron(), shards_of(5), on_all(optimizer), **plain))


@each_optimizer
def test_any_outer_optimizer(optimizer):
    _, states = train_nodes(perceptron(), shards_of(), strategy=DiLoCo(h=2, outer_optimizer=optimizer), optimizer=ADAMW)
    assert_same(states, plain_nodes(perceptron(), shards_of(), on_all(ADAMW), h=2, outer=optimizer))


def grouped(tensors):
    tensors = list(tensors)
    biases = {"params": [tensor for tensor in tensors if tensor.ndim == 1], "lr": 0.1, "weight_decay": 0}
    return ADAMW([{"params": [tensor for tensor in tensors if tensor.ndim > 1]}, biases])


@each_strategy
@pytest.mark.parametrize(
    "options",
    [{"optimizer": grouped}, {"optimizer": ADAMW, "param_groups": {"*.bias": {"lr": 0.1, "weight_decay": 0}}}],
    ids=["function", "patterns"],
)
def test_parameter_groups_each_follow_the_schedule(strategy, plain, options):
    def schedule(done):
        return 0.8**done

    _, states = train_nodes(perceptron(), shards_of(), strategy=strategy, schedule=schedule, **options)
    assert_same(states, plain_nodes(perceptron(), shards_of(), on_all(grouped), schedule=schedule, **plain))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, inputs):
        return self.always(inputs) + (self.sometimes(inputs) if inputs[0, -1] > 0 else 0)


@each_strategy
@each_optimizer
def test_a_gradient_on_some_nodes_and_steps_only(strategy, plain, optimizer):
    shards = shards_of()
    for shard, steps in zip(shards, [(0, 1, 4), (1, 5), (), (3, 4)], strict=True):
        shard.tensors[0][::4, -1] = torch.tensor([1 if step in steps else -1 for step in range(6)])
    _, states = train_nodes(seeded(Gated), shards, strategy=strategy, optimizer=optimizer)
    assert_same(states, plain_nodes(seeded(Gated), shards, on_all(optimizer), **plain))


def test_diloco_with_outer_rate_one_and_no_momentum_is_fedavg():
    diloco, fedavg = (
        train_nodes(perceptron(), shards_of(), strategy=strategy, max_steps=10)[1]
        for strategy in (DiLoCo(h=3, outer_lr=1, outer_momentum=0), FedAvg(h=3))
    )
    assert_same(diloco, fedavg)


@pytest.mark.parametrize("strategy", [FedAvg(h=4), DiLoCo(h=4)], ids=["fedavg", "diloco"])
def test_a_period_of_four_syncs_five_times_in_twenty_steps(strategy, tmp_path):
    agreed = []

    def record(info):
        if all(torch.equal(info.weights(0)["0.weight"], info.weights(node)["0.weight"]) for node in (1, 2, 3)):
            agreed.append(info.step)

    train(perceptron(), points(64), strategy=strategy, max_steps=20, callback=record, log_interval=1, out=tmp_path)
    assert agreed == [4, 8, 12, 16, 20]
    assert [row["syncs"] for row in read_metrics(tmp_path)] == [step // 4 for step in range(1, 21)]


def test_batch_norm_statistics_never_meet_the_outer_optimizer():
    # The variance falls from 1 to nearly 0, which outer momentum would overshoot.
    inputs, labels = points(64).tensors
    data = TensorDataset(inputs / 100, labels)
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))
    lowest = []

    def record(info):
        lowest.extend(info.weights(node)["0.running_var"].min() for node in range(4))

    result = train(
        model, data, data, strategy=DiLoCo(h=5, outer_lr=0.7, outer_momentum=0.9), max_steps=50, callback=record
    )
    assert min(lowest) > 0
    assert 0 < result.model[0].running_var.min() < 0.01
    assert torch.tensor(result.summary["val_loss"]).isfinite()
