"""One try at a round, among the hosts of one view."""

import enum
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from farflung.comm.live.group import BackgroundGroup, Group
from farflung.comm.live.host import Host
from farflung.comm.live.link import Name
from farflung.comm.live.messages import Position, Seat, Version, View
from farflung.comm.transport import Transport
from farflung.errors import BadInputError, PeerLostError

_ROUND = "round"

Prepare = Callable[[Transport, list[Seat], list[Seat]], Any]
"""Does a round's work over a transport, given the hosts that this joins and those of them that are members."""


class Greeting(NamedTuple):
    """What a member tells the others as a round begins.

    Attributes:
        tokens: what it has trained on since the round before.
        rates: where the nodes must keep the same weights, those that it steps with.
    """

    tokens: int
    rates: list[float]


class Progress(enum.IntEnum):
    FAILED = 0
    RUNNING = 1
    RECEIVED = 2
    """This process has all of the round's messages."""
    CONFIRMED = 3
    """Every member has said that it has them too."""


class Attempt:
    """Each member greets the others, sends its messages, and then confirms.

    Args:
        obstacle: gives the reason to wait no longer for a peer, if there is one. Any thread may call it.

    Attributes:
        prepared: what the work gave.
        tokens: those of all members, once it has received everything.
    """

    def __init__(
        self, host: Host, view: View, position: Position, obstacle: Callable[["Attempt", Seat], str | None]
    ) -> None:
        self.view = view
        self.position = position
        self.members = view.members_at(position.step)
        self.is_member = host.seat in self.members
        self.failure: str | None = None
        self.prepared: Any = None
        self.tokens = 0
        self._host = host
        self._obstacle = obstacle
        self._lock = threading.Lock()
        self._has_received = False
        self._error: BaseException | None = None
        listeners = view.listeners_at(position.step) if self.is_member else [host.seat]
        # A joiner has the state after the rounds of the step `copied`, but for its closing one.
        listeners = [seat for seat in listeners if view.joins[seat.host].copied < position.step or position.closing]
        self._seats = sorted(self.members + listeners, key=lambda seat: seat.first)
        name = _ROUND, *position, view.id
        self._channels = {
            seat: host.links.channel(seat, name, functools.partial(self._reason_to_stop, seat))
            for seat in self._seats
            if seat != host.seat
        }

    @property
    def version(self) -> Version:
        return Version(self.position, self.view.id, self.view.run)

    @property
    def progress(self) -> Progress:
        """Raises any error of the work in the background that is not a peer's."""
        if self._error:
            raise self._error
        if not self._has_received:
            return Progress.FAILED if self.failure else Progress.RUNNING
        are_done = all(self._channels[seat].has_ended for seat in self._other_members())
        return Progress.CONFIRMED if are_done else Progress.RECEIVED

    def run(self, prepare: Prepare, greeting: Greeting, in_background: bool, carry_on: bool) -> None:
        group = Group(self._seats, self.members, self._host.seat, self._channels, carry_on, self.fail)
        greetings = {
            seat: self._host.links.channel(
                seat, (_ROUND, *self.position, self.view.id, "greeting"), functools.partial(self._reason_to_stop, seat)
            )
            for seat in self._channels
        }
        if self.is_member:
            self.tokens = greeting.tokens
            for channel in greetings.values():
                channel.send_json(greeting)

        def finish(error: BaseException | None) -> None:
            try:
                if error:
                    raise error
                theirs = {seat: Greeting(*greetings[seat].receive_json()) for seat in self._other_members()}
                self.tokens += sum(each.tokens for each in theirs.values())
                self._require_same_rates(greeting, theirs)
                self._confirm()
            except PeerLostError as lost:
                self.fail(str(lost))
            except BaseException as other:
                self._error = other
            self._host.links.bell.ring()

        background = BackgroundGroup(group) if in_background else None
        try:
            self.prepared = prepare(background or group, self._seats, self.members)
        except BaseException as error:
            is_from_a_peer = self.failure is not None and isinstance(error, PeerLostError)
            self.fail("it broke off")
            if not is_from_a_peer:
                raise
        finally:
            if background:
                background.end(finish)
        if not background:
            finish(None)

    def fail(self, reason: str) -> None:
        """Ends it, and tells the coordinator if others count on it."""
        if self.abandon(reason) and self.is_member:
            self._host.report_broken(self.view.id)

    def abandon(self, reason: str) -> bool:
        """Makes sure that this process does not confirm it, unless it has. Says whether that changed anything."""
        with self._lock:
            if self._has_received or self.failure:
                return False
            self.failure = reason
        self._host.links.bell.ring()
        return True

    def _require_same_rates(self, own: Greeting, theirs: dict[Seat, Greeting]) -> None:
        """The member that has been there for longest is taken to be right."""
        joins = self.view.joins
        senior = min(self.members, key=lambda seat: joins[seat.host].copied if seat.host in joins else -1)
        if not self.is_member or senior not in theirs:
            return
        for ours, seniors in zip(own.rates, theirs[senior].rates, strict=False):
            if not math.isclose(ours, seniors, rel_tol=1e-6):
                raise BadInputError(
                    f"In step {self.position.step}, this host's learning rate is {ours:g}, and that of the {senior} is "
                    f"{seniors:g}. Under this strategy, their weights would part for good. Let the rate go by the "
                    "run's step, as with LambdaLR(optimizer, lambda _: factor(optimizer.steps))."
                )

    def _confirm(self) -> None:
        with self._lock:
            if self.failure:
                return
            self._has_received = True
            for channel in self._channels.values() if self.is_member else ():
                channel.end()

    def _other_members(self) -> list[Seat]:
        return [seat for seat in self.members if seat != self._host.seat]

    def _reason_to_stop(self, peer: Seat) -> str | None:
        return self.failure or self._obstacle(self, peer)


def round_of(name: Name) -> tuple[Position, str] | None:
    """Gives the round that a channel belongs to, and the id of its view."""
    parts: Any = name
    return (Position(*parts[1:5]), parts[5]) if name[0] == _ROUND else None
