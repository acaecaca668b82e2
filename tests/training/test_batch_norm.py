"""The result's BatchNorm statistics fit its weights."""

from functools import partial

import pytest
import schedulefree
import torch
from helpers import CLASSES, FEATURES, assert_same, cross_entropy, points, read_metrics, seeded, train, train_nodes
from live_runs import Cluster
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import farflung

SHARDS = [points(4, seed=node) for node in range(4)]  # Each batch is a whole shard.
UNEVEN = {"sites": {"here": {"nodes": 4, "bandwidth": "1Gbit"}}, "slow_nodes": {3: 5}}
RUNS = {
    "lock step": {"strategy": farflung.DiLoCo(h=3)},
    "sampled": {"strategy": farflung.FedAvg(h=2, participation=0.5)},
    "asynchronous": {"strategy": farflung.FedBuff(h=2), "network": UNEVEN},
}


def network(**options):
    layers = nn.Dropout(0.3), nn.BatchNorm1d(5, **options)
    return seeded(lambda: nn.Sequential(nn.Linear(FEATURES, 5), *layers, nn.Linear(5, CLASSES)))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def assert_fits(model, shards):
    features = torch.stack([model[0](shard.tensors[0]) for shard in shards])
    assert_same(model[2].running_mean, features.mean((0, 1)))
    assert_same(model[2].running_var, features.var(1).mean(0))


def mean_of(states, name):
    return torch.stack([state[name] for state in states]).mean(0)


@pytest.mark.parametrize("form", [lambda data: data, Stream], ids=["indexed", "iterable"])
@pytest.mark.parametrize("kind", ["lock step", "asynchronous"])
def test_they_are_measured_with_the_weights_of_the_result(kind, form):
    result = train(network(), lambda node, _: form(SHARDS[node]), lr=0.1, **RUNS[kind])
    assert_fits(result.model, SHARDS)


def test_the_clients_of_the_latest_rounds_count():
    took_part = []

    def note(info):
        took_part.extend(info.losses)

    result = train(network(), lambda node, _: SHARDS[node], lr=0.1, callback=note, **RUNS["sampled"])
    assert_fits(result.model, [SHARDS[node] for node in took_part])


@pytest.mark.parametrize(
    "options",
    [{"strategy": farflung.DiLoCo(h=3)}, {"strategy": "ddp", "optimizer": schedulefree.AdamWScheduleFree}],
    ids=["outer step", "schedule-free"],
)
def test_even_one_node_may_never_have_run_the_result(options):
    assert_fits(train(network(), SHARDS[0], num_nodes=1, lr=0.1, **options).model, SHARDS[:1])


@pytest.mark.parametrize(
    ("nodes", "options"),
    [(4, {"strategy": "ddp"}), (1, {"strategy": "dpsgd"}), (4, {"strategy": farflung.DiLoCo(h=3), "bn_batches": 0})],
)
def test_the_nodes_mean_stays_where_it_fits_or_is_asked_for(nodes, options):
    result, states = train_nodes(network(), SHARDS[:nodes], lr=0.1, **options)
    for name in ("2.running_mean", "2.running_var"):
        assert_same(result.model.state_dict()[name], mean_of(states, name))


def test_frozen_and_untrained_statistics_stay(tmp_path):
    in_eval_mode = network()
    in_eval_mode[2].eval()
    for model in (in_eval_mode, network(momentum=0.0)):
        assert_same(train(model, points(32), **RUNS["lock step"]).model[2].running_var, model[2].running_var, 0)
    train(network(), points(32), points(8), val_at_start=True, out=tmp_path, **RUNS["lock step"])
    assert read_metrics(tmp_path)[0]["val_loss"] == pytest.approx(cross_entropy(network().eval(), points(8)[:]).item())


def test_large_and_small_shards_count_alike():
    shards = [points(5), TensorDataset(points(50).tensors[0] + 10, points(50).tensors[1])]
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Linear(FEATURES, CLASSES)))
    layer = train_nodes(model, shards, max_steps=20, **RUNS["lock step"])[0].model[0]
    assert layer.running_mean.mean().item() == pytest.approx(5, abs=0.3)
    assert layer.num_batches_tracked == 10  # Node 0's, whose every other batch has one sample.


DATA = {"set": points(64), "common": Stream(points(61)), "own": lambda node, _: Stream(points(23, seed=node))}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_neither_evaluation_nor_a_resume_changes_the_result(options, data, tmp_path):
    run = partial(train, network(), data, points(8), max_steps=12, **options)
    expected = run().model.state_dict()
    run(max_steps=11, val_interval=1, out=tmp_path)
    for _ in ("with a step left", "with none"):
        assert_same(run(out=tmp_path, resume=True).model.state_dict(), expected, 0)


def test_a_loss_may_count_its_calls_take_derivatives_and_need_training_mode():
    calls = []

    def loss(model, batch):
        assert model.training
        calls.append(None)
        inputs = batch[0].requires_grad_()
        return torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)[0].square().mean()

    result, _ = train_nodes(network(), SHARDS, loss=loss, engine="loop", **RUNS["lock step"])
    assert_fits(result.model, SHARDS)
    assert len(calls) == 4 * 6


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "data"), [("lock step", "set"), ("sampled", "own"), ("asynchronous", "common")])
def test_they_are_the_same_in_several_processes(kind, data):
    run = partial(train, network(), DATA[data], max_steps=12, **RUNS[kind])
    assert_same(run(processes=2).model.state_dict(), run(processes=1).model.state_dict())


@pytest.mark.slow
def test_on_real_hosts_the_data_of_each_counts(tmp_path):
    def host(address, nodes):
        run = partial(train, network(), lambda node, _: SHARDS[node], lr=0.1, join=address, nodes=nodes)
        return [run(strategy=each, max_steps=200).model for each in (farflung.DiLoCo(h=50), farflung.FedBuff(h=2))]

    with Cluster(tmp_path) as cluster:
        cluster.coordinator("--min-hosts 2")
        hosts = [cluster.start(f"host{nodes[0]}", partial(host, cluster.address, nodes)) for nodes in ([0, 1], [2, 3])]
        for models in [each.outcome() for each in hosts]:
            for model in models:
                assert_fits(model, SHARDS)
