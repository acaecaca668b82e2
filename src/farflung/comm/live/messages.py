"""What the hosts and the coordinator tell each other.

A message says how things stand, and not what has happened. So one that is missed, or read twice, does no harm.
"""

from typing import Any, NamedTuple

from pydantic import BaseModel

from farflung.comm.live.addresses import Address


class Position(NamedTuple):
    """A round's place in a run.

    In a step, the strategy's come in the order of its stages and their fragments. A `closing` one, which takes the
    result, comes last.
    """

    step: int
    closing: bool = False
    stage: int = 0
    fragment: int = 0

    def has_ended_before(self, other: "Position") -> bool:
        """Whether all the strategy's work in this step, or its closing round, is done before `other` begins."""
        return (self.step, self.closing) < (other.step, other.closing)


UNTRAINED = Position(-1)
OPENING = Position(0)


class Version(NamedTuple):
    """Names a host's shared state by the last round that went into it, and by the round that opened its run."""

    position: Position
    id: str
    run: str = ""


class Seat(NamedTuple):
    """A host that holds the nodes from `first` to before `stop`. Each start of a host has a new id.

    Where its nodes have several devices, each is a process that talks to the same rank of the other hosts. The first
    listens on `address`, and the others on `further_addresses`.
    """

    host: str
    first: int
    stop: int
    address: Address
    further_addresses: tuple[Address, ...] = ()

    def address_of(self, rank: int) -> Address:
        return (self.address, *self.further_addresses)[rank]

    @property
    def nodes(self) -> range:
        return range(self.first, self.stop)

    def __str__(self) -> str:
        return f"host of node {self.first}" if len(self.nodes) == 1 else f"host of nodes {self.first}-{self.stop - 1}"


class Attempt(NamedTuple):
    """One try at a round. The `members` have the version `parent`, and the first of them heals the `joiners`."""

    result: Version
    parent: str
    members: list[Seat]
    joiners: list[Seat]

    @property
    def seats(self) -> list[Seat]:
        return self.members + self.joiners


class Vote(NamedTuple):
    """`attempt` is the id of its result, and `unreachable` are the hosts to which no connection came about."""

    attempt: str
    yes: bool
    unreachable: list[str]


class Status(BaseModel):
    """A host's. It sends the `facts` that all hosts must agree on only until it is let in.

    A host that is `waiting` can be healed, and if its version is the newest, take part in the round that is `due`.
    One that is `healing` has joined in that round, and is getting the state that the members have after it.
    """

    seat: Seat
    num_nodes: int
    version: Version
    facts: dict[str, Any] | None = None
    waiting: bool = False
    due: Position | None = None
    vote: Vote | None = None
    healing: Position | None = None
    left: bool = False
    finished: bool = False


class Notice(BaseModel):
    """The coordinator's. An attempt is committed when its result becomes `newest`. `obstacle` says why none starts."""

    heartbeat_timeout: float
    min_hosts: int = 1
    present: list[Seat] = []
    refused: dict[str, str] = {}
    newest: Version | None = None
    attempt: Attempt | None = None
    obstacle: str | None = None
