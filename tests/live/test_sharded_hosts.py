"""Hosts of two processes each, over which a node's weights are sharded."""

import functools
import itertools
import os
import signal
import time

import pytest
import resuming
from children import on_ranks, started_ranks
from helpers import points, read_metrics, seeded
from live_runs import TOKEN, Cluster, at_point, dawdle, until
from own_syncs import TwoSyncs
from torch import nn

import farflung
from farflung.cli.main import main
from farflung.runfolder.members import read_members

pytestmark = pytest.mark.slow

STRATEGY = farflung.MuLoCo(h=3, fragments=2, delay=1, compress="int2")
SHARDING = {"devices_per_node": 2, "sharding": "weights"}


def run(out=None, **options):
    """The model has no dropout, which would draw other masks for a device's share of the batch."""
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 9, False), nn.BatchNorm1d(9), nn.Linear(9, 7), nn.Linear(7, 3)))
    usual = {"model": model, "strategy": STRATEGY, "num_nodes": 2, "val_data": points(8), "max_steps": 31}
    return resuming.run(out, **usual | options)


def test_a_host_that_loses_one_rank_leaves_as_one_and_returns_with_an_empty_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FARFLUNG_RUN_TOKEN", TOKEN)

    def host(node, name, join, dies, rank):
        steps = []

        def callback(info):
            steps.append(info.step)
            if info.step == 14 and not (tmp_path / "go on").exists():
                (tmp_path / "at the gate").touch()
                until((tmp_path / "go on").exists)
            if name == "returned" and info.step:
                (tmp_path / "awaited").unlink(missing_ok=True)
            dawdle(tmp_path / "awaited")

        if dies and rank == 1:
            at_point("mid-collective", lambda: len(steps) >= 6 and os.kill(os.getpid(), signal.SIGKILL))
        return run(tmp_path / name, join=join, nodes=node, callback=callback, **SHARDING)

    with Cluster(tmp_path) as cluster:
        cluster.coordinator("--heartbeat-timeout 3 --fill-time 60")

        def start(node, name, dies=False):
            return cluster.enter_context(started_ranks(functools.partial(host, node, name, cluster.address, dies)))

        steady = start(0, "steady")
        survivor, killed = start(1, "victim", dies=True)
        assert killed.outcome() == signal.SIGKILL
        assert "connection to a peer was lost" in str(survivor.outcome())
        until((tmp_path / "at the gate").exists)
        returned = start(1, "returned")
        cluster.hears("coordinator", "node 1 has joined", 2)
        (tmp_path / "awaited").touch()
        (tmp_path / "go on").touch()
        results = [rank.outcome() for rank in (*steady, *returned)]

    for result in results:
        resuming.assert_same_run(result, results[0])
    log = read_members(tmp_path / "returned")
    assert [change.nodes for change in log.changes] == [[0, 1], [0], [0, 1]]
    assert [entry.nodes for entry in log.entries] == [[1]]
    resuming.assert_same_run(run(replay=tmp_path / "steady"), results[0], 1e-9)


def test_an_interrupted_host_takes_its_leave_before_its_workers_are_ended(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.coordinator("--heartbeat-timeout 60 --fill-time 1")
        words = (
            f"train --model mlp --num-nodes 2 --nodes 0 --join {cluster.address} --devices-per-node 2 "
            f"--sharding weights --max-steps 100000 --strategy.h 2 --log-interval 1 --val-size 8 --out {tmp_path}/host"
        )
        host = cluster.start("host", lambda: main(words.split()))
        until(lambda: (tmp_path / "host" / "metrics.jsonl").exists() and len(read_metrics(tmp_path / "host")) > 4)
        os.kill(host.pid, signal.SIGINT)
        assert host.outcome() == 130
        cluster.hears("coordinator", "has left")
        assert "silent" not in cluster.said("coordinator")


def test_a_sharded_host_that_saved_in_mid_step_goes_on_with_one_device(tmp_path, monkeypatch):
    monkeypatch.setenv("FARFLUNG_RUN_TOKEN", TOKEN)
    options = {"strategy": TwoSyncs(), "max_steps": 8}

    def host(join, coordinator_id, rank):
        rounds = itertools.count()

        def lose_the_coordinator():
            if next(rounds) == 2:  # After the opening, and the two rounds of step 3.
                os.kill(coordinator_id, signal.SIGKILL)
                time.sleep(2.5)

        if rank == 0:
            at_point("after confirming", lose_the_coordinator)
        return run(tmp_path / "run", join=join, nodes=[0, 1], timeout=5, **options, **SHARDING)

    with Cluster(tmp_path) as cluster:
        coordinator = cluster.coordinator("--heartbeat-timeout 2")
        for outcome in on_ranks(functools.partial(host, cluster.address, coordinator.pid)):
            assert "Gave up" in str(outcome)
        assert resuming.kept(tmp_path / "run") == [6]
        cluster.coordinator()
        again = {"join": cluster.address, "nodes": [0, 1], "devices_per_node": 1}
        result = cluster.start("host", functools.partial(run, tmp_path / "run", **options, **again)).outcome()
    resuming.assert_same_run(result, run(**options), 1e-10)
