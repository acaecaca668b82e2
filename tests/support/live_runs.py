"""A coordinator and hosts as real processes, on loopback or in network namespaces, with faults at named points."""

import contextlib
import ctypes
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

from children import PATIENCE, Child, free_port

from farflung.cli.main import main
from farflung.comm.live.group import Group
from farflung.comm.live.host import Host
from farflung.comm.live.link import Link
from farflung.comm.live.links import Links
from farflung.rounds import live

TOKEN = "a secret of the tests"
POINTS = {
    "before connecting": (Links, "connect"),
    "mid-collective": (Group, "swap"),
    "before the vote": (Links, "end"),
    "after the vote": (Host, "_verdict"),
    "sending the state": (live, "send_tree"),
    "mid-heal": (Link, "receive_into"),
}


def at_point(name, action):
    """From now on, this process calls `action` whenever it gets there. Only a joiner is ever in mid-heal."""
    owner, attribute = POINTS[name]
    original = getattr(owner, attribute)

    def reaching(*arguments, **keywords):
        if name != "mid-heal" or sys._getframe(1).f_code.co_name == "receive_tree":
            action()
        return original(*arguments, **keywords)

    setattr(owner, attribute, reaching)


def until(condition, seconds=PATIENCE / 2):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The run hangs."
        time.sleep(0.01)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@contextlib.contextmanager
def namespaces(count):
    """That many on one switch, with the addresses 10.78.0.1 and up, and no route to anything else."""
    hub, *names = (f"farflung-{secrets.token_hex(4)}" for _ in range(count + 1))
    with contextlib.ExitStack() as exits:
        for name in (hub, *names):
            ip(f"netns add {name}")
            exits.callback(ip, f"netns delete {name}")
        ip(f"-n {hub} link add switch up type bridge")
        for number, name in enumerate(names):
            ip(f"-n {hub} link add port{number} up master switch type veth peer name wire netns {name}")
            for command in (f"address add 10.78.0.{number + 1}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


class Cluster(contextlib.ExitStack):
    """Each process prints to a file in `folder`. Of the `namespaces`, the coordinator has the last."""

    def __init__(self, folder, namespaces=None):
        super().__init__()
        self.folder, self._namespaces = Path(folder), namespaces
        self.address = f"10.78.0.{len(namespaces)}:29510" if namespaces else f"127.0.0.1:{free_port()}"

    def coordinator(self, options=""):
        before, words = (
            self.said("coordinator").count("Listening"),
            f"coordinator --bind {self.address} {options}".split(),
        )
        child = self.start("coordinator", lambda: main(words), -1)
        until(lambda: self.said("coordinator").count("Listening") > before)
        return child

    def start(self, name, function, place=0, token=TOKEN):
        log, namespace = self.folder / f"{name}.log", self._namespaces and self._namespaces[place]

        def run():
            if namespace:
                assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0) == 0
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
            return function()

        return self.enter_context(Child(run, {"FARFLUNG_RUN_TOKEN": token}))

    def said(self, name):
        return path.read_text() if (path := self.folder / f"{name}.log").exists() else ""

    def hears(self, name, words, times=1):
        until(lambda: self.said(name).count(words) >= times)

    @contextlib.contextmanager
    def parted(self, some, others):
        """Inside it, packets between these places vanish."""
        pairs = [pair for one in some for other in others for pair in ((one, other), (other, one))]

        def change(how):
            for here, there in pairs:
                ip(f"-n {self._namespaces[here]} neighbour {how.format(f'10.78.0.{there + 1}')} dev wire")

        change("replace {} lladdr 02:00:00:00:00:01")
        try:
            yield
        finally:
            change("delete {}")
