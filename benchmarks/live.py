"""Live runs with each host in a network namespace. Needs root, iproute2 and nftables.

    python benchmarks/live.py faults [--count 200]   random faults on 4 hosts, and each run's replay; also --relayed
    python benchmarks/live.py pace                   one of 4 hosts is killed every 30 s, beside torchrun --max-restarts
    python benchmarks/live.py cost                   no faults and rounds of one second, beside torchrun

The heartbeat timeout is 2 s throughout. Steps sleep, since the hosts share the machine's cores.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import psutil
import resuming
import torch
from children import TORCHRUN
from helpers import points
from live_runs import POINTS, Cluster, at_point, namespaces, until

import farflung
from farflung.comm.live.messages import OWN_STATE
from farflung.rounds.live import Live
from farflung.runfolder.checksums import checksum

HOSTS, COORDINATOR = 4, "--heartbeat-timeout 2 --grace-period 3 --min-hosts 2"
OUTER = {"outer_lr": 0.7, "outer_momentum": 0.9}
STRATEGIES = [
    farflung.DiLoCo(h=4, **OUTER),
    farflung.StreamingDiLoCo(h=4, fragments=2, delay=1, compress="int4", **OUTER),
    farflung.FedAvg(h=4),
    farflung.NoLoCo(h=4),
    farflung.SparseLoCo(h=4, density=0.3),
    farflung.DiLoCo(h=4, eager=True, **OUTER),
    farflung.PowerSGD(rank=1, min_compression_rate=1),
    farflung.SPARTA(p=0.2, delay=2),
    farflung.DPSGD(),
]
FAULTS = ["kill", "kill, empty disk", "freeze", "cut", "split", "kill the coordinator"]
STEPS_PER_FAULT = 300


def note_commits(path):
    """Each line has the time, the last round of a step, its view, and what the hosts must agree on after that step."""
    update = Live.update
    noted = [None]

    def noting(self, *arguments):
        update(self, *arguments)
        version = self.version
        if version != noted[0] and not version.id.startswith(OWN_STATE):
            noted[0] = version
            shared = [vars(stage.shared) for stage in self._pipeline.named_stages.values()]
            weights = self._ctx.params if self._nodes.identical else None
            state = checksum([[each.get("anchor"), each.get("q")] for each in shared] + [weights])
            with path.open("a") as file:
                print(json.dumps([time.time(), version.position, version.id, self.step, state]), file=file)

    Live.update = noting


def commits(folder, host):
    path = folder / f"commits{host}"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def faulty_host(folder, join, host, options):
    """An order in a file makes it stop itself at a named point. The benchmark then does the harm."""

    def stop_if_ordered(point):
        with contextlib.suppress(FileNotFoundError):
            (folder / f"order{host} {point}").unlink()
            os.kill(os.getpid(), signal.SIGSTOP)

    for point in POINTS:
        at_point(point, functools.partial(stop_if_ordered, point))
    note_commits(folder / f"commits{host}")
    pace = lambda _: (folder / "hurry").exists() or time.sleep(0.05)  # noqa: E731
    return resuming.run(folder / f"host{host}", join=join, nodes=host, callback=pace, checkpoint_seconds=3, **options)


class FaultyRun:
    def __init__(self, cluster, options, draws):
        self.cluster, self.folder, self.options, self.draws = cluster, cluster.folder, options, draws
        self.coordinator = cluster.coordinator(f"{COORDINATOR} --fill-time 20")
        self.hosts = list(map(self.start, range(HOSTS)))
        self.recoveries = []

    def start(self, host):
        function = functools.partial(faulty_host, self.folder, self.cluster.address, host, self.options)
        return self.cluster.start(f"host{host}", function, host)

    def restart(self, host, empty):
        self.hosts[host].__exit__()
        if empty:
            (self.folder / f"host{host}").rename(tempfile.mkdtemp(dir=self.folder))
        self.hosts[host] = self.start(host)

    def next_commit(self, hosts):
        now = time.time()
        until(lambda: all(commits(self.folder, host)[-1:] > [[now]] for host in hosts), 90)

    def stopped(self):
        states = [psutil.Process(host.pid).status() for host in self.hosts]
        return states.index(psutil.STATUS_STOPPED) if psutil.STATUS_STOPPED in states else None

    def strike(self):
        draws, everyone = self.draws, [*range(HOSTS)]
        self.next_commit(everyone)
        catches_up = not isinstance(self.options["strategy"], farflung.NoLoCo | farflung.DPSGD)
        fault = draws.choice(FAULTS)
        point = draws.choice([None, None, *(each for each in POINTS if catches_up or each != "catching up")])
        victim = draws.randrange(HOSTS)
        if point:
            suspects = everyone if point == "sending the state" else [victim]  # Any member may be the donor.
            orders = [self.folder / f"order{host} {point}" for host in suspects]
            for order in orders:
                order.touch()
            if point in ("mid-heal", "catching up", "sending the state"):  # Somebody must join for that.
                self.restart(victim, empty=True)
            until(lambda: self.stopped() is not None, 90)
            victim = self.stopped()
            for order in orders:
                order.unlink(missing_ok=True)
        else:
            time.sleep(draws.random() / 4)
        others, pid = [host for host in everyone if host != victim], self.hosts[victim].pid
        if fault == "kill the coordinator":
            self.coordinator.__exit__()
            os.kill(pid, signal.SIGCONT)
            time.sleep(3 * draws.random())
            self.coordinator = self.cluster.coordinator(f"{COORDINATOR} --fill-time 20")
        elif fault.startswith("kill"):
            os.kill(pid, signal.SIGKILL)
            killed = time.time()
            self.next_commit(others)
            if point != "after confirming":  # That round is committed at once. It is the next that waits.
                self.recoveries.append(
                    max(next(at for at, *_ in commits(self.folder, host) if at > killed) for host in others) - killed
                )
            self.restart(victim, empty="empty" in fault)
        elif fault == "freeze":
            os.kill(pid, signal.SIGSTOP)
            time.sleep(4 * draws.random())
            os.kill(pid, signal.SIGCONT)
        else:
            side = [victim, draws.choice(others)] if fault == "split" else [victim]
            rest = [host for host in everyone if host not in side] + [HOSTS] * (draws.random() < 0.7)
            with self.cluster.parted(side, rest):
                os.kill(pid, signal.SIGCONT)
                time.sleep(4 * draws.random())
        return fault, point

    def check(self):
        """The largest difference from a replay, and the number of rounds that were committed with two states."""
        self.next_commit(range(HOSTS))
        (self.folder / "hurry").touch()
        results = [host.outcome() for host in self.hosts]
        for result in results:
            resuming.assert_same_run(result, results[0])
        states = collections.defaultdict(set)
        for _, position, view, step, state in (line for host in range(HOSTS) for line in commits(self.folder, host)):
            states["view of", *position].add(view)
            states["state after", step].add(state)
        replayed = resuming.run(replay=self.folder / f"host{self.draws.randrange(HOSTS)}", **self.options).model
        pairs = zip(replayed.state_dict().values(), results[0].model.state_dict().values(), strict=True)
        return (
            max(float((a - b).abs().max()) for a, b in pairs),
            sum(len(each) > 1 for each in states.values()),
            sum(kind == "view of" for kind, *_ in states),
        )


def faults(arguments, scratch):
    draws, kinds, recoveries, results = random.Random(arguments.seed), collections.Counter(), [], []
    each = -(-arguments.count // len(STRATEGIES))
    for number, strategy in enumerate(STRATEGIES):
        options = {
            "strategy": strategy,
            "max_steps": STEPS_PER_FAULT * (each + 2) // 3 + 1,
            "log_interval": 100,
            "lr": 1e-3,
            "bn_batches": 0,
        }
        (folder := scratch / str(number)).mkdir()
        with namespaces(HOSTS + 1) as names, Cluster(folder, names) as cluster:
            for place in range(HOSTS) if arguments.relayed else ():
                cluster.put_behind_a_router(place, symmetric=True)
            run = FaultyRun(cluster, options, draws)
            for _ in range(each):
                kinds.update(filter(None, run.strike()))
            results.append(run.check())
        recoveries += run.recoveries
        print(f"{type(strategy).__name__}: {each} faults, replay within {results[-1][0]:.0e}", flush=True)
    gaps, split, rounds = zip(*results, strict=True)
    print(
        f"{dict(kinds)}\n{sum(split)} of {sum(rounds)} rounds had two states. Every replay is within {max(gaps):.0e}."
    )
    print(f"From a SIGKILL to a commit: median {statistics.median(recoveries):.2f} s, most {max(recoveries):.2f} s.")


def sleepy(folder, host, steps, **options):
    """Rounds of one second. It notes the time of each step."""

    def step(info):
        with (folder / f"steps{host}").open("a") as file:
            print(time.time(), info.step, file=file)
        time.sleep(0.1)

    model = torch.nn.Sequential(torch.nn.Linear(6, 10_000), torch.nn.Tanh(), torch.nn.Linear(10_000, 3))
    options |= {
        "strategy": farflung.DiLoCo(h=10, **OUTER),
        "max_steps": steps,
        "callback": step,
        "checkpoint_interval": 10,
    }
    farflung.train(model, points(256), num_nodes=HOSTS, out=folder / f"host{host}", progress=False, **options)


def steps_of(folder):
    path = folder / "steps0"
    return [tuple(map(float, line.split())) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def steps_per_second(folder, way, seconds, kill_every=None):
    """Host 0's progress. A killed host is started again at once, as a new interpreter."""
    folder.mkdir()
    with namespaces(HOSTS + 1) as names, Cluster(folder, names) as cluster:

        def start(host):
            program = [__file__, "host", "--folder", str(folder), "--host", str(host)]
            if way == "live":
                command = [sys.executable, *program, "--join", cluster.address]
            else:
                flags = f"--nnodes={HOSTS} --max-restarts=99 --node-rank={host} --master-addr=10.78.0.1"
                command = [TORCHRUN, *flags.split(), *program]
            environment = os.environ | {"OMP_NUM_THREADS": "1", "FARFLUNG_RUN_TOKEN": "a secret of the tests"}
            with (folder / f"host{host}.log").open("a") as log:
                process = psutil.Popen(
                    ["ip", "netns", "exec", names[host], *command], env=environment, stdout=log, stderr=log
                )
            cluster.callback(end, process)
            return process

        if way == "live":
            cluster.coordinator(f"{COORDINATOR} --fill-time 60")
        hosts = list(map(start, range(HOSTS)))
        until(lambda: len(steps_of(folder)) > 20)
        began, first = steps_of(folder)[-1]
        for kill in range(seconds // kill_every if kill_every else 0):
            time.sleep(max(0, began + kill * kill_every + random.random() - time.time()))
            if way == "live":
                hosts[-1].kill()
                hosts[-1] = start(HOSTS - 1)
            else:  # Only the worker dies, which is the best case for torchrun.
                for worker in hosts[-1].children():
                    worker.kill()
        time.sleep(began + seconds - time.time())
        taken = steps_of(folder)
        if kill_every:
            return (taken[-1][1] - first) / seconds
        last = next(each for each in reversed(taken) if (each[1] - first) % 10 == 0)
        return (last[1] - first) / (last[0] - began)


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            each.kill()
    process.wait()


def pace(arguments, scratch):
    for way in ("live", "torchrun"):
        calm, killed = (steps_per_second(scratch / f"{way}{len(more)}", way, *more) for more in ([20], [90, 30]))
        print(f"{way}: {killed / calm:.0%} of its pace without faults", flush=True)


def cost(arguments, scratch):
    turns = [[steps_per_second(scratch / f"{way}{turn}", way, 15) for way in ("torchrun", "live")] for turn in range(3)]
    ratios = sorted(theirs / ours for theirs, ours in turns)
    print(f"A live round takes {ratios[1]:.3f} ({ratios[0]:.3f} to {ratios[2]:.3f}) times as long as under torchrun.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["faults", "pace", "cost", "host"])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--relayed", action="store_true", help="put every host behind a router with NAT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the hosts' folders and output here")
    parser.add_argument("--host", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--join", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part == "host":
        sleepy(given.folder, given.host, 10**6, **({"join": given.join, "nodes": given.host} if given.join else {}))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            (place := given.folder or Path(temporary)).mkdir(exist_ok=True)
            globals()[given.part](given, place)
