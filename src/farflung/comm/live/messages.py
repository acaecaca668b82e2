"""What the hosts and the coordinator tell each other.

A message says how things stand, and not what has happened. So one that is missed, or read twice, does no harm.
"""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from farflung.comm.live.addresses import Address

OWN_STATE = "own-"
"""Begins the id of a version that a host has come to by itself."""


class Position(NamedTuple):
    """A round's place in a run.

    In a step, the strategy's come in the order of its stages and their fragments. A `closing` one, which takes the
    result, comes last.
    """

    step: int
    closing: bool = False
    stage: int = 0
    fragment: int = 0


UNTRAINED = Position(-1)
OPENING = Position(0)


class Version(NamedTuple):
    """Names a host's shared state by the last round that went into it, that round's view, and the run's first view."""

    position: Position
    id: str
    run: str = ""


class Seat(NamedTuple):
    """A host that holds the nodes from `first` to before `stop`. Each start of a host has a new id.

    Where its nodes have several devices, each is a process that talks to the same rank of the other hosts. So it has
    an address for each.
    """

    host: str
    first: int
    stop: int
    addresses: tuple[Address, ...]
    has_bbr: bool

    def address_of(self, rank: int) -> Address:
        return self.addresses[rank]

    @property
    def nodes(self) -> range:
        return range(self.first, self.stop)

    def __str__(self) -> str:
        return f"host of node {self.first}" if len(self.nodes) == 1 else f"host of nodes {self.first}-{self.stop - 1}"


class Join(NamedTuple):
    """A host gets the donor's state after the step `copied`, and listens to the rounds until the step `enters` is over.

    `enters` is None until the host has caught up.
    """

    id: str
    donor: Seat
    copied: int
    enters: int | None


class View(BaseModel):
    """The hosts of all rounds after the `cut`. The rounds up to that count under the `parent`.

    A new view has a new `id`. A change of its joins keeps that, and like any change raises the `number`.

    Attributes:
        call: the last one whose answers went into it.
        joins: by the id of the host, for those that were not there from the start.
    """

    id: str
    number: int
    parent: str | None
    cut: Version
    run: str
    call: str
    seats: list[Seat]
    joins: dict[str, Join]

    def members_at(self, step: int) -> list[Seat]:
        return [seat for seat in self.seats if self._has_entered(seat, step)]

    def listeners_at(self, step: int) -> list[Seat]:
        """The joiners that get the results of that step's rounds, and add nothing to them."""
        return [
            seat for seat in self.seats if not self._has_entered(seat, step) and self.joins[seat.host].copied <= step
        ]

    def counts_on(self, seat: Seat) -> bool:
        """Says whether that host is a member, or has been told when it becomes one."""
        return seat.host not in self.joins or self.joins[seat.host].enters is not None

    def join_id(self, seat: Seat) -> str | None:
        return self.joins[seat.host].id if seat.host in self.joins else None

    def ticket_of(self, seat: Seat) -> str:
        """Names the terms on which that host is in it."""
        return self.join_id(seat) or self.id

    def _has_entered(self, seat: Seat, step: int) -> bool:
        join = self.joins.get(seat.host)
        return join is None or (join.enters is not None and join.enters < step)


class Call(NamedTuple):
    """The coordinator asks the hosts where they are, before it changes the view of that id.

    One that `halts` ends the view, and its rounds that are under way. Any other only prepares a join.
    """

    id: str
    view: str | None
    halts: bool


class Answer(NamedTuple):
    """A host's answer to a call.

    Attributes:
        promise: it does not go beyond the end of this step until it knows what came of the call.
        has: if the call halts, the last round of which it has all messages. It confirms no later one in that view.
    """

    call: str
    promise: int
    has: Version | None = None


class Status(BaseModel):
    """That of one of a host's processes. Of the further ranks, only `broken` counts.

    Attributes:
        role: a `visitor` only measures the links.
        facts: what all hosts must agree on, until it is let in.
        version: of its state. A joiner has none.
        view: the one that it is in, while the coordinator knows only an older one.
        step, reached: the last step that it has ended, and the last round that it has begun.
        catches_up: the strategy lets a joiner follow the rounds.
        is_outside: it is in no view, and waits for a place in one.
        is_settling: it stands still for a message in the background.
        is_sending: such a message is on its way.
        is_crowded: too many messages for joiners have piled up.
        entered: the id of the join that it has completed.
        renounced: the ticket of a place that it cannot take.
        broken: the tickets whose messages may have been lost.
    """

    seat: Seat
    rank: int = 0
    role: Literal["lock step", "asynchronous", "visitor"]
    num_nodes: int = 0
    facts: dict[str, Any] | None = None
    version: Version | None = None
    view: View | None = None
    answer: Answer | None = None
    step: int = -1
    reached: Position = UNTRAINED
    catches_up: bool = False
    is_outside: bool = False
    is_settling: bool = False
    is_sending: bool = False
    is_crowded: bool = False
    entered: str | None = None
    renounced: str | None = None
    broken: list[str] = []
    left: bool = False
    finished: bool = False


class Notice(BaseModel):
    """The coordinator's. It is sent when it changes, which no round in itself makes it do.

    Attributes:
        visitors: in the order of their arrival, each with whether it has `finished` measuring.
        committed: during a call that halts, the newest round that some host has applied.
        obstacle: why the run cannot go on.
    """

    protocol: Literal[2]
    heartbeat_timeout: float
    has_bbr: bool = True
    min_hosts: int = 1
    present: list[Seat] = []
    visitors: list[tuple[Seat, bool]] = []
    refused: dict[str, str] = {}
    view: View | None = None
    call: Call | None = None
    committed: Version | None = None
    obstacle: str | None = None


def pause_for(heartbeat_timeout: float) -> float:
    """Gives the longest time between two messages to or from the coordinator."""
    return min(0.25, heartbeat_timeout / 8)
