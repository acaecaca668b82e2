"""The count of what would travel if every node were a machine of its own."""

import dataclasses
from collections.abc import Callable
from typing import Literal, get_args

from torch import Tensor

from farflung.comm.rounds import Events, Round, Wait
from farflung.comm.transport import Pending

Purpose = Literal["training", "startup", "evaluation", "checkpoint", "control", "inside_node"]


@dataclasses.dataclass
class Ledger:
    """Bytes by purpose, summed over all nodes. Whole numbers, so that every layout agrees exactly.

    Attributes:
        events: the training traffic of the step that is under way.
    """

    num_nodes: int
    totals: dict[str, int] = dataclasses.field(default_factory=dict)
    syncs: int = 0
    step: int = 0
    events: list[Round | Wait] = dataclasses.field(default_factory=list)

    def record(self, purpose: Purpose, total_bytes: int) -> None:
        self.totals[purpose] = self.totals.get(purpose, 0) + total_bytes

    def record_ring(self, purpose: Purpose, payload_bytes: int) -> None:
        """A ring all-reduce, in which each of N nodes sends 2(N - 1)/N of the payload."""
        self.record(purpose, 2 * (self.num_nodes - 1) * payload_bytes)

    def record_round(self, sent: Round) -> None:
        if sent.total:
            self.record("training", sent.total)
            self.events.append(sent)

    def record_start(self, sent: Round, finish: Callable[[], Tensor]) -> Pending[Tensor]:
        """A round in the background. The step in which its result is awaited is recorded too."""
        ticket = len(self.events)
        self.record_round(sent._replace(ticket=ticket))
        return InFlight(finish, self, self.step, ticket) if sent.total else Pending(finish)

    def record_wait(self, step: int, ticket: int) -> None:
        if step < self.step:
            self.events.append(Wait(self.step - step, ticket))
        elif ticket < len(self.events) and isinstance(sent := self.events[ticket], Round):
            self.events[ticket] = sent._replace(ticket=None)  # No training happened meanwhile.

    def end_step(self) -> Events:
        events, self.events = tuple(self.events), []
        self.syncs += any(isinstance(event, Round) for event in events)
        return events

    def per_node(self, purpose: Purpose = "training") -> float:
        """The mean over nodes of the bytes sent. Each byte sent is received once, so it is that mean too."""
        return self.totals.get(purpose, 0) / self.num_nodes

    def apart_per_node(self) -> dict[str, float]:
        """The same for each purpose but training."""
        return {purpose: self.per_node(purpose) for purpose in get_args(Purpose) if purpose != "training"}


class InFlight(Pending[Tensor]):
    """The result of the round that got `ticket` in `step`."""

    def __init__(self, finish: Callable[[], Tensor], ledger: Ledger, step: int, ticket: int) -> None:
        super().__init__(finish)
        self._ledger, self.step, self.ticket, self.awaited = ledger, step, ticket, False

    def wait(self) -> Tensor:
        if not self.awaited:
            self.awaited = True
            self._ledger.record_wait(self.step, self.ticket)
        return self.peek()

    def peek(self) -> Tensor:
        """For a checkpoint, whose wait is not the strategy's."""
        return super().wait()
