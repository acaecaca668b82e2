"""The rounds of a live run again, with all its nodes in one process."""

from pathlib import Path
from typing import Any

from farflung.comm.ledger import Events
from farflung.comm.live.messages import Position
from farflung.errors import BadInputError
from farflung.nodes.modules import tensors_of
from farflung.runfolder.actions import ACTIONS
from farflung.runfolder.checksums import checksum
from farflung.runfolder.identity import RunIdentity
from farflung.runfolder.members import MEMBERS, MemberLog, read_members
from farflung.runfolder.sameness import require_replayable
from farflung.strategies.pipeline import Pipeline
from farflung.training.membership import ChangingMembership, TakeMean


def log_to_replay(run: Path) -> MemberLog:
    if not (log := read_members(run)):
        if (run / ACTIONS).exists():
            raise BadInputError(f"{run} is of an asynchronous run. Give the strategy as it was in that run.")
        raise BadInputError(
            f"{run} has no {MEMBERS} or {ACTIONS}. Give the folder of a live run's host, once that has saved. "
            "Until an asynchronous run has finished, only the host of node 0 has its record."
        )
    return log


class RecordedMembership(ChangingMembership):
    def __init__(self, pipeline: Pipeline, take_mean: TakeMean, run: Path, identity: RunIdentity) -> None:
        super().__init__(pipeline, take_mean)
        self.log, nodes = log_to_replay(run), self._ctx.nodes
        require_replayable(run, self.log, identity, checksum(tensors_of(nodes.modules[0])))
        self._rest_the_absent()

    def local_step(self, step: int, lr: float) -> Events:
        events = super().local_step(step, lr)
        self._rest_the_absent()
        return events

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._rest_the_absent()

    def closes_here(self) -> bool:
        """Whether the run had ended at this step, and someone joined, before it was made longer."""
        return bool(self.log.at(self.step, True).healed)

    def _round(self, due: Position) -> None:
        change = self.log.at(*due)
        self._perform(due, change.nodes)
        if change.healed:
            self._healer.heal(change.healed, self._healer.state_of(change.nodes[0]))

    def _rest_the_absent(self) -> None:
        """Their work was lost, and whatever made them fail must not stop the replay."""
        self._ctx.nodes.idle = sorted({*range(len(self.log.missed))} - {*self.log.training_in(self.step + 1)})
