"""A host's side of a live run: it keeps in touch with the coordinator, and takes part in the attempts that it calls."""

import contextlib
import ipaddress
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

from pydantic import ValidationError

from farflung.comm.live.addresses import listen, parse_address, resolved, spelled, towards
from farflung.comm.live.board import COORDINATOR, Board, pause_for
from farflung.comm.live.handshake import Handshake
from farflung.comm.live.key import TOKEN, Key
from farflung.comm.live.link import Link
from farflung.comm.live.links import Links
from farflung.comm.live.messages import Attempt, Notice, Position, Seat, Status, Version, Vote
from farflung.comm.transport import LocalTransport, Transport
from farflung.errors import BadInputError, PeerLostError

_FIRST_PATIENCE = 10.0  # For the coordinator's silence, until it has named its own.
_SHORT_PAUSE = 0.005
_POLL = 0.1


class Round(Protocol):
    """What a host does in a round."""

    def attempt(self, attempt: Attempt, links: Links) -> None:
        """Does a member's part, and changes nothing that lasts. Raises a `PeerLostError` if a peer fails."""

    def discard(self) -> None:
        """Forgets the last attempt, however far it got."""

    def stalled(self) -> None:
        """It may be long until the next attempt."""

    def is_interrupted(self) -> bool:
        """Whether this process should wait no longer."""

    def stop(self) -> NoReturn:
        """Ends the wait, once any process of the host is interrupted."""


class Agreed(NamedTuple):
    """An attempt that counts. `healing_links` lead from its first member to the joiners, or from a joiner back."""

    attempt: Attempt
    healing_links: list[Link]


class _View(NamedTuple):
    """What the host's first process knows at one moment. All of its processes decide by that alone."""

    notice: Notice
    silence: str | None
    refusal: str | None
    now: float


class Host:
    """One process of a host. The one of `rank` 0 talks to the coordinator, and all make the same calls.

    `say` gets the news, also from another thread.
    """

    def __init__(
        self, join: str, bind: str | None, nodes: range, timeout: float, say: Callable[[str], None], rank: int = 0
    ) -> None:
        self._processes: Transport = LocalTransport()
        self._rank = rank
        self._coordinator = resolved("join", parse_address("join", join))
        self._key = Key(self._coordinator)
        self.timeout = timeout
        self.say = say if rank == 0 else lambda news: None
        address = resolved("bind", parse_address("bind", bind)) if bind else towards(self._coordinator)
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise BadInputError(f"bind is the address that other hosts call, so it cannot be {address[0]}. Name one.")
        name = secrets.token_hex(8)
        self._board = Board(self._coordinator, name, self._key)
        self.listener = listen((address[0], address[1] + rank) if bind else address)
        self.listener.setblocking(False)
        self.seat = Seat(name, nodes.start, nodes.stop, self.listener.getsockname()[:2])
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._notice = Notice(heartbeat_timeout=_FIRST_PATIENCE)
        self._heard = time.monotonic()
        self._refusal: str | None = None
        self._was_let_in = False
        self._working = False
        self._thread: threading.Thread | None = None

    def unite(self, processes: Transport) -> None:
        """Makes these processes one host, before it enters."""
        self._processes = processes
        names, addresses = zip(*processes.share([self.seat.host, self.seat.address]), strict=True)
        first, *further = map(tuple, addresses)
        self.seat = self.seat._replace(host=names[0], address=first, further_addresses=tuple(further))

    def enter(self, version: Version, num_nodes: int, facts: dict[str, Any]) -> None:
        """Asks the coordinator for a place. `version` names the state that this host has."""
        self._status = Status(seat=self.seat, num_nodes=num_nodes, version=version)
        self._facts = facts
        self._heard = time.monotonic()
        if self._rank == 0:
            self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
            self._thread.start()

    def leave(self, finished: bool = False) -> None:
        """Tells the coordinator, so that nobody waits for this host."""
        if self._thread:
            self.post(left=True, finished=finished)
            self._thread.join()
        self._thread = None
        self._board.close()
        self.listener.close()

    def post(self, **changes: Any) -> None:
        self._status = self._status.model_copy(update=changes)
        self._wake.set()

    @property
    def notice(self) -> Notice:
        """The coordinator's latest."""
        return self._notice

    def handshake(self, purpose: str) -> Handshake:
        return Handshake(self.seat, self._key, purpose, self._notice.heartbeat_timeout, self._rank)

    def outside(self) -> str | None:
        """Gives None once this host is in the run. Until then it gives the reason, which is empty if none is known."""
        self.raise_if_refused()
        return None if self._was_let_in else self._silence() or ""

    def raise_if_refused(self) -> None:
        if self._refusal:
            raise BadInputError(self._refusal)

    def meet(self, due: Position | None, work: Round) -> Agreed | None:
        """Attempts a round until one counts, as a member or else as a joiner. A joiner is then `healing`.

        If no round is `due`, and this host turns out to have the newest state, that gives None.
        """
        self.post(waiting=True, due=due)
        failed_at = None
        tried = None
        try:
            while attempt := self._next_attempt(due, tried, work):
                tried = attempt.result.id
                with contextlib.closing(Links(attempt, self.handshake(attempt.result.id))) as links:
                    failure = self._try(attempt, links, work)
                    if not failure:
                        self._post_outcome(attempt)
                        return Agreed(attempt, links.take_for_healing())
                self.say(f"The round at step {attempt.result.position.step} is tried again, since {failure}.")
                now = self._view().now
                failed_at = failed_at or now
                if now - failed_at > self.timeout:
                    raise self.timed_out(failure)
            return None
        finally:
            self.post(waiting=False, due=None)

    def _post_outcome(self, attempt: Attempt) -> None:
        if self.seat in attempt.joiners:
            self.post(healing=attempt.result.position, vote=None, waiting=False)
        else:
            self.post(version=attempt.result, vote=None, waiting=False)

    def _next_attempt(self, due: Position | None, tried: str | None, work: Round) -> Attempt | None:
        obstacle: str | None = None
        since = None
        has_saved = False
        view = self._view()
        while True:
            notice = view.notice
            if view.refusal:
                raise BadInputError(view.refusal)
            if any(self._processes.share(work.is_interrupted())):
                work.stop()
            if notice.attempt and self.seat in notice.attempt.seats and notice.attempt.result.id != tried:
                return notice.attempt
            if not due and notice.newest == self._status.version and self.seat in notice.present:
                return None
            before = obstacle
            obstacle = view.silence or notice.obstacle
            since = (since or view.now) if obstacle else None
            if obstacle and obstacle != before:
                self.say(f"Waiting for up to {self.timeout:g} s: {obstacle}.")
            if obstacle and not has_saved:
                has_saved = True
                work.stalled()
            if obstacle and since and view.now - since > self.timeout:
                raise self.timed_out(obstacle)
            view = self._view(after=view)

    def _view(self, after: _View | None = None) -> _View:
        """Gives how things stand. Unless there is news since `after`, it first waits a moment for some."""
        with self._changed:
            if after and after.notice is self._notice and self._rank == 0:
                self._changed.wait(_POLL)
            view = _View(self._notice, self._silence(), self._refusal, time.monotonic())
        if self._processes.size == 1:
            return view
        notice, *rest = self._processes.share([view.notice.model_dump_json(), *view[1:]])[0]
        if self._rank == 0:
            return view
        self._notice = Notice.model_validate_json(notice)
        return _View(self._notice, *rest)

    def _connect(self, attempt: Attempt, links: Links) -> list[Seat]:
        """Gives the hosts that any of this one's processes could not reach."""
        missing = links.connect(self.listener, lambda seat: seat in self._notice.present)
        hosts = {host for theirs in self._processes.share([seat.host for seat in missing]) for host in theirs}
        return [seat for seat in attempt.seats if seat.host in hosts]

    def _try(self, attempt: Attempt, links: Links, work: Round) -> str:
        """Gives the reason why the attempt does not count, if it does not."""
        unreachable: list[Seat] = []
        failure = "it broke off"
        self._working = True
        try:
            unreachable = self._connect(attempt, links)
            if unreachable:
                raise PeerLostError(f"the {unreachable[0]} cannot be reached")
            if self.seat in attempt.members:
                work.attempt(attempt, links)
            links.end()
            self._working = False
            self.post(vote=Vote(attempt.result.id, True, []))
            failure = self._verdict(attempt)  # The links stay open, since peers may still be reading.
        except PeerLostError as error:
            failure = str(error)
        finally:
            self._working = False
            if failure:
                links.close()
                self.post(vote=Vote(attempt.result.id, False, [seat.host for seat in unreachable]))
                work.discard()
        return failure

    def _verdict(self, attempt: Attempt) -> str:
        view = self._view()
        while view.notice.newest != attempt.result:
            if view.silence:
                return view.silence
            if view.notice.attempt != attempt and view.notice.newest:  # A new coordinator knows none at first.
                return "another host could not finish it"
            view = self._view(after=view)
        return ""

    def _silence(self) -> str | None:
        silent = time.monotonic() - self._heard > self._notice.heartbeat_timeout
        return f"the coordinator at {spelled(self._coordinator)} does not answer" if silent else None

    def timed_out(self, reason: str) -> PeerLostError:
        return PeerLostError(f"Gave up after {self.timeout:g} s, since {reason}. Mend that, or raise the timeout.")

    def _keep_in_touch(self) -> None:
        while True:
            self._wake.clear()
            status = self._status
            is_in = self.seat in self._notice.present
            if status.left and not self._was_let_in:
                return
            posts = self._board.exchange(
                status.model_copy(update={"facts": None if is_in else self._facts}).model_dump_json()
            )
            if status.left and (posts is None or COORDINATOR in posts or self._silence()):
                return
            self._read(posts or {})
            # A quorum needs everyone's post, so a host that waits for a decision posts again at once.
            eager = posts and self._status.waiting and not (self._working or self._notice.obstacle)
            self._wake.wait(_SHORT_PAUSE if eager else pause_for(self._notice.heartbeat_timeout))

    def _read(self, posts: dict[str, str]) -> None:
        with self._changed:
            self._changed.notify_all()
            if COORDINATOR in self._board.strangers and not self._was_let_in:
                self._refusal = f"This host's {TOKEN} is not the coordinator's. Set the same one for both."
            if COORDINATOR not in posts:
                return
            try:
                before = self._notice
                notice = Notice.model_validate_json(posts[COORDINATOR])
            except ValidationError:
                self._refusal = "The coordinator runs another version of farflung. Install the same one."
                return
            self._notice = notice
            self._heard = time.monotonic()
            if reason := notice.refused.get(self.seat.host):
                self._refusal = f"The coordinator refuses this host: {reason}."
            if self.seat in notice.present:
                self._tell_who_came_and_went(before.present if self._was_let_in else [], notice.present)
                self._was_let_in = True

    def _tell_who_came_and_went(self, before: list[Seat], now: list[Seat]) -> None:
        for seats, others, news in ((before, now, "has left"), (now, before, "is here")):
            for seat in [seat for seat in seats if seat not in others and seat != self.seat]:
                self.say(f"The {seat} {news}.")
