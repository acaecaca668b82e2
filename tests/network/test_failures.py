"""What failures cost a run in lock step, against rules that are written out by hand."""

import copy
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import assert_same, cross_entropy, perceptron, points, read_summary, train

import farflung
from farflung.cli.main import main
from farflung.network.descriptions import Pricing
from farflung.network.disturbances import Disturbances

STORED = Path(__file__).parents[1] / "stored"
ROW = 8 * (6 * 8 + 8 + 8 * 3 + 3)  # The perceptron's bytes.
FAST = {"sites": {"all": {"nodes": 4, "bandwidth": "1000000TB/s"}}}
SLOW = {"sites": {"all": {"nodes": 4, "bandwidth": "1kB/s", "latency": "20ms"}}, "jitter": 0.1, "slow_nodes": {2: 1.5}}
TIMES = ("simulated_seconds", "waiting_seconds", "utilization", "goodput", "peak_bytes_per_second")
ATTENDANCE = ("rounds", "missed_rounds", "bytes_sent_per_node", *TIMES)


def failing(network, between=20, away=3):
    return network | {"failures": {"mean_time_between": f"{between}s", "time_to_return": f"{away}s"}}


def absences(network, node, seed=0):
    """When the node fails and returns, the first 200 times."""
    links = Pricing(network).links(sum(site["nodes"] for site in network["sites"].values()))
    chance = Disturbances(links, seed)
    found = []
    back = 0.0
    for count in range(200):
        gone = back + chance.uptime(node, count)
        back = gone + links.time_to_return[node]
        found.append((gone, back))
    return found


def is_up(absent, start, end):
    return not any(gone < end and back > start for gone, back in absent)


def run(strategy, network, **options):
    defaults = {"max_steps": 40, "step_time": "1s", "optimizer": "adamw"}
    return train(perceptron(), points(40), strategy=strategy, network=network, **defaults | options)


def figures(result, keys=ATTENDANCE):
    return {key: result.summary[key] for key in keys}


def timeline_of(folder):
    return [json.loads(line) for line in (folder / "timeline.jsonl").read_text().splitlines()[1:]]


def diloco_by_hand(shards, network, h, steps):
    """DiLoCo with steps of a second, on links that take no time."""
    absent = [absences(network, node) for node in range(4)]
    anchor = perceptron()
    outer = torch.optim.SGD(anchor.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    models = {node: copy.deepcopy(anchor) for node in range(4)}
    optimizers = {node: torch.optim.Adam(model.parameters(), lr=0.01) for node, model in models.items()}
    missed = [0] * 4
    lost = 0.0
    sent = 0
    for step in range(1, steps + 1):
        for node in list(models):
            if not is_up(absent[node], step - 1, step):
                failed_at = min(gone for gone, _ in absent[node] if gone >= step - 1)
                lost += failed_at - (step - 1) // h * h
                del models[node]
                continue
            optimizers[node].zero_grad()
            cross_entropy(models[node], shards[node][4 * step - 4 : 4 * step]).backward()
            optimizers[node].step()
        if step % h:
            continue
        for index, weight in enumerate(anchor.parameters()):
            mean = sum(list(model.parameters())[index] for model in models.values()) / len(models)
            weight.grad = (weight - mean).detach()
        outer.step()
        sent += 2 * (len(models) - 1) * ROW
        for node in range(4):
            if node in models:
                models[node].load_state_dict(anchor.state_dict())
                continue
            missed[node] += 1
            if is_up(absent[node], step, step):
                models[node] = copy.deepcopy(anchor)
                optimizers[node] = torch.optim.Adam(models[node].parameters(), lr=0.01)
                sent += 3 * ROW  # A node's weights, the anchor and the outer momentum.
    states = [model.state_dict() for model in models.values()]
    weights = {name: sum(state[name] for state in states) / len(states) for name in states[0]}
    return weights, missed, lost, sent


def test_the_others_go_on_and_heal_a_node_that_returns():
    network = failing(FAST, between=25)
    shards = [points(4 * 43, seed=node) for node in range(4)]
    weights, missed, lost, sent = diloco_by_hand(shards, network, h=4, steps=43)
    assert sum(missed) > 4
    strategy = farflung.DiLoCo(h=4, outer_lr=0.7, outer_momentum=0.9)
    options = {"optimizer": "adam", "lr": 0.01, "shuffle": False, "max_steps": 43, "step_time": "1s"}
    result = train(perceptron(), lambda node, _: shards[node], strategy=strategy, network=network, **options)
    assert_same(result.model.state_dict(), weights)
    found = result.summary
    assert (found["rounds"], found["missed_rounds"], found["bytes_sent_per_node"]) == (10, missed, sent / 4)
    assert found["simulated_seconds"] == pytest.approx(43)
    assert found["utilization"] - found["goodput"] == pytest.approx(lost / 4 / 43)


STRATEGIES = {
    "fedavg": farflung.FedAvg(h=4),
    "noloco": farflung.NoLoCo(h=4),
    "qsr": farflung.QSR(h=4, average_m=True),
    "streaming": farflung.StreamingDiLoCo(h=6, fragments=2, delay=2, compress="int4"),
    "sampled": farflung.FedAvg(h=4, participation=0.5),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_resume_a_plan_and_a_report_agree_with_the_run(name, tmp_path):
    strategy = STRATEGIES[name]
    network = failing(SLOW)
    whole = run(strategy, network, schedule_steps=40)
    assert any(whole.summary["missed_rounds"])
    for steps in (13, 24, 40):
        resumed = run(strategy, network, schedule_steps=40, max_steps=steps, out=tmp_path, resume=steps > 13)
    assert_same(resumed.model.state_dict(), whole.model.state_dict(), 0)
    assert figures(resumed) == figures(whole)

    (row,) = farflung.report(tmp_path).rows
    assert {key: row[key] for key in TIMES} == figures(whole, TIMES)
    options = {"max_steps": 40, "step_time": "1s", "optimizer": "adamw", "schedule": "constant"}
    (plan,) = farflung.plan(strategy, model=perceptron(), network=network, **options)
    assert 40 * plan["seconds_per_step"] == pytest.approx(whole.summary["simulated_seconds"])
    assert 40 * plan["bytes_sent_per_node_per_step"] == pytest.approx(whole.summary["bytes_sent_per_node"])


@pytest.mark.parametrize("name", ["noloco", "streaming"])
def test_a_replay_of_the_recorded_members_gives_the_same_weights(name, tmp_path):
    result = run(STRATEGIES[name], failing(SLOW), max_steps=41, out=tmp_path)
    replayed = run(STRATEGIES[name], None, max_steps=41, step_time=None, replay=tmp_path)
    assert_same(replayed.model.state_dict(), result.model.state_dict(), 0)
    assert replayed.summary["missed_rounds"] == result.summary["missed_rounds"]


def test_several_processes_meet_the_same_failures():
    one = run(STRATEGIES["streaming"], failing(SLOW))
    two = run(STRATEGIES["streaming"], failing(SLOW), processes=2)
    assert_same(two.model.state_dict(), one.model.state_dict())
    assert figures(two) == figures(one)


@pytest.mark.parametrize("name", ["fedavg", "streaming"])
def test_failures_that_never_come_change_nothing(name):
    steady = run(STRATEGIES[name], SLOW)
    result = run(STRATEGIES[name], failing(SLOW, between=10**9))
    assert_same(result.model.state_dict(), steady.model.state_dict(), 0)
    for key in ("simulated_seconds", "peak_bytes_per_second", "bytes_sent_per_node"):
        assert result.summary[key] == pytest.approx(steady.summary[key])


def test_lock_step_and_the_event_queue_meet_the_same_failures(tmp_path):
    network = failing(FAST, between=30, away=0.5)
    times = {}
    for name, strategy in {"lock step": farflung.FedAvg(h=1), "queue": farflung.FedBuff(h=1)}.items():
        run(strategy, network, out=tmp_path / name)
        changes = [change for line in timeline_of(tmp_path / name) for change in line["changes"]]
        times[name] = sorted(time for _, state, time in changes if state == "away" and time < 38)
    assert len(times["queue"]) > 2
    assert times["lock step"] == pytest.approx(times["queue"])


def test_a_round_is_taken_again_if_a_member_fails_while_it_sends():
    sites = {"steady": {"nodes": 3, "bandwidth": "10B/s"}, "spot": failing({"nodes": 1}, between=40, away=9000)}
    network = {"sites": sites, "between": {"bandwidth": "10B/s"}}
    failed_at, _ = absences(network, 3)[0]
    assert 1 < failed_at < 1 + 1.5 * ROW / 10
    found = run(farflung.FedAvg(h=1), network, max_steps=1).summary
    assert found["simulated_seconds"] == pytest.approx(failed_at + 4 / 3 * ROW / 10)
    assert (found["missed_rounds"], found["bytes_sent_per_node"]) == ([0, 0, 0, 1], ROW)


def test_the_others_wait_for_the_download_of_a_node_that_returns():
    sites = {"steady": {"nodes": 1}, "spot": failing({"nodes": 1}, between=100, away=1)}
    network = {"sites": sites, "between": {"bandwidth": "1kB/s"}}
    h = int(absences(network, 1)[0][1]) + 1
    found = run(farflung.FedAvg(h=h), network, num_nodes=2, max_steps=h).summary
    assert found["bytes_sent_per_node"] == 2 * ROW / 2  # The weights and the anchor.
    assert found["simulated_seconds"] == pytest.approx(h + 2 * ROW / 1000)


def test_once_all_nodes_have_failed_the_last_goes_on_from_its_checkpoint(tmp_path):
    network = failing({"sites": {"all": {"nodes": 2, "bandwidth": "1000000TB/s"}}}, between=30, away=500)
    failed_at, back_at = max(absences(network, node)[0] for node in range(2))
    steps = int(failed_at) + 1
    assert steps % 8 > 1
    found = run(farflung.FedAvg(h=2), network, num_nodes=2, max_steps=steps, checkpoint_interval=8, out=tmp_path)
    assert found.summary["simulated_seconds"] == pytest.approx(back_at + steps % 8)


def test_sampled_clients_miss_the_rounds_in_which_they_are_down(tmp_path):
    network = failing(FAST, between=25)
    found = run(farflung.FedAvg(h=4, participation=1.0), network).summary
    starts = range(0, 40, 4)
    absent = [absences(network, node) for node in range(4)]
    assert found["missed_rounds"] == [sum(not is_up(each, start, start + 4) for start in starts) for each in absent]


def test_outages_come_on_top_of_failures():
    strategy = farflung.DiLoCo(h=4)
    outages = {0: [2, 3], 1: [3], 2: [3], 3: [3]}
    steady = run(strategy, SLOW, outages=outages)
    result = run(strategy, failing(SLOW, between=10**9), outages=outages)
    assert_same(result.model.state_dict(), steady.model.state_dict(), 0)
    assert result.summary["bytes_sent_per_node"] == steady.summary["bytes_sent_per_node"]
    assert result.summary["missed_rounds"] == [2, 1, 1, 1]


def restarts_by_hand(network, steps, interval):
    """The seconds of a run whose steps take one each, and those of them that were in vain."""
    absent = sorted(itertools.chain(*(absences(network, node) for node in range(4))))
    now = 0.0
    lost = 0.0
    done = 0
    while done < steps:
        gone, back = absent[0]
        if gone >= now + 1:
            now += 1
            done += 1
            continue
        lost += done % interval + max(0.0, gone - now)
        done -= done % interval
        now = max(now, back)
        absent.pop(0)
    return now, lost


@pytest.mark.parametrize(
    ("strategy", "saving"),
    [
        (farflung.DDP(), {"checkpoint_interval": 5}),
        (farflung.DDP(), {"checkpoint_seconds": 4.5}),
        (farflung.DiLoCo(h=4, eager=True), {"checkpoint_epochs": 1, "batch_size": 2}),
    ],
)
def test_a_strategy_that_needs_all_nodes_goes_back_to_its_checkpoint(strategy, saving, tmp_path):
    network = failing(FAST, between=40)
    seconds, lost = restarts_by_hand(network, 40, interval=5)
    assert lost > 5
    result = run(strategy, network, out=tmp_path, **saving)
    assert_same(
        result.model.state_dict(), run(strategy, FAST, batch_size=saving.get("batch_size", 4)).model.state_dict(), 0
    )
    expected = {"simulated_seconds": seconds, "goodput": 40 / seconds, "utilization": (40 + lost) / seconds}
    assert figures(result, expected) == pytest.approx(expected)
    (row,) = farflung.report(tmp_path).rows
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    options = {"max_steps": 40, "step_time": "1s", "steps_per_epoch": 5, **saving}
    (plan,) = farflung.plan(strategy, model=perceptron(), network=network, **options)
    assert 40 * plan["seconds_per_step"] == pytest.approx(seconds)


def test_a_run_that_would_never_end_gets_no_time(tmp_path, capsys):
    network = failing(FAST, between=2)
    assert "simulated_seconds" not in run("ddp", network, out=tmp_path).summary
    assert "Lower checkpoint_seconds" in capsys.readouterr().err
    assert "hardly ever end" in repr(farflung.report(tmp_path))
    with pytest.raises(farflung.BadInputError, match="hardly ever end"):
        farflung.plan("ddp", model=perceptron(), network=network, max_steps=40)
    with pytest.raises(farflung.BadInputError, match="would never end"):
        run("fedavg", failing(FAST, between=0.01))


def test_a_run_that_failures_have_shaped_keeps_its_network(tmp_path, capsys):
    sites = {"a": {"nodes": 2, "bandwidth": "1Gbit"}, "b": {"nodes": 2, "bandwidth": "1Gbit"}}
    network = failing({"sites": sites, "between": {"bandwidth": "1Mbit"}})
    other = copy.deepcopy(network)
    other["sites"]["b"]["latency"] = "1s"  # No link to a server's site changes.
    run("diloco", network, step_time=None, out=tmp_path)
    assert "A step is taken to last 1 s" in capsys.readouterr().err
    for changes in ({"network": other}, {"network": FAST}, {"network": network, "step_time": "2s"}):
        with pytest.raises(farflung.BadInputError, match="that drives it"):
            run("diloco", **changes, out=tmp_path, resume=True, max_steps=50)
        report = farflung.report(tmp_path, **changes)
        assert report.rows[0]["simulated_seconds"] is None
        assert "another network or step time drove that training" in repr(report)


def test_a_run_without_failures_pays_for_those_that_it_is_priced_on(tmp_path):
    network = failing(FAST, between=40)
    run(farflung.DiLoCo(h=4), FAST, out=tmp_path, checkpoint_interval=5)
    report = farflung.report(tmp_path, network=network)
    assert report.rows[0]["simulated_seconds"] == pytest.approx(restarts_by_hand(network, 40, interval=5)[0])
    assert "only if it is trained on this network" in repr(report)


def test_failures_can_begin_at_a_resume_and_be_taken_back(tmp_path):
    network = failing(FAST, between=40)
    strategy = farflung.DiLoCo(h=4)
    options = {"out": tmp_path, "checkpoint_interval": 5, "checkpoint_steps": [10], "schedule_steps": 60}
    run(strategy, FAST, max_steps=10, **options)
    assert any(run(strategy, network, max_steps=60, resume=True, **options).summary["missed_rounds"])
    assert timeline_of(tmp_path)[9]["seconds"] == pytest.approx(restarts_by_hand(network, 10, interval=5)[0])
    run(strategy, FAST, max_steps=20, resume=True, from_step=10, **options)
    assert farflung.report(tmp_path).rows[0]["simulated_seconds"] == pytest.approx(20)


@pytest.mark.parametrize(("name", "goes_on"), [("streaming-in-flight", True), ("fedavg-sampled", True), ("dgc", False)])
def test_a_released_run_goes_on_with_real_failures_and_says_so_once(name, goes_on, tmp_path, monkeypatch, capsys):
    """In a release, failures changed nothing in such a run's folder but its config and its summary."""
    monkeypatch.syspath_prepend(STORED / "inputs")
    folder = shutil.copytree(STORED / "v2" / "runs" / name, tmp_path / name)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    site = failing({"nodes": config["num_nodes"], "bandwidth": "1Gbit"}, between=15)
    config |= {"network": {"sites": {"all": site}}, "step_time": "1s"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (row,) = farflung.report(folder).rows
    assert row["goodput"] < row["utilization"]
    for steps in ("9", "12"):
        assert main(["resume", str(folder), "--trust", "--max-steps", steps, "--processes", "1"]) == 0
    assert capsys.readouterr().err.count("failures now cost this run work") == 1
    summary = read_summary(folder)
    assert ("missed_rounds" in summary) == goes_on
    assert summary["simulated_seconds"] > row["simulated_seconds"]
