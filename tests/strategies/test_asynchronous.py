"""The asynchronous strategies against their rules, written out with plain modules and a clock of whole steps."""

import functools
import itertools
import json
from pathlib import Path

import pytest
import resuming
import torch
from helpers import assert_same, cross_entropy, perceptron, points, train
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import IterableDataset, TensorDataset

import farflung
from farflung.strategies import AsyncStrategy

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "delayed_nesterov.json").read_text())
SLOWDOWNS = [1, 1, 2, 4]
SHARDS = [points(400, seed=node) for node in range(4)]
ADAM = functools.partial(torch.optim.Adam, lr=0.01)
# On such links, a message takes less than the clock's nanosecond.
INSTANT = {"sites": {"here": {"nodes": 4, "bandwidth": "1000000TB/s"}}, "slow_nodes": dict(enumerate(SLOWDOWNS))}
ROUGH = INSTANT | {"sites": {"here": {"nodes": 4, "bandwidth": "4kbit", "latency": "0.7s"}}, "jitter": 0.3}
ROUGH |= {"failures": {"mean_time_between": "25s", "time_to_return": "4s"}}
STRATEGIES = [
    farflung.AsyncDiLoCo(h=4, grace=0.5, compress="int4"),
    farflung.FedBuff(h=3, buffer_size=3, outer_momentum=0.5),
    farflung.DecoupledDiLoCo(h=4, density=0.5, compress="int8"),
]
EACH = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda each: type(each).__name__)


def run(strategy, model=None, **options):
    defaults = {"network": INSTANT, "optimizer": ADAM, "shuffle": False, "max_steps": 22}
    return train(model or perceptron(), lambda node, _: SHARDS[node], strategy=strategy, **defaults | options)


def flat(model):
    return parameters_to_vector(model.parameters()).detach().clone()


class PlainNode:
    def __init__(self, shard, optimizer=ADAM):
        self.model, self.shard, self.steps = perceptron(), shard, 0
        self.optimizer, self.anchor = optimizer(self.model.parameters()), flat(self.model)

    def step(self, factor=1.0):
        self.optimizer.param_groups[0]["lr"] = self.optimizer.defaults["lr"] * factor
        self.optimizer.zero_grad()
        cross_entropy(self.model, self.shard[4 * self.steps : 4 * self.steps + 4]).backward()
        self.optimizer.step()
        self.steps += 1

    def take(self, weights, span=slice(None)):
        own = flat(self.model)
        own[span] = self.anchor[span] = weights[span]
        vector_to_parameters(own, self.model.parameters())


def by_round_trips(rule, lengths, steps=22, schedule=lambda done: 1, optimizer=ADAM):
    """`rule` gives the server's new weights for an arrival, or None. The result is as `train` closes a run."""
    nodes, weights, server_steps = [PlainNode(shard, optimizer) for shard in SHARDS], flat(perceptron()), 0
    left, started_at, taken = list(lengths), [0] * 4, 0
    for second in itertools.count():
        free = [index for index in range(4) if second % SLOWDOWNS[index] == 0]
        arrived = [index for index in free if not left[index]]
        for index in arrived:
            new = rule(weights, nodes[index].anchor - flat(nodes[index].model), server_steps - started_at[index])
            weights, server_steps = (weights, server_steps) if new is None else (new, server_steps + 1)
        for index in arrived:
            nodes[index].take(weights)
            left[index], started_at[index] = lengths[index], server_steps
        for index in free:
            if taken == 4 * steps:
                return weights - sum(node.anchor - flat(node.model) for node in nodes) / 4, [n.steps for n in nodes]
            nodes[index].step(schedule(taken // 4))
            left[index], taken = left[index] - 1, taken + 1


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: f"period {case['period']}, c {case['c']}")
def test_delayed_nesterov_matches_the_reference(case):
    arrivals, seen = iter(case["arrivals"]), []

    class Scripted(farflung.AsyncDiLoCo):
        def on_round_end(self, node):
            return torch.tensor(next(arrivals), dtype=torch.float64)

    model = nn.Linear(3, 1, bias=False).double()
    model.weight.data[0] = torch.tensor(case["start"], dtype=torch.float64)
    options = {"outer_lr": case["lr"], "outer_momentum": case["momentum"], "period": case["period"]}
    train(
        model,
        TensorDataset(torch.ones(4, 3)),
        loss=lambda model, batch: model(batch[0]).sum(),
        strategy=Scripted(h=1, activation=case["c"], **options),
        num_nodes=1,
        max_steps=len(case["after"]),
        callback=lambda info: seen.append(info.weights(0)["weight"][0]),
    )
    assert_same(torch.stack(seen), torch.tensor(case["after"], dtype=torch.float64), 1e-12)


class Stream(IterableDataset):
    def __iter__(self):
        return (SHARDS[0][index] for index in range(400))


@pytest.mark.parametrize("steps", [20, 23])
@pytest.mark.parametrize("data", [points(150), Stream(), lambda node, _: Stream()], ids=["set", "common", "own"])
def test_with_equal_speeds_it_is_diloco(data, steps):
    model = resuming.network()
    options = {"max_steps": steps, "schedule": "cosine", "val_interval": 5, "clip_norm": 0.5, "drop_last": True}
    options = options if isinstance(data, TensorDataset) else options | {"drop_last": False}
    ours, theirs = (
        train(model, data, points(20), strategy=kind(h=5), **options)
        for kind in (farflung.AsyncDiLoCo, farflung.DiLoCo)
    )
    assert_same(ours.model.state_dict(), theirs.model.state_dict())
    for key in ("val_loss", "loss", "window_loss", "syncs", "lr"):
        assert [row.get(key) for row in ours.metrics] == pytest.approx([row.get(key) for row in theirs.metrics])
    assert ours.summary["node_steps"] == [steps] * 4


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAM,
        functools.partial(torch.optim.RMSprop, lr=0.003),
        functools.partial(farflung.Shampoo, lr=0.01, epsilon=1e-4, precondition_frequency=3),
    ],
    ids=["shared", "one for each node", "shampoo"],
)
def test_async_diloco_by_hand(optimizer):
    state = {"buffer": 0, "momentum": 0, "count": 0}

    def rule(weights, delta, staleness):
        state["buffer"], state["count"] = state["buffer"] + delta, state["count"] + 1
        if state["count"] % 4:
            return weights - 0.7 * (0.1 * 0.9 * state["momentum"] + delta / 4)
        state["momentum"], state["buffer"] = 0.9 * state["momentum"] + state["buffer"] / 4, 0
        return weights - 0.7 * ((1 - 0.1 * 4 + 0.1) * 0.9 * state["momentum"] + delta / 4)

    def schedule(done):
        return 1 / (1 + done)

    weights, steps = by_round_trips(rule, [6, 6, 3, 1], schedule=schedule, optimizer=optimizer)
    result = run(
        farflung.AsyncDiLoCo(h=6, activation=0.1, outer_lr=0.7, outer_momentum=0.9),
        schedule=schedule,
        optimizer=optimizer,
    )
    assert result.summary["node_steps"] == steps == [32, 32, 16, 8]
    assert_same(flat(result.model), weights)


@pytest.mark.parametrize(("steps", "held"), [(22, 0), (24, 2)])
def test_fedbuff_by_hand(steps, held):
    buffer, stalenesses = [], []

    def rule(weights, delta, staleness):
        buffer.append(delta * (1 + staleness) ** -0.5)
        stalenesses.append(staleness)
        return weights - 0.8 * sum(buffer[-3:]) / 3 if len(buffer) % 3 == 0 else None

    weights, _ = by_round_trips(rule, [3] * 4, steps)
    assert len(buffer) % 3 == held
    result = run(farflung.FedBuff(h=3, buffer_size=3, outer_lr=0.8), max_steps=steps)
    assert_same(flat(result.model), weights - 0.8 * sum(buffer[len(buffer) - held :]) / 3)
    assert result.summary["max_staleness"] == max(stalenesses) > 2
    assert result.summary["staleness"] == pytest.approx(sum(stalenesses) / len(stalenesses))


@pytest.mark.parametrize("quorum", [1, 3])
def test_decoupled_diloco_by_hand(quorum):
    """Two fragments take turns, one in two steps. With no grace, a slow node may miss one. Messages take 0.1 steps."""
    nodes, weights, momentum = [PlainNode(shard) for shard in SHARDS], flat(perceptron()), torch.zeros(83).double()
    spans, tensors = [slice(0, 56), slice(56, 83)], [[slice(0, 48), slice(48, 56)], [slice(56, 80), slice(80, 83)]]
    since, inbox, reported = [[0, 0] for _ in nodes], [[] for _ in nodes], [0] * 4
    fragment, pulled, got, delivered = 0, None, {}, set()

    def merge(span):
        total = sum(weight for _, weight in got.values())
        pairs = [(delta[span], weight / total) for delta, weight in got.values() if weight]
        direction = sum(share * delta / delta.norm() for delta, share in pairs)
        merged = sum(share * delta.norm() for delta, share in pairs) * direction / direction.norm()
        momentum[span] = 0.9 * momentum[span] + merged
        weights[span] -= 0.7 * (merged + 0.9 * momentum[span])

    for second in itertools.count():
        free, sent = [index for index in range(4) if second % SLOWDOWNS[index] == 0], {}
        for index in free:
            for which, values in inbox[index]:
                if values is None:
                    steps = since[index][which]
                    sent[index] = nodes[index].anchor - flat(nodes[index].model), steps and (4 * steps) ** 2 / steps
                else:
                    nodes[index].take(values, spans[which])
                    since[index][which] = 0
                    delivered.discard((index, which))
            inbox[index].clear()
        if sum(node.steps for node in nodes) == 88:
            break
        for index in free:
            nodes[index].step()
            since[index], reported[index] = [count + 1 for count in since[index]], reported[index] + bool(second)
        got, delivered = got | sent, delivered | {(index, fragment) for index in sent}
        if pulled and len(got) == len(pulled):
            for span in tensors[fragment]:
                merge(span)
            for box in inbox:
                box.append((fragment, weights.clone()))
            fragment, pulled, got = 1 - fragment, None, {}
        if not pulled and sum(count >= 2 for count in reported) >= quorum:
            pulled, reported = [index for index in range(4) if reported[index]], [0] * 4
            for index in pulled:
                inbox[index].append((fragment, None))
    for span in tensors[fragment] if got else ():  # The turn that was under way ends with those who have answered.
        merge(span)
    for index, which in {*itertools.product(range(4), range(2))} - delivered:
        weights[spans[which]] -= (nodes[index].anchor - flat(nodes[index].model))[spans[which]] / 4
    network = INSTANT | {"sites": {"here": INSTANT["sites"]["here"] | {"latency": "0.2s"}}}
    result = run(
        farflung.DecoupledDiLoCo(h=4, grace=0, quorum=quorum, outer_lr=0.7, outer_momentum=0.9), network=network
    )
    assert result.summary["server_steps"] > 5
    assert_same(flat(result.model), weights)


@EACH
def test_the_same_seed_gives_the_same_bits_and_a_resume_too(strategy, tmp_path):
    model = resuming.network()
    rough = functools.partial(run, strategy, model, network=ROUGH, schedule="cosine", schedule_steps=30)
    whole = rough(max_steps=30)
    assert whole.summary["goodput"] < whole.summary["utilization"] < 1
    assert rough(max_steps=30, seed=1).summary["node_steps"] != whole.summary["node_steps"]
    in_flight = 0
    for stop in (3, 7, 8, 13, 19, 24, 30):
        parts = rough(max_steps=stop, out=tmp_path, resume=True)
        shared = (max(tmp_path.glob("checkpoints/*/shared.json"))).read_text()
        in_flight += "/uploads/" in shared or "/downloads/" in shared
    assert in_flight > 3
    assert_same(parts.model.state_dict(), whole.model.state_dict(), 0)
    for key in ("node_steps", "staleness", "simulated_seconds", "goodput", "bytes_sent_per_node", "syncs"):
        assert parts.summary[key] == whole.summary[key]


@pytest.mark.parametrize("data", [Stream(), lambda node, _: Stream()], ids=["common", "own"])
def test_iterables_resume(data, tmp_path):
    go = functools.partial(train, perceptron(), data, strategy=STRATEGIES[0], network=ROUGH)
    go(max_steps=9, out=tmp_path)
    assert_same(go(max_steps=20, out=tmp_path, resume=True).model.state_dict(), go(max_steps=20).model.state_dict(), 0)


@pytest.mark.parametrize("options", [{}, {"loss": cross_entropy}])
def test_nodes_that_are_due_together_take_the_fast_paths(options):
    network = ROUGH | {"sites": {"here": {"nodes": 12, "bandwidth": "1Mbit"}}}
    go = functools.partial(train, perceptron(), points(480), strategy=STRATEGIES[1], network=network, num_nodes=12)
    fast, loop = go(max_steps=20, clip_norm=0.3, **options), go(max_steps=20, clip_norm=0.3, engine="loop", **options)
    assert fast.summary["engine"]["traced"]
    assert_same(fast.model.state_dict(), loop.model.state_dict())


@pytest.mark.slow
def test_loader_workers_change_nothing():
    alone, helped = (run(STRATEGIES[0], network=ROUGH, loader_workers=count) for count in (0, 1))
    assert_same(alone.model.state_dict(), helped.model.state_dict(), 0)


def test_a_node_that_returns_has_lost_its_state():
    rounds = []

    class Counts(farflung.FedBuff):
        def on_round_end(self, node):
            node.state.rounds = getattr(node.state, "rounds", 0) + 1
            rounds.append((node.id, node.state.rounds, node.steps))
            return super().on_round_end(node)

    run(Counts(h=2), network=ROUGH, max_steps=60)
    own = [count for node, count, _ in rounds if node == 0]
    assert own.count(1) > 1
    assert max(own) > 2
    assert {steps for *_, steps in rounds} == {2}


class Halves(AsyncStrategy):
    def on_arrival(self, server, update):
        server.step(update.delta / 2)


def mistaken(**methods):
    return type("Mistaken", (Halves,), methods)(h=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (AsyncStrategy, "must define on_arrival"),
        (lambda: mistaken(stages=lambda self: []), "Leave out stages"),
        (lambda: run(mistaken(on_round_end=lambda self, node: None)), "on_round_end must give"),
        (lambda: run(mistaken(on_arrival=lambda self, server, update: server.step(0.5))), "server.step takes"),
        (
            lambda: run(mistaken(on_arrival=lambda self, server, _: setattr(server, "weights", 0))),
            "only by server.step",
        ),
        (lambda: run(mistaken(on_arrival=lambda self, server, u: server.weights.sub_(u.delta))), "only by server.step"),
        (
            lambda: run(mistaken(on_arrival=lambda self, server, u: [server.step(u.delta), server.weights.mul_(0.5)])),
            "only by server.step",
        ),
        (lambda: run(farflung.AsyncDiLoCo(activation=0.3)), "at most 1/4"),
        (lambda: run(farflung.DecoupledDiLoCo(quorum=5)), "no quorum of 5"),
        (lambda: farflung.DecoupledDiLoCo(h=2, fragments=3), "a step of its own"),
        (lambda: run(Halves(), outage_probability=0.1), "failures"),
        (lambda: run(Halves(), join="127.0.0.1:1", nodes=[0]), "network would have no effect"),
        (lambda: farflung.wrap(model := perceptron(), ADAM(model.parameters()), Halves()), "join a live run"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(farflung.BadInputError, match=message):
        make()


@pytest.mark.parametrize("change", [{"network": ROUGH}, {"step_time": "2s"}], ids=["network", "step time"])
def test_a_resume_cannot_change_what_drives_the_run(change, tmp_path):
    run(Halves(), max_steps=2, out=tmp_path)
    with pytest.raises(farflung.BadInputError, match="that drives it"):
        run(Halves(), max_steps=4, out=tmp_path, resume=True, **change)


def test_a_server_that_diverges_saves_nothing(tmp_path):
    strategy = mistaken(on_arrival=lambda self, server, update: server.step(update.delta / 0))
    with pytest.raises(farflung.RunFailedError, match="not finite"):
        run(strategy, max_steps=2, network="data-centre", out=tmp_path)
    assert not list(tmp_path.glob("checkpoints/step*"))


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "last", [{"slowdown": 40}, {"failures": {"mean_time_between": "3s", "time_to_return": "9h"}}], ids=["slow", "gone"]
)
def test_a_node_that_has_hardly_trained_does_not_spoil_the_running_statistics(last, processes):
    inputs, labels = points(400).tensors
    model = nn.Sequential(nn.BatchNorm1d(inputs.shape[1]).double(), perceptron())
    link = {"bandwidth": "1Gbit"}
    network = {"sites": {"a": {"nodes": 3, **link}, "b": {"nodes": 1, **last}}, "between": link}
    options = {"strategy": farflung.AsyncDiLoCo(h=4), "network": network, "max_steps": 60, "processes": processes}
    result = train(model, TensorDataset(inputs + 20, labels), bn_batches=0, **options)
    assert result.model[0].running_mean.mean().item() == pytest.approx(20, abs=0.3)


class Remembers(AsyncStrategy):
    clones: bool

    def on_round_end(self, node):
        before = getattr(node.state, "anchor", node.anchor)
        node.state.anchor = node.anchor.clone() if self.clones else node.anchor
        return before - node.weights

    def on_arrival(self, server, update):
        noise = torch.randn(update.delta.shape, generator=server.generator(server.steps))
        server.step(update.delta / 8 + noise / 100)


def test_a_rule_may_keep_a_nodes_tensors_and_draw_noise_that_repeats():
    assert_same(*(run(Remembers(h=2, clones=clones)).model.state_dict() for clones in (True, False)), 0)


class Hoards(AsyncStrategy):
    def start(self, server):
        server.state.deltas = []

    def on_arrival(self, server, update):
        server.state.deltas.append(update.delta)


class HoardsUntilTheEnd(Hoards):
    def before_result(self, server):
        server.step(torch.stack(server.state.deltas).mean(0))
        server.state.deltas.clear()


@pytest.mark.parametrize("strategy", [farflung.FedBuff(h=5, buffer_size=50), HoardsUntilTheEnd(h=5)])
def test_held_updates_reach_the_result_and_stay_held_in_a_longer_run(strategy, tmp_path, capsys):
    on_equal_nodes = functools.partial(run, network=INSTANT | {"slow_nodes": {}})
    one_round = run(farflung.FedAvg(h=5), max_steps=5, network=None)
    assert_same(flat(on_equal_nodes(strategy, max_steps=5, out=tmp_path).model), flat(one_round.model))
    assert not capsys.readouterr().err
    longer = on_equal_nodes(strategy, out=tmp_path, resume=True)
    assert_same(flat(longer.model), flat(on_equal_nodes(strategy).model), 0)


def test_a_server_that_never_steps_or_is_starved_is_named(capsys):
    run(Hoards(h=10))
    assert "never took a step" in capsys.readouterr().err
    run(farflung.DecoupledDiLoCo(h=2), network={"sites": {"here": {"nodes": 4, "bandwidth": "1kbit"}}})
    assert "far less often than once in 2" in capsys.readouterr().err
    run(farflung.DecoupledDiLoCo(h=2))
    assert not capsys.readouterr().err
