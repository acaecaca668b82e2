"""Runs under torchrun. Most tests set its variables on forked processes, which is much cheaper than starting it."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from children import PATIENCE, TORCHRUN, free_port, on_ranks, started_ranks
from helpers import assert_same, perceptron, points, read_summary, shards_of, train_nodes
from own_loop import STRATEGIES, own_loop, rate, start
from resuming import assert_same_run, checkpoint, files, kept, network, rows, run, signal_at
from safetensors.torch import load_file
from torch import nn

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulated():
    return run()


@pytest.fixture
def hosts(tmp_path):
    """The run folders of two hosts that share no disk."""
    return [tmp_path / "here", tmp_path / "there"]


def steps(folder):
    return [row["step"] for row in rows(folder)]


def break_off(hosts, agent=None, at=9):
    """Process 1 is killed after step `at`. Checkpoints are saved every 4 steps."""
    outcomes = on_ranks(
        lambda rank: run(hosts[rank], checkpoint_interval=4, callback=signal_at(at) if rank else None), agent=agent
    )
    assert outcomes[1] == signal.SIGKILL
    assert isinstance(outcomes[0], farflung.RunFailedError)
    assert "connection to a peer was lost" in str(outcomes[0])


def continued(folders, agent=None, **options):
    """Each process's result, and the first step that it took."""

    def train(rank):
        taken = []
        return run(folders[rank], callback=lambda info: taken.append(info.step), **options), taken[0]

    outcomes = on_ranks(train, len(folders), agent)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def assert_continues(folders, expected, first_step, agent=None, **options):
    for folder, (result, first) in zip(folders, continued(folders, agent, **options), strict=True):
        assert first == first_step
        assert_same_run(result, expected, 1e-10)
        assert steps(folder) == list(range(1, 21))


def test_each_host_saves_only_its_own_nodes(hosts, simulated):
    assert_continues(hosts, simulated, 1, backend="gloo")
    parts = [[path.stem for path in checkpoint(host, 20).glob("nodes-*.safetensors")] for host in hosts]
    assert parts == [["nodes-00000-00001"], ["nodes-00002-00003"]]
    with pytest.raises(farflung.BadInputError, match=r"nodes-00002-00003.* is missing; if another host wrote it"):
        run(hosts[0], resume=True)


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 0, 0)], ids=["same ranks", "swapped ranks", "a third process"])
def test_a_restart_resumes_its_own_folders(hosts, simulated, order):
    break_off(hosts, "agent")
    assert_continues([hosts[host] for host in order], simulated, 9, "agent")


def test_a_restart_on_a_shared_disk(tmp_path, simulated):
    break_off([tmp_path] * 2, "agent")
    assert_continues([tmp_path] * 2, simulated, 9, "agent")


def test_a_restart_before_the_first_checkpoint_starts_again(hosts, simulated):
    break_off(hosts, "agent", at=2)
    assert_continues(hosts, simulated, 1, "agent")


@pytest.mark.parametrize(("at", "lost", "first_step"), [(9, 8, 5), (5, 4, 1)])
def test_a_checkpoint_that_one_host_did_not_finish_is_passed_over(hosts, simulated, at, lost, first_step):
    break_off(hosts, "agent", at)
    checkpoint(hosts[1], lost).rename(hosts[1] / "checkpoints" / f".step-{lost:08}.partial")
    assert_continues(hosts, simulated, first_step, "agent")


def test_damage_on_one_host_takes_all_back(hosts, simulated):
    break_off(hosts)
    (checkpoint(hosts[1], 8) / "nodes-00002-00003.safetensors").write_bytes(b"")
    assert_continues(hosts, simulated, 5, resume=True)


def test_a_restart_does_not_adopt_an_older_run(hosts):
    break_off(hosts, "yesterday")
    before = [files(host) for host in hosts]
    for _attempt in range(2):
        with pytest.raises(farflung.BadInputError, match="already holds a run"):
            continued(hosts, "today")
    assert [files(host) for host in hosts] == before


def test_a_script_cannot_train_twice_into_one_folder(tmp_path):
    (error,) = on_ranks(lambda rank: [run(tmp_path), run(tmp_path)], size=1, agent="agent")
    assert "already holds a run" in str(error)


def test_a_restart_does_not_go_back_to_from_step_again(tmp_path, simulated):
    options = {"checkpoint_steps": [4, 12], "resume": True}
    run(tmp_path, **options)
    outcomes = on_ranks(lambda rank: run(tmp_path, from_step=4, callback=signal_at(13), **options), 1, "agent")
    assert outcomes == [signal.SIGKILL]
    assert_continues([tmp_path], simulated, 13, "agent", from_step=4, **options)


def test_a_signal_to_one_process_saves_on_all_hosts(hosts):
    def train(rank):
        return run(hosts[rank], max_steps=1000, callback=signal_at(3, signal.SIGTERM) if rank else None)

    assert [isinstance(outcome, KeyboardInterrupt) for outcome in on_ranks(train)] == [True, True]
    assert kept(hosts[0]) == kept(hosts[1]) == steps(hosts[0])[-1:]


def test_one_host_whose_clock_runs_fast_makes_all_save(hosts):
    def train(rank):
        real = time.monotonic

        def jump(info):
            if rank == 1 and info.step == 3:
                time.monotonic = lambda: real() + 700

        return run(hosts[rank], max_steps=250, callback=jump)

    on_ranks(train)
    assert kept(hosts[0]) == kept(hosts[1])
    assert len(kept(hosts[0])) == 2


@pytest.mark.parametrize("strategy", ["ddp", "diloco"])
def test_a_silent_peer_is_an_error(strategy):
    def train(rank):
        return run(strategy=strategy, timeout=3, callback=signal_at(3, signal.SIGSTOP) if rank else None)

    with started_ranks(train) as (waiting, _):
        error = waiting.outcome()
    assert isinstance(error, farflung.RunFailedError)
    assert "A peer was silent for 3 s" in str(error)


def test_a_peer_that_never_joins_is_an_error():
    error, _ = on_ranks(lambda rank: None if rank else run(timeout=1))
    assert isinstance(error, farflung.RunFailedError)
    assert "raise the timeout" in str(error)


def with_relu():
    model = network()
    model[2] = nn.ReLU()
    return model


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "lr is 0.003 in process 0 but 0.5 in process 1"),
        ({"strategy": farflung.DiLoCo(h=4)}, "strategy.h is 5 in process 0 but 4"),
        ({"model": with_relu()}, "layer 2 is 'Tanh()' in process 0 but 'ReLU()'"),
        ({"train_data": points(45)}, "size of the training data is 44"),
        ({"train_data": points(44, seed=1)}, "checksum of the training data"),
        ({"val_data": points(4)}, "validation data"),
        ({"train_data": points(2)}, "too few"),
    ],
)
def test_hosts_that_disagree_are_refused_with_the_difference(hosts, change, named):
    for error in on_ranks(lambda rank: run(hosts[rank], **(change if rank else {}))):
        assert isinstance(error, farflung.BadInputError)
        assert named in str(error)
    assert not any(host.exists() for host in hosts)


def test_hosts_compare_samples_of_data_that_is_not_one_tensor():
    for error in on_ranks(lambda rank: run(train_data=list(points(44, seed=rank)))):
        assert "checksum of the training data" in str(error)


def test_all_hosts_start_from_the_first_ones_weights(simulated):
    def train(rank):
        model = network()
        model[0].weight.data += rank
        return run(model=model)

    assert_same_run(on_ranks(train)[1], simulated, 1e-10)


def test_the_command_resumes_between_a_cluster_and_one_process(workdir):
    train = "train --model mlp --strategy.h 3 --num-nodes 2 --dtype float64 --device cpu --schedule-steps 8"
    assert main(f"{train} --max-steps 8 --out whole".split()) == 0
    assert on_ranks(lambda rank: main(f"{train} --max-steps 2 --backend gloo --out run".split())) == [0, 0]
    assert on_ranks(lambda rank: main(["resume", "run", "--max-steps", "4"])) == [0, 0]
    assert "backend: gloo" in Path("run/config.yaml").read_text()
    assert main(["resume", "run", "--max-steps", "8"]) == 0
    assert read_summary(workdir / "run")["processes"] == 1
    assert_same(load_file("run/model.safetensors"), load_file("whole/model.safetensors"))


@pytest.fixture(scope="module")
def own_loops(tmp_path_factory):
    """What the two processes of `own_loop.py` found under the real torchrun."""
    folder = tmp_path_factory.mktemp("own-loop")
    layout = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [TORCHRUN, *layout, Path(__file__).parents[1] / "support" / "own_loop.py", folder]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=environment)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"found-{node}.pt") for node in range(2)]


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_wrapped_loop_equals_train(own_loops, name):
    options = {"strategy": STRATEGIES[name], "lr": 0.05, "schedule": rate, "clip_norm": 0.5}
    result, nodes = train_nodes(perceptron(), shards_of(2), **options)
    for found, weights in zip(own_loops, nodes, strict=True):
        whole = found[name]["whole"]
        assert_same(whole["weights"], weights)
        assert_same(whole["consensus"], dict(result.model.state_dict()))
        assert whole["traffic"] == [result.summary["syncs"], result.summary["bytes_sent_per_node"]]


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("order", ["model loaded before wrap", "model loaded after wrap"])
def test_a_wrapped_loop_resumes_in_mid_round(own_loops, name, order):
    for found in own_loops:
        assert_same(found[name][order], found[name]["whole"], 0)


def test_without_torchrun_a_wrapped_loop_is_one_node():
    found = own_loop(*start(perceptron(), STRATEGIES["diloco"]), range(6))
    options = {"strategy": STRATEGIES["diloco"], "lr": 0.05, "schedule": rate, "clip_norm": 0.5}
    assert_same(found["weights"], train_nodes(perceptron(), shards_of(1), **options)[1][0])
    assert found["traffic"] == [0, 0]


def test_wrap_refuses_the_state_of_another_strategy_and_a_foreign_optimizer():
    _, optimizer, _ = start(perceptron(), farflung.DiLoCo(h=2))
    with pytest.raises(farflung.BadInputError, match="same strategy and layout"):
        optimizer.load_state_dict(start(perceptron(), farflung.DiLoCo(h=3))[1].state_dict())
    with pytest.raises(farflung.BadInputError, match="not the model's parameters"):
        farflung.wrap(perceptron(), torch.optim.SGD(perceptron().parameters()))


@pytest.mark.parametrize("val_interval", [5, 10_000])
def test_one_processs_callback_ends_the_run_on_all(val_interval):
    def train(rank):
        def callback(info):
            info.log("rank", rank)
            if info.step == 3:
                info.consensus()
            if info.step == 5 and rank == 1:
                info.stop()

        return run(callback=callback, val_data=points(8), val_interval=val_interval, max_steps=5_000).summary["steps"]

    first, second = on_ranks(train)
    assert first == second
    assert first == 5 if val_interval == 5 else 5 <= first < 300


def test_a_consensus_that_only_one_process_asks_for_is_an_error():
    def train(rank):
        return run(callback=lambda info: info.consensus() if rank == 0 and info.step == 20 else None, timeout=6)

    assert "Only some processes called info.consensus()" in str(on_ranks(train)[0])
