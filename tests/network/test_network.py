"""Units, networks and simulated time, against figures worked out by hand."""

import csv
import json
from pathlib import Path

import pytest
import torch
import yaml
from helpers import perceptron, points, read_summary, train

import farflung
from farflung.cli.main import main
from farflung.network.units import parse_rate, parse_seconds

ROW = 8 * (6 * 8 + 8 + 8 * 3 + 3)  # The perceptron's bytes.
SITES = {
    "sites": {
        "lab": {"nodes": 3, "bandwidth": "1MB/s", "latency": "1ms"},
        "home": {"nodes": 1, "up": "1kB/s", "down": "4kB/s", "slowdown": 2},
    },
    "between": {"bandwidth": "10kB/s", "latency": "100ms"},
}


def priced(strategy, **options):
    defaults = {"step_time": "1s", **({} if "network" in options else {"bandwidth": "1kB/s", "latency": "100ms"})}
    return train(perceptron(), points(40), strategy=strategy, **defaults | options).summary


@pytest.mark.parametrize(
    "text", ["100Mbit", "100 mbit", "100Mbit/s", "0.1 Gbps", "100mbps", "100Mb/s", "12.5MB/s", "12.5 MBps", "1e8 bit/s"]
)
def test_rates_as_people_type_them(text):
    assert parse_rate("bandwidth", text) == pytest.approx(12.5e6)


def test_other_units():
    assert parse_rate("bandwidth", "2 MiB/s") == 2**21
    assert [
        parse_seconds("latency", text) for text in ("50ms", "0.3 s", "20µs", "2 minutes", "0", "0ms")
    ] == pytest.approx([0.05, 0.3, 2e-5, 120, 0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--bandwidth 100", "has no unit"),
        ("--bandwidth 100M", "is no rate"),
        ("--bandwidth 100MB", "could be bits or bytes"),
        ("--bandwidth 100mb/s", "could be bits or bytes"),
        ("--bandwidth 100MBPS", "could be bits or bytes"),
        ("--bandwidth 1,5Gbit", "is no rate"),
        ("--bandwidth 0Mbit", "no link is that slow"),
        ("--bandwidth 1Gbit --latency 50", "has no unit"),
        ("--bandwidth 1Gbit --latency 5m", "no length of time"),
        ("--bandwidth 1Gbit --step-time 0s", "more than zero"),
        ("--latency 50ms", "Give bandwidth or network too"),
        ("--network home-brodband", "Did you mean home-broadband?"),
        ("--network missing.yaml", "Cannot read the network file"),
    ],
)
def test_bare_and_ambiguous_quantities_are_refused(arguments, message, refusal):
    assert message in refusal("train", *arguments.split())


def test_a_live_all_reduce_takes_three_half_round_trips_and_shares_the_relay():
    sites = {"lab": {"nodes": 3, "bandwidth": "100kB/s"}, "home": {"nodes": 1}}
    network = {"sites": sites, "between": {"bandwidth": "100kB/s", "latency": "100ms"}, "coordinator": {}}
    model = torch.nn.Linear(99, 20)
    size = 4 * 2000

    def plan(network):
        (row,) = farflung.plan("ddp", model=model, num_nodes=4, network=network, step_time="1s")
        return row["seconds_per_step"] - 1, row["relayed_bytes_per_step"]

    assert plan(network) == pytest.approx((1.5 * size / 100e3 + 0.15, 0))
    network["between"]["relayed"] = True
    network["coordinator"]["bandwidth"] = "10kB/s"
    assert plan(network) == pytest.approx((3 * size / 10e3 + 0.15, 3 * size))


def test_an_all_reduce_costs_its_bytes_and_six_hops():
    summary, stall = priced("ddp"), 1.5 * ROW / 1000 + 6 * 0.1
    assert summary["simulated_seconds"] == pytest.approx(6 * (1 + stall))
    assert summary["waiting_seconds"] == pytest.approx(6 * stall)
    assert summary["utilization"] == pytest.approx(1 / (1 + stall))
    assert summary["peak_bytes_per_second"] == pytest.approx(1.5 * ROW)


@pytest.mark.parametrize(
    ("strategy", "options", "stall"),
    [
        (farflung.DiLoCo(h=3), {"latency": "0"}, 2 * 1.5 * ROW / 1000),
        (farflung.FedAvg(h=6, island_size=2), {}, ROW / 1000 + 0.2),
        (farflung.FedAvg(h=6), {"outages": {1: [1]}}, 4 / 3 * ROW / 1000 + 0.4),
        (farflung.DPSGD(), {}, 6 * (2 * ROW / 1000 + 0.1)),
        (farflung.DPSGD(topology="star"), {}, 6 * (3 * ROW / 1000 + 0.1)),
        (farflung.DeMo(topk=64), {}, 6 * (3 * ROW / 1000 + 0.1)),
        (farflung.DDP(), {"num_nodes": 1}, 0),
    ],
)
def test_each_collective_has_its_own_cost(strategy, options, stall):
    assert priced(strategy, **options)["waiting_seconds"] == pytest.approx(stall, abs=1e-9)


def test_a_message_in_the_background_costs_only_what_compute_does_not_hide():
    def summary(delay):
        return priced(farflung.StreamingDiLoCo(h=5, fragments=1, delay=delay), max_steps=9)

    whole = 1.5 * ROW / 1000 + 0.6
    assert [summary(delay)["waiting_seconds"] for delay in (0, 1, 2)] == pytest.approx([whole, whole - 1, 0], abs=1e-9)
    assert summary(2)["peak_bytes_per_second"] == pytest.approx(summary(0)["peak_bytes_per_second"] / 2)


def test_messages_in_the_background_queue_for_the_link():
    summary = priced(farflung.SPARTA(p=1, delay=2), bandwidth=f"{0.5 * ROW}B/s", latency="0", max_steps=10)
    assert summary["simulated_seconds"] == pytest.approx(1 + 8 * 3)  # The eighth of them arrives in the last step.


def test_a_resumed_run_is_priced_as_the_unbroken_one(tmp_path):
    strategy, options = farflung.SPARTA(p=0.5, delay=2), {"schedule_steps": 9, "checkpoint_interval": 2, "resume": True}
    unbroken = priced(strategy, max_steps=9, out=tmp_path / "a", **options)
    priced(strategy, max_steps=5, out=tmp_path / "b", **options)
    resumed = priced(strategy, max_steps=9, out=tmp_path / "b", from_step=4, **options)
    assert resumed["simulated_seconds"] == unbroken["simulated_seconds"]
    assert (tmp_path / "a" / "traffic.jsonl").read_text() == (tmp_path / "b" / "traffic.jsonl").read_text()


def test_a_run_that_has_lost_its_rounds_is_not_priced(tmp_path, capsys):
    priced("ddp", max_steps=3, out=tmp_path)
    (tmp_path / "traffic.jsonl").unlink()
    assert "simulated_seconds" not in priced("ddp", max_steps=6, out=tmp_path, resume=True)
    assert "cannot be priced" in capsys.readouterr().err


def test_sites_go_by_their_slowest_link_and_node():
    ring = priced(farflung.FedAvg(h=6), network=SITES)
    stall = 1.5 * ROW / 1000 + 1.5 * (2 * 0.001 + 2 * 0.1)
    assert ring["simulated_seconds"] == pytest.approx(6 * 2 + stall)
    assert ring["utilization"] == pytest.approx(6 * 1.25 / (12 + stall))
    assert priced("dpsgd", network=SITES)["simulated_seconds"] == pytest.approx(6 * (2 + 2 * ROW / 1000 + 0.1))
    fast_up = SITES | {"sites": SITES["sites"] | {"home": {"nodes": 1, "down": "4kB/s"}}, "slow_nodes": {0: 3}}
    seconds = priced(farflung.DeMo(topk=64), network=fast_up)["simulated_seconds"]
    assert seconds == pytest.approx(6 * (3 + 3 * ROW / 4000 + 0.1))


def test_a_preset_has_unequal_directions_and_takes_overrides():
    summary = priced("ddp", network="Home Broadband", latency="0")
    assert summary["waiting_seconds"] == pytest.approx(6 * 1.5 * ROW / 2.5e6)


def test_the_step_time_is_measured_unless_it_is_given():
    summary = priced("ddp", step_time=None)
    assert 0 < summary["compute_seconds_per_step"] == pytest.approx(summary["seconds_per_step"] / 4)
    assert summary["simulated_seconds"] - summary["waiting_seconds"] == pytest.approx(
        6 * summary["compute_seconds_per_step"]
    )


def test_a_run_keeps_its_network_file_and_is_priced_anew_without_training(workdir):
    (workdir / "sites.yaml").write_text(yaml.safe_dump(SITES))
    run = ["--model", "mlp", "--max-steps", "4", "--strategy.h", "2", "--step-time", "2", "s", "--val-size", "4"]
    assert main(["train", *run, "--network", "sites.yaml", "--out", "a"]) == 0
    (workdir / "sites.yaml").unlink()
    assert main(["train", "--config", "a/config.yaml", "--out", "b"]) == 0
    assert read_summary(workdir / "b")["simulated_seconds"] == read_summary(workdir / "a")["simulated_seconds"]
    assert main(["resume", "a", "--bandwidth", "1", "Gbps"]) == 0
    assert read_summary(workdir / "a")["waiting_seconds"] == pytest.approx(2 * 1.5 * 4 * 101_770 / 125e6)
    assert json.loads((workdir / "a" / "traffic.jsonl").read_text().splitlines()[0])["format_version"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sites": {"lab": {"nodes": 3, "bandwidth": "1Gbit"}}}, "have 3 nodes, and the run has 4"),
        ({"sites": {"lab": {"nodes": 4}}}, "needs the bandwidth among them"),
        ({"sites": {"lab": {"nodes": 4, "bandwith": "1Gbit"}}}, "Did you mean bandwidth?"),
        ({"between": {"bandwidth": 100}}, "between.bandwidth cannot be '100': it has no unit"),
        ({"between": None, "links": []}, "between must hold lines"),
        ({"links": [{"sites": ["lab", "hom"]}]}, "Did you mean home?"),
        ({"between": {"bandwidth": "1Mbit", "relayed": True}}, "Add a coordinator"),
        ({"slow_nodes": {4: 2}}, "ids run from 0 to 3"),
        ({"format_version": 4}, "its format_version is 4"),
    ],
)
def test_a_bad_network_file_is_refused(change, message, refusal, workdir):
    (workdir / "sites.yaml").write_text(yaml.safe_dump(SITES | change))
    assert message in refusal("train", "--network", "sites.yaml")


def test_the_stored_run_and_sites_of_format_1_are_priced_as_they_were(workdir):
    stored = Path(__file__).parents[1] / "stored" / "v1" / "priced"
    assert main(["report", str(stored / "run"), "--network", str(stored / "sites.yaml"), "--out", "old.html"]) == 0
    (row,) = csv.DictReader((workdir / "old.csv").read_text().splitlines())
    assert float(row["simulated_seconds"]) == pytest.approx(read_summary(stored / "run")["simulated_seconds"])
    assert (workdir / "old-figures" / "classes.svg").exists()
