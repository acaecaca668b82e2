"""The time of asynchronous runs, and jitter and failures, against figures worked out by hand."""

import itertools
import json
import statistics

import pytest
from helpers import perceptron, points, train

import farflung

ROW = 8 * (6 * 8 + 8 + 8 * 3 + 3)  # The perceptron's bytes.
FAST = {"sites": {"all": {"nodes": 4, "bandwidth": "1000000TB/s"}}}
FAILING = FAST | {"failures": {"mean_time_between": "90s", "time_to_return": "10s"}}


def summary(strategy, **options):
    return train(perceptron(), points(40), strategy=strategy, **options).summary


def planned(strategy, network, steps=2000, **options):
    (row,) = farflung.plan(strategy, model=perceptron(), network=network, max_steps=steps, **options)
    return row


@pytest.mark.parametrize(("server", "seconds"), [("1kB/s", 4 * ROW / 1000), ("100kB/s", ROW / 2000)])
def test_messages_share_the_servers_link_and_need_their_own(server, seconds):
    network = {"sites": {"all": {"nodes": 4, "bandwidth": "2kB/s", "latency": "0.3s"}}, "server": {"bandwidth": server}}
    found = summary(farflung.AsyncDiLoCo(h=3), network=network, step_time="0.5s")
    assert found["simulated_seconds"] == pytest.approx(2 * (3 * 0.5 + 2 * seconds + 0.3))
    assert found["utilization"] == found["goodput"] == pytest.approx(3 / found["simulated_seconds"])
    assert found["bytes_sent_per_node"] == found["bytes_received_per_node"] == 2 * ROW


def test_sampled_clients_share_a_given_server_link():
    network, sampled = FAST | {"server": {"bandwidth": "1kB/s"}}, farflung.FedAvg(h=3, participation=0.5)
    assert summary(sampled, network=network, step_time="1s")["simulated_seconds"] == pytest.approx(6 + 8 * ROW / 1000)


def test_the_servers_site_sets_the_latency():
    sites = {"near": {"nodes": 3, "bandwidth": "1000000TB/s"}, "far": {"nodes": 1}}
    network = {"sites": sites, "between": {"bandwidth": "1000000TB/s", "latency": "2s"}}
    for site, steps in (("near", [30, 30, 30, 10]), ("far", [17, 17, 17, 49])):
        found = summary(farflung.FedBuff(h=1), network=network | {"server": {"site": site}}, max_steps=25)
        assert found["node_steps"] == steps


def test_without_a_step_time_nothing_is_measured():
    found = summary(farflung.FedBuff(h=100))
    assert (found["simulated_seconds"], found["network"].split()[0]) == (6, "cross-region")


def test_a_grace_period_gathers_the_nodes_that_nearly_tie():
    network = FAST | {"slow_nodes": {3: 1.1}}
    apart, together = (summary(farflung.FedBuff(h=2, grace=grace), network=network, max_steps=8) for grace in (0, 5))
    assert (together["syncs"], together["simulated_seconds"]) == (4, pytest.approx(8.8))
    assert apart["syncs"] > 4


def test_a_learner_that_never_waits_is_always_busy():
    found = summary(farflung.DecoupledDiLoCo(h=2), bandwidth="1kB/s", latency="1s", max_steps=40)
    assert found["simulated_seconds"] == 40
    assert 0 < found["bytes_sent_per_node"] < 20 * ROW / 3  # Slow links stretch its rounds.


def test_failures_cost_what_their_rates_say():
    """A node is up 90% of the time. For DDP, all four must be, and a failed node in FedBuff loses half a round."""
    assert planned("ddp", FAILING, 20_000, checkpoint_interval=1)["utilization"] == pytest.approx(0.9**4, abs=0.02)
    assert planned("decoupled-diloco", FAILING, 10_000)["utilization"] == pytest.approx(0.9, abs=0.02)
    found = summary(farflung.FedBuff(h=20), network=FAILING, max_steps=1000, log_interval=1000)
    assert 1 - found["goodput"] / found["utilization"] == pytest.approx(10 / 90, abs=0.03)


def test_jitter_costs_less_the_rarer_the_syncs():
    network = FAST | {"jitter": 0.3}
    ddp, diloco, fedbuff = (planned(name, network)["seconds_per_step"] for name in ("ddp", "diloco", "fedbuff"))
    assert ddp == pytest.approx(1.32, abs=0.02)  # The mean of the greatest of four such times.
    assert diloco == pytest.approx(1 + 1.03 * 0.3 / 32**0.5, abs=0.015)
    assert fedbuff == pytest.approx(1, abs=0.01)


def test_a_sample_of_the_nodes_plans_a_large_run():
    network = {"sites": {"all": {"nodes": 4000, "bandwidth": "1MB/s"}}}
    row = planned({"name": "async-diloco", "h": 10}, network, num_nodes=4000)
    assert row["seconds_per_step"] == pytest.approx(1 + 2 * 4000 * ROW / 1e6 / 10)
    assert row["bytes_sent_per_node_per_step"] == pytest.approx(ROW / 10)
    assert row["least_bytes_per_second"] == pytest.approx(2 * 4000 * ROW / (10 / 9))


def test_compare_sets_them_beside_lock_step(tmp_path):
    network = FAILING | {"slow_nodes": {3: 4}}
    options = {"model": perceptron(), "train_data": points(40), "val_data": points(8), "progress": False}
    strategies = farflung.DiLoCo(h=4), farflung.AsyncDiLoCo(h=4)
    comparison = farflung.compare(*strategies, network=network, max_steps=100, out=tmp_path, **options)
    lock_step, ours = comparison.rows
    assert lock_step["simulated_seconds"] == pytest.approx(
        100 * planned(strategies[0], network, 100)["seconds_per_step"]
    )
    assert ours["simulated_seconds"] < lock_step["simulated_seconds"] < 400  # It goes on without the slow node.
    assert lock_step["goodput"] < 0.5 < ours["goodput"] < ours["utilization"]
    assert "goodput" in repr(comparison)
    assert "timeline" in (tmp_path / "report.html").read_text()
    assert "Who took part" in (tmp_path / "report.html").read_text()

    (timeline,) = tmp_path.glob("async-diloco*/timeline.jsonl")
    _, *lines = map(json.loads, timeline.read_text().splitlines())
    changes = [change for line in lines for change in line["changes"] if change[0] == 0]
    away = [back[2] - gone[2] for gone, back in itertools.pairwise(changes) if gone[1] == "away"]
    assert statistics.fmean(away) == pytest.approx(10)

    assert farflung.report(tmp_path).rows[0]["simulated_seconds"] == ours["simulated_seconds"]
    elsewhere = farflung.report(tmp_path, network="home-broadband")
    assert [row["simulated_seconds"] is None for row in elsewhere.rows] == [True, True]
    assert "another network or step time drove that training" in repr(elsewhere)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jitter": -1}, "jitter"),
        ({"failures": {"mean_time_between": "1h"}}, "time_to_return is missing"),
        ({"failures": {"mean_time_between": 5, "time_to_return": "1s"}}, "has no unit"),
        ({"failures": {"mean_time_between": "0", "time_to_return": "1s"}}, "For no failures, leave it out"),
        ({"failures": {"mtbf": "1h"}}, "has no key 'mtbf'"),
        ({"server": {"site": "al"}}, "no site. Did you mean"),
    ],
)
def test_a_bad_network_file_is_refused(change, message):
    with pytest.raises(farflung.BadInputError, match=message):
        summary("fedbuff", network=FAST | change)


def test_nodes_that_never_get_to_work_end_the_run():
    network = {"sites": {"all": {"nodes": 4, "bandwidth": "1B/s"}}}
    with pytest.raises(farflung.RunFailedError, match="would never end"):
        summary("fedbuff", network=network | {"failures": {"mean_time_between": "1s", "time_to_return": "1s"}})
