"""Runs jobs in local worker processes, and watches over them.

Workers are fresh interpreters that receive their jobs by value. They never import the user's script, so
it needs no `__main__` guard, and lambdas and classes from a notebook work.
"""

import contextlib
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import cloudpickle
import torch

from farflung.children import start_child
from farflung.comm.torchrun import LOOPBACK
from farflung.errors import BadInputError, PeerLostError, RunFailedError
from farflung.training.outcome import Outcome
from farflung.training.preparing.job import Job
from farflung.training.processes.signals import Interrupts
from farflung.training.reporting.observer import Observer, StepInfo

_SECONDS_TO_FIND_THE_CAUSE = 3.0


def send(connection: Connection, *message: Any) -> None:
    # Not Connection.send, whose pickler would put tensors in shared memory.
    connection.send_bytes(cloudpickle.dumps(message))


def receive(connection: Connection) -> Any:
    return cloudpickle.loads(connection.recv_bytes())


class Workers:
    """`count` processes that run one job after another. None outlives the context."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "Workers":
        self._meeting_place = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="farflung-")))
        self._exits.callback(self._end_processes)
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def run(self, job: Job, observer: Observer) -> Outcome:
        try:
            payload = cloudpickle.dumps((job, observer.wants_steps))
        except Exception as error:
            raise BadInputError(
                f"The model, data and functions must be sent to the worker processes, but one cannot be: {error}. "
                "Open files and generators inside a function (node, num_nodes), or use processes=1."
            ) from error
        if not self._processes:
            self._start()
        self._held = list(map(job.spread.nodes_of, range(self.count)))
        self._training = False
        try:
            with Interrupts().caught(self._pass_on_interrupt):
                for rank, connection in enumerate(self._connections):
                    with self._talking_to(rank):
                        connection.send_bytes(payload)
                del payload
                return self._serve(observer, job.options.timeout)
        except BaseException:
            self._end_processes()  # They are out of step now, so the next job gets new ones.
            raise

    def _pass_on_interrupt(self) -> None:
        if not self._training:
            raise KeyboardInterrupt
        self._processes[0].terminate()  # It tells the others, and they all save at the same step.

    def _start(self) -> None:
        cores = max(1, torch.get_num_threads() // self.count)
        environment = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": str(cores)}
        for rank in range(self.count):
            arguments = map(str, (rank, self.count, self._meeting_place / "rendezvous"))
            process, connection = start_child(["-m", "farflung.training.processes.worker", *arguments], environment)
            self._processes.append(process)
            self._connections.append(connection)

    def _serve(self, observer: Observer, timeout: float) -> Outcome:
        """Passes the workers' reports on until all of them are done."""
        outcomes: dict[int, Outcome] = {}
        losses: dict[int, dict[int, float]] = {}
        while len(outcomes) < self.count:
            # Workers that wait here for the callback cannot notice a silent peer themselves.
            if not (ready := self._ready(range(self.count), timeout if losses else None)):
                silent = ", ".join(self._name(rank) for rank in range(self.count) if rank not in losses)
                raise RunFailedError(
                    f"No answer from {silent} for {timeout:g} s. If it is only slow, raise the timeout."
                )
            for rank in ready:
                kind, *content = self._receive(rank)
                if kind == "done":
                    outcomes[rank] = content[0]
                elif kind == "failed":
                    raise self._cause(rank, content[0])
                elif kind == "stepped":
                    step, lr, losses[rank] = content
                    if len(losses) == self.count:
                        by_node = {node: loss for _, part in sorted(losses.items()) for node, loss in part.items()}
                        observer.stepped(StepInfo(step, lr, by_node, self._weights_of))
                        losses = {}
                        for other in range(self.count):
                            with self._talking_to(other):
                                send(self._connections[other], None)
                else:
                    self._training |= kind == "started"
                    getattr(observer, kind)(*content)
        return outcomes[0]

    def _weights_of(self, node: int) -> Any:
        """A sharded node's devices must all take part."""
        ranks = [rank for rank, ids in enumerate(self._held) if node in ids]
        for rank in ranks:
            with self._talking_to(rank):
                send(self._connections[rank], node)
        answers = [self._receive(rank) for rank in ranks]
        return answers[0][0]

    def _cause(self, rank: int, error: BaseException) -> BaseException:
        """A worker that lost a peer is a witness. The cause is what happened to that peer."""
        others = set(range(self.count)) - {rank}
        while isinstance(error, PeerLostError) and others:
            if not (ready := self._ready(sorted(others), _SECONDS_TO_FIND_THE_CAUSE)):
                silent = ", ".join(map(self._name, sorted(others)))
                return RunFailedError(f"No answer from {silent}. {error}")
            kind, *content = self._receive(ready[0])
            if kind in ("failed", "done"):
                others.remove(ready[0])
                error = content[0] if kind == "failed" else error
        return error

    def _ready(self, ranks: Sequence[int], timeout: float | None = None) -> list[int]:
        ready = cast(list[Connection], wait([self._connections[rank] for rank in ranks], timeout))
        return sorted(map(self._connections.index, ready))

    def _receive(self, rank: int) -> Any:
        with self._talking_to(rank):
            return receive(self._connections[rank])

    @contextlib.contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            code = self._processes[rank].wait()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " The system does that when memory runs out." * (code == -signal.SIGKILL)
            raise RunFailedError(f"The run stopped because {self._name(rank)} {how}.{hint}") from None

    def _name(self, rank: int) -> str:
        ids = self._held[rank]
        nodes = f"node {ids[0]}" if len(ids) == 1 else f"nodes {ids[0]} to {ids[-1]}"
        return f"worker {rank} (pid {self._processes[rank].pid}, {nodes})"

    def _end_processes(self) -> None:
        # By now a worker has either reported its result or is of no further use.
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=False):
            process.communicate()
            connection.close()
        self._processes, self._connections = [], []
        (self._meeting_place / "rendezvous").unlink(missing_ok=True)
