"""The `Trainer` of one host of a live run, and that of a replay."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

from farflung.comm.comm import Comm
from farflung.comm.ledger import Events
from farflung.nodes.consensus import Consensus
from farflung.runfolder.checkpoint import SHARED
from farflung.training import identities
from farflung.training.host_trainer import HostTrainer
from farflung.training.live_membership import LiveMembership
from farflung.training.recorded_membership import RecordedMembership
from farflung.training.trainer import Outcome, Trainer
from farflung.training.triggers import Triggers


class _WithChangingMembers(Trainer):
    """A step ends with the round that it owes, and the last with a closing round, whose mean is the result."""

    membership: LiveMembership | RecordedMembership

    def step(self) -> float:
        self.consensus.agreed = None
        seconds = super().step()
        return seconds + self._take_rounds()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.membership.load_state_dict(state[SHARED]["membership"])
        super().load_state_dict(state)

    def _take_rounds(self) -> float:
        began, membership = time.perf_counter(), self.membership
        if membership.owed is not None:
            with self._in_a_round():
                membership.sync()
            self.traffic.count(self.steps_done, membership.events)
            self.monitor.metrics.count_round(time.perf_counter() - began, self.ctx.curves)
        while self._closes():
            with self._in_a_round():
                membership.close()
        self.consensus.agreed = membership.result
        return time.perf_counter() - began

    def _closes(self) -> bool:
        return self.membership.result is None and self.steps_done == self.length.max_steps

    def _in_a_round(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _mean_of(self, comm: Comm, rows: list[int]) -> dict[str, Any]:
        with self.consensus.evaluating():
            mean = Consensus(self.nodes.only(rows), comm, refresh=self._refresh.among(comm))
        mean.load_mean()
        return mean.state_dict()

    def _run_strategy(self, step: int, lr: float) -> Events:
        return self.membership.local_step(step, lr)

    def _take_a_stretch(self, first: int, triggers: Triggers) -> None:
        """The membership must see every step."""

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"membership": self.membership.state_dict()}

    def _save(self) -> None:
        if self.folder and self.membership.log.changes:
            self.membership.log.write(self.folder.path)
        super()._save()

    def _finish(self) -> Outcome:
        if (log := self.membership.log).step <= self.steps_done:  # A replay may end before the run did.
            self.ctx.findings |= {"rounds": log.rounds, "missed_rounds": log.missed}
        return super()._finish()


class LiveTrainer(HostTrainer, _WithChangingMembers):
    """Nothing but the rounds involves other hosts."""

    @functools.cached_property
    def membership(self) -> LiveMembership:  # type: ignore[override]
        membership = LiveMembership(self.pipeline, self._mean_of, self._host)
        membership.stalled, membership.check_stop = self._save_while_waiting, self._check_stop
        return membership

    def _begin(self) -> None:
        super()._begin()
        before = self.steps_done
        if self._closes() or before < self.length.max_steps:
            with self._in_a_round():
                self.membership.open(self._facts(self.membership.log.first_weights))
        took_a_round = self.membership.owed is not None or self._closes()
        self._take_rounds()
        if self.steps_done == self.length.max_steps and (took_a_round or self.steps_done != before):
            self._save()

    @contextlib.contextmanager
    def _in_a_round(self) -> Any:
        membership, metrics = self.membership, self.monitor.metrics
        membership.own_tokens = metrics.tokens - membership.tokens
        with self._saved_on_failure(everywhere=True):
            yield
        metrics.tokens = membership.tokens + membership.own_tokens
        if membership.step < self.steps_done and self.folder:
            self.folder.rewind(membership.step)
        self.steps_done = membership.step
        self._skip_data()

    def _version(self) -> object:
        return self.membership.version


class ReplayTrainer(_WithChangingMembers):
    @functools.cached_property
    def membership(self) -> RecordedMembership:  # type: ignore[override]
        assert self.options.replay
        identity = identities.of_job(self.job, self.settings)
        return RecordedMembership(self.pipeline, self._mean_of, self.options.replay, identity)

    def _begin(self) -> None:
        self._take_rounds()
        super()._begin()

    def _closes(self) -> bool:
        return super()._closes() or (self.membership.result is None and self.membership.closes_here())
