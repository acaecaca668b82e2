"""What the `Trainer` of any live host does by itself."""

import contextlib
from typing import Any

from farflung._util.threads import Threads
from farflung.comm.comm import Comm
from farflung.comm.live.host import Host
from farflung.comm.transport import LocalTransport
from farflung.comm.world import World
from farflung.data.batching import Batcher
from farflung.errors import Interrupted
from farflung.monitoring.evaluation import Evaluator
from farflung.monitoring.observer import Observer
from farflung.runfolder.identity import Scope
from farflung.training import identities
from farflung.training.job import Job
from farflung.training.trainer import Outcome, Trainer


class HostTrainer(Trainer):
    """It evaluates, logs and saves as if its own nodes were all."""

    def __init__(self, job: Job, world: World, observer: Observer, exits: contextlib.ExitStack) -> None:
        options, self._finished, self._exits = job.options, False, exits
        self._saved_at: object = None
        self._host = Host(options.join or "", options.bind, job.layout.nodes_of(0), options.timeout, observer.warn)
        exits.callback(lambda: self._host.leave(self._finished))
        super().__init__(job, world, observer, exits)

    def _facts(self, first_weights: str) -> Any:
        """What all hosts must agree on."""
        return identities.for_live_host(self.job, self.settings, first_weights).compared(Scope.LIVE)

    def _version(self) -> object:
        """Tells two states of one step apart."""
        return None

    def _shard_sizes(self) -> tuple[int, ...] | None:
        return self.job.datasets.shard_sizes

    def _make_evaluator(self, batcher: Batcher, comm: Comm) -> Evaluator:
        alone = Comm(comm.num_nodes, LocalTransport(), Threads())
        alone.regroup(LocalTransport(), [self.ids])
        return super()._make_evaluator(batcher, alone.among(self.ids))

    def _save_while_waiting(self) -> None:
        if self.folder and self.steps_done and self._saved_at != (self.steps_done, self._version()):
            self._save()
            self._saved_at = self.steps_done, self._version()
            self.observer.warn(f"Saved the state of step {self.steps_done:,}.")

    def _check_stop(self) -> None:
        if self.interrupts.received:
            self._save_while_waiting()
            where = f", with --out {self.folder.path}" if self.folder else ""
            raise Interrupted(f"Stopped after step {self.steps_done}. The same command joins the run again{where}.")

    def _finish(self) -> Outcome:
        self._finished = True
        return super()._finish()
