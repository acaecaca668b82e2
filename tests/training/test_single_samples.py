"""A batch or micro-batch of one sample does not stop a model with BatchNorm."""

import copy
from functools import partial

import pytest
import torch
from helpers import CLASSES, FEATURES, assert_same, cross_entropy, points, seeded, train, train_nodes
from torch import nn

import farflung

SGD = partial(torch.optim.SGD, lr=0.1)
pytestmark = pytest.mark.filterwarnings("error:At step")


def normalised(**options):
    def block():
        return nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES, **options), nn.Tanh())

    return seeded(lambda: nn.Sequential(block(), block(), nn.Linear(FEATURES, CLASSES)))


def by_hand(model, batches, single_in_eval=True):
    model = copy.deepcopy(model)
    optimizer = SGD(model.parameters())
    for parts in batches:
        optimizer.zero_grad()
        total = sum(len(labels) for _, labels in parts)
        for part in parts:
            model.train(len(part[1]) > 1 or not single_in_eval)
            (cross_entropy(model, part) * len(part[1]) / total).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("options", [{}, {"engine": "loop"}, {"activation_checkpointing": True}])
def test_a_last_sample_is_normalised_with_the_running_statistics(options):
    shards = [points(5), points(1, seed=1)]
    strategy = farflung.FedAvg(h=100)
    _, states = train_nodes(normalised(), shards, optimizer=SGD, strategy=strategy, **options)
    assert_same(states[0], by_hand(normalised(), [[shards[0][:4]], [shards[0][4:]]] * 3))
    assert_same(states[1], by_hand(normalised(), [[shards[1][:]]] * 6))


def test_a_run_may_begin_with_a_single_sample():
    _, states = train_nodes(normalised(), [points(1)], optimizer=SGD, strategy="ddp")
    assert_same(states[0], by_hand(normalised(), [[points(1)[:]]] * 6))


def test_so_is_a_last_micro_batch():
    data = points(4)
    _, states = train_nodes(normalised(), [data], optimizer=SGD, strategy="ddp", micro_batch_size=3)
    assert_same(states[0], by_hand(normalised(), [[data[:3], data[3:]]] * 6))


def test_an_image_has_statistics_of_its_own():
    model = seeded(lambda: nn.Sequential(nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, CLASSES)))
    data = points(5, shape=(2, 2, 2))
    _, states = train_nodes(model, [data], optimizer=SGD, strategy="ddp")
    assert_same(states[0], by_hand(model, [[data[:4]], [data[4:]]] * 3, single_in_eval=False))


@pytest.mark.parametrize("strategy", ["ddp", farflung.AsyncDiLoCo(h=2), farflung.FedAvg(h=2, participation=0.5)])
@pytest.mark.parametrize("tracks", [True, False])
def test_every_kind_of_run_ends(strategy, tracks):
    result = train(normalised(track_running_stats=tracks), points(20), points(17), strategy=strategy)
    assert result.summary["val_loss"] < 2
