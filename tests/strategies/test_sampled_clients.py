"""With `participation`, a server samples the nodes of each round."""

import collections
import functools

import pytest
import torch
from by_hand import LR, SGD, STEPS, first_weights, gradients, shard
from helpers import assert_same, cross_entropy, perceptron, points, train
from torch import nn
from torch.nn.utils import parameters_to_vector

import farflung

NODES = 6


def sampled(strategy, **options):
    """Each step's cohort, the last weights and the result."""
    cohorts = []
    usual = {"train_data": lambda node, _: shard(node), "num_nodes": NODES, "max_steps": STEPS, "shuffle": False}
    result = train(
        perceptron(), strategy=strategy, callback=lambda info: cohorts.append([*info.losses]), **usual | options
    )
    return cohorts, parameters_to_vector(result.model.parameters()), result


@pytest.mark.parametrize("share", [None, 0.5])
def test_scaffold(share):
    rates = [LR / (1 + done) for done in range(STEPS)]
    strategy = farflung.SCAFFOLD(h=3, outer_lr=0.8, participation=share)
    cohorts, weights, _ = sampled(strategy, schedule=lambda done: 1 / (1 + done))
    anchor = first_weights()
    own, common = anchor.new_zeros(NODES, len(anchor)), torch.zeros_like(anchor)
    for start in range(0, STEPS, 3):
        rows, cohort = anchor.repeat(NODES, 1), cohorts[start]
        for done in range(start, start + 3):
            rows -= rates[done] * (gradients(rows, done + 1) - own + common)
        changes = (anchor - rows[cohort]) / sum(rates[start : start + 3]) - common
        own[cohort] += changes
        common += changes.sum(0) / NODES
        anchor -= 0.8 * (anchor - rows[cohort]).mean(0)
    assert_same(weights, anchor)


def test_each_round_starts_from_the_anchor_with_a_new_optimizer():
    sizes = torch.tensor([48.0 * (1 + node) for node in range(NODES)]).double()

    def data(node, _):
        return torch.utils.data.ConcatDataset([shard(node)] * (1 + node))

    strategy = farflung.FedAvg(h=3, participation=0.5, weighted=True)
    cohorts, weights, _ = sampled(
        strategy, train_data=data, optimizer=functools.partial(SGD, momentum=0.9), outages={0: [1, 2, 3, 4]}
    )
    assert any(0 in cohort for cohort in cohorts)
    anchor = first_weights()
    for start in range(0, STEPS, 3):
        rows, momentum, present = anchor.repeat(NODES, 1), 0, [node for node in cohorts[start] if node]
        for step in range(start + 1, start + 4):
            rows -= LR * (momentum := 0.9 * momentum + gradients(rows, step))
        anchor = sizes[present] @ rows[present] / sizes[present].sum()
    assert_same(weights, anchor)


def test_with_everyone_only_the_traffic_changes():
    assert_same(sampled(farflung.DiLoCo(h=3, participation=1))[1], sampled(farflung.DiLoCo(h=3))[1])


def test_absent_nodes_compute_nothing_hold_no_row_and_all_get_their_turn():
    modules, passes = set(), []

    def loss(model, batch):
        modules.add(id(model)), passes.append(1)
        return cross_entropy(model, batch)

    options = {"train_data": points(80), "num_nodes": 20, "max_steps": 300, "engine": "loop", "loss": loss}
    cohorts, _, _ = sampled(farflung.FedAvg(h=1, participation=0.1), **options)
    assert (len(modules), len(passes)) == (2, 600)
    turns = collections.Counter(node for cohort in cohorts for node in cohort)
    assert len(turns) == 20
    assert 15 < min(turns.values()) < max(turns.values()) < 45


def test_traffic_goes_to_and_from_a_server():
    links = {"bandwidth": "8kbit", "latency": "1s", "step_time": "1s"}
    summary = sampled(farflung.FedAvg(h=3, participation=0.5, compress="bf16"), **links)[2].summary
    size = len(first_weights())
    assert (summary["bytes_sent_per_node"], summary["bytes_received_per_node"]) == (4 * size, 16 * size)
    assert summary["waiting_seconds"] == pytest.approx(4 * ((2 + 8) * size / 1000 + 2))


def test_a_new_cohort_takes_the_mean_of_the_buffers():
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=None), perceptron()).double()
    seen = []

    def loss(model, batch):
        seen.append(batch[0].mean(0))
        return cross_entropy(model, batch)

    strategy = farflung.FedAvg(h=2, participation=0.5)
    result = train(model, points(96), strategy=strategy, loss=loss, engine="loop", bn_batches=0)
    assert_same(result.model[0].running_mean, torch.stack(seen).mean(0))


def test_what_cannot_work_is_named():
    with pytest.raises(IndexError, match="is not here"):
        train(
            perceptron(),
            points(40),
            strategy=farflung.FedAvg(participation=0.5),
            callback=lambda i: [*map(i.weights, range(4))],
        )
