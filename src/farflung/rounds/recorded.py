"""The rounds of a live run in lock step again, with the members that its hosts have recorded."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from farflung.comm.in_rounds import CommInRounds
from farflung.comm.live.messages import Position
from farflung.errors import BadInputError
from farflung.rounds.changing import ChangingMembership
from farflung.rounds.membership import Owner, Turn
from farflung.runfolder.actions import ACTIONS
from farflung.runfolder.members import MEMBERS, MemberLog, read_members
from farflung.runfolder.sameness import require_replayable
from farflung.strategies.core.context import Message
from farflung.strategies.pipeline import Pipeline


def log_to_replay(run: Path) -> MemberLog:
    log = read_members(run)
    if log:
        return log
    if (run / ACTIONS).exists():
        raise BadInputError(f"{run} is of an asynchronous run. Give the strategy as it was in that run.")
    raise BadInputError(
        f"{run} has no {MEMBERS} or {ACTIONS}. Give the folder of a live run's host, once that has saved. "
        "Until an asynchronous run has finished, only the host of node 0 has its record."
    )


class Recorded(ChangingMembership):
    """All nodes are there. Those that were absent stand still, and are healed when they were."""

    def __init__(self, run: Path) -> None:
        super().__init__()
        self._run = run
        self.log = log_to_replay(run)
        self._listening: dict[int, dict[str, Any]] = {}

    def attach(self, pipeline: Pipeline, owner: Owner, max_steps: int | None) -> None:
        super().attach(pipeline, owner, max_steps)
        self._ctx.comm_outside_rounds = CommInRounds(self._ctx.comm, self)
        first_weights = self._weights_checksum()
        require_replayable(self._run, self.log, owner.identity(first_weights), first_weights)

    def open(self) -> bool:
        if self.step == 0:
            self._let_join()
        self._close_if_due()
        self._idle_the_absent()
        return False

    def update(self, turn: Turn, lr: float, tokens: int | Tensor, first_stage: int = 0) -> None:
        self.step = turn.step
        for row, before in self._listening.items():  # The passes of an idle node still change its buffers.
            self._nodes.import_row(row, before)
        self._run_stages(lr, first_stage)
        self._heal(closing=False)
        self._let_join()
        self._idle_the_absent()

    def take_round(self, fragment: int, prepare: Callable[[list[int]], Message]) -> Message | None:
        return prepare(self._members_at(self._position_of(fragment)))

    def take_operation(self, prepare: Callable[[list[int]], Message], in_background: bool) -> Message:
        members = self._members_at(self._position_of(0))
        with self._ctx.comm.ledger.opened():
            return prepare(members)

    def close_round(self) -> None:
        if self.result is None:
            self.result = self._mean_of(self._members_at(Position(self.step, closing=True)))
            self._heal(closing=True)

    def _members_at(self, position: Position) -> list[int]:
        if position.step > self.log.step:
            raise BadInputError(f"{self._run} has recorded only {self.log.step:,} steps. End the loop there.")
        return self.log.members_at(position)

    def _closes_here(self) -> bool:
        """Also where the run had ended, and someone joined, before it was made longer."""
        return super()._closes_here() or bool(self.log.heals_after(self.step, closing=True))

    def _load_own_state(self, saved: Mapping[str, Any]) -> None:
        super()._load_own_state(saved)
        self._idle_the_absent()

    def _heal(self, closing: bool) -> None:
        for change in self.log.heals_after(self.step, closing):
            self._heal_from(change.nodes[0], change.healed)

    def _let_join(self) -> None:
        """Nodes that enter after this step go first, since one of them may be the donor of the next."""
        for entry in self.log.entries:
            if entry.copied < entry.entered == self.step:
                self._healer.admit([row for row, node in enumerate(self._nodes.ids) if node in entry.nodes])
        for entry in self.log.entries:
            if entry.copied == self.step:
                self._heal_from(entry.donor, entry.nodes)

    def _idle_the_absent(self) -> None:
        """Their work was lost, and whatever made them fail must not stop the replay."""
        training = {*self.log.training_in(self.step + 1)}
        self._nodes.idle = [row for row, node in enumerate(self._nodes.ids) if node not in training]
        listening = {
            node for each in self.log.entries if each.copied <= self.step < each.entered for node in each.nodes
        }
        rows = [row for row, node in enumerate(self._nodes.ids) if node in listening]
        self._listening = {row: copy.deepcopy(self._nodes.export_row(row) | {"weights": {}}) for row in rows}
