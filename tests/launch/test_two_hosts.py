"""Two hosts made of network namespaces, each with its own folder and its own torchrun.

One launch serves the tests of torchrun: an unbroken run, a run whose worker is killed, and a run whose link is cut.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch
from children import PATIENCE, TORCHRUN, Child
from helpers import assert_same, perceptron, read_summary
from resuming import kept, rows, run
from safetensors.torch import load_file

import farflung

pytestmark = [pytest.mark.slow, pytest.mark.root]

ADDRESSES = ["10.77.0.1", "10.77.0.2"]

SCRIPT = """
import os
import subprocess
from pathlib import Path

from resuming import run, signal_at

import farflung

second_host, first_try = Path.cwd().name == "host1", not Path("whole").exists()


def kill(info):
    with open("steps", "a") as file:
        print(info.step, file=file)
    if second_host and first_try:
        signal_at(9)(info)


def cut(info):
    if second_host and info.step == 9:
        subprocess.run(["ip", "link", "set", "wire", "down"], check=True)


if first_try:
    run("whole")
run("killed", checkpoint_interval=7, callback=kill)
try:
    run("cut", checkpoint_interval=7, callback=cut, timeout=5)
except farflung.RunFailedError as error:
    Path("draft").write_text(str(error))
    os.rename("draft", "error")
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@contextlib.contextmanager
def linked_namespaces():
    """Two namespaces with a cable between them, and no route to anything else."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    names = [f"farflung-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as exits:
        try:
            for name in names:
                ip(f"netns add {name}")
                exits.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


@contextlib.contextmanager
def torchrun(namespace, folder, arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with (folder / "log").open("w") as log:
        command = ["ip", "netns", "exec", namespace, TORCHRUN, *arguments]
        agent = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield agent
    finally:
        if agent.poll() is None:
            for process in [agent, *agent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        agent.wait()


def rendezvous(host):
    return [f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}"]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    folders = [root / "host0", root / "host1"]
    with linked_namespaces() as names, contextlib.ExitStack() as exits:
        agents = []
        for host, folder in enumerate(folders):
            folder.mkdir()
            (folder / "script.py").write_text(SCRIPT)
            arguments = ["--nnodes=2", "--max-restarts=1", *rendezvous(host), "script.py"]
            agents.append(exits.enter_context(torchrun(names[host], folder, arguments)))
        deadline = time.monotonic() + PATIENCE
        while not all((folder / "error").exists() for folder in folders):
            if time.monotonic() > deadline or all(agent.poll() is not None for agent in agents):
                pytest.fail("\n".join((folder / "log").read_text() for folder in folders))
            time.sleep(0.1)
    return folders


@pytest.mark.parametrize("name", ["whole", "killed"])
def test_both_hosts_get_the_simulators_weights(hosts, name):
    expected = run()
    for host in hosts:
        assert_same(load_file(host / name / "model.safetensors"), dict(expected.model.state_dict()))
        summary = read_summary(host / name)
        assert (summary["processes"], summary["bytes_sent_per_node"]) == (2, expected.summary["bytes_sent_per_node"])
        assert [row["step"] for row in rows(host / name)] == list(range(1, 21))


def test_the_restart_goes_on_from_the_checkpoint_bit_for_bit(hosts):
    assert list(map(int, (hosts[1] / "steps").read_text().split())) == [*range(1, 10), *range(8, 21)]
    assert_same(*(load_file(hosts[1] / name / "model.safetensors") for name in ("killed", "whole")), 0)


def test_a_cut_link_is_a_clear_error_on_both_hosts(hosts):
    for host in hosts:
        assert "A peer was silent for 5 s. Check the hosts and their link" in (host / "error").read_text()
        assert kept(host / "cut") == [7]


def with_own_default_group(namespace, rank):
    """Makes torch's default group as a script does, at an address that no variable names. Then it trains."""
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"  # This group stands in for NCCL's, which finds its interface alone.
    torch.distributed.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"]

    model = perceptron()
    farflung.wrap(model, torch.optim.SGD(model.parameters(), 0.1), timeout=20)
    summary = run(max_steps=5, timeout=20).summary
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    return summary["processes"], total.item(), os.environ.get("GLOO_SOCKET_IFNAME")


def test_the_interface_is_found_beside_a_scripts_own_default_group():
    with (
        linked_namespaces() as names,
        Child(lambda: with_own_default_group(names[0], 0)) as first,
        Child(lambda: with_own_default_group(names[1], 1)) as second,
    ):
        assert [first.outcome(), second.outcome()] == [(2, 2.0, None)] * 2
