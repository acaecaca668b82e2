"""The program of a local worker process. `launcher.py` is its other half."""

import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from farflung.children import connect_to_parent
from farflung.comm.distributed import DistributedTransport, join_local
from farflung.errors import FarflungError, Interrupted, RunFailedError
from farflung.training.execute import run_here
from farflung.training.processes.launcher import receive, send
from farflung.training.reporting.observer import Observer, StepInfo

_SECONDS_TO_START = 120.0  # Loading torch many times over is slow, and the parent sees a worker die.


class _Parent(Observer):
    """Forwards the run's reports. The user's callback runs in the parent, which asks for weights as it needs."""

    def __init__(self, connection: Connection, leads: bool, wants_steps: bool) -> None:
        self._connection, self._leads, self.wants_steps = connection, leads, wants_steps

    def started(self, settings: dict[str, Any], parameters: int, done: int) -> None:
        if self._leads:
            send(self._connection, "started", settings, parameters, done)

    def logged(self, row: dict[str, Any]) -> None:
        if self._leads:
            send(self._connection, "logged", row)

    def noted(self, message: str) -> None:
        if self._leads:
            send(self._connection, "noted", message)

    def told(self, message: str) -> None:
        if self._leads:
            send(self._connection, "told", message)

    def stepped(self, info: StepInfo) -> None:
        send(self._connection, "stepped", info.step, info.lr, info.losses)
        while (node := receive(self._connection)[0]) is not None:
            send(self._connection, info.weights(node))


def main(connection: Connection, rank: int, size: int, rendezvous: Path) -> None:
    joined = False
    report: tuple[str, Any]
    while True:
        try:
            job, wants_steps = receive(connection)
            if not joined:
                join_local(rendezvous, rank, size, max(job.options.timeout, _SECONDS_TO_START))
                joined = True
            torch.set_default_dtype(job.default_dtype)
            observer = _Parent(connection, rank == 0, wants_steps)
            outcome = run_here(job, DistributedTransport(job.options.timeout), rank, observer)
            report = ("done", outcome if rank == 0 else None)
        except (FarflungError, Interrupted) as error:
            report = ("failed", error)
        except Exception:
            report = ("failed", RunFailedError(f"Worker {rank} failed.\n{traceback.format_exc().rstrip()}"))
        sys.stdout.flush()
        send(connection, *report)


if __name__ == "__main__":
    main(connect_to_parent(), int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
