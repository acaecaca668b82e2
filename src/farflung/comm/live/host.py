"""One process of a host: its connection to the coordinator, and its links to the other hosts.

Those run in a thread of their own, so they go on while the process computes.
"""

import asyncio
import collections
import contextlib
import secrets
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from farflung.comm.live.addresses import is_loopback, is_wildcard, listen, parse_address, resolved, spelled, towards
from farflung.comm.live.connections import BROKEN, Outgoing, call, has_bbr, until_one_ends, until_silent, wait_for
from farflung.comm.live.link import Link
from farflung.comm.live.links import Links
from farflung.comm.live.messages import Notice, Seat, Status, View, pause_for
from farflung.comm.live.tls import tls_for
from farflung.comm.live.token import TOKEN, hosts_token
from farflung.comm.transport import Transport
from farflung.errors import BadInputError, PeerLostError, RunFailedError, first_line

_FIRST_PATIENCE = 10.0  # For the coordinator's silence, until it has named its own.
_SECONDS_TO_SAY_GOODBYE = 2.0
_MOST_VIEWS = 4096
_MOST_BROKEN = 64


class Host:
    """The coordinator takes the process of `rank` 0 for the whole host.

    Args:
        say: gets the news, also from another thread.

    Attributes:
        notice: the coordinator's latest.
        views: all that its notices have had, of which the newest is the last.
        on_notice: is called in the other thread after each notice, and holds the `lock`.
        call_failure: why the last call of the coordinator failed.
    """

    def __init__(
        self,
        join: str,
        bind: str | None,
        advertise: str | None,
        nodes: range,
        timeout: float,
        say: Callable[[str], None],
        rank: int = 0,
    ) -> None:
        self._rank = rank
        self._coordinator = parse_address("join", join)
        self.timeout = timeout
        self.say = say if rank == 0 else lambda news: None
        self._open_port(bind, advertise, nodes)
        self.notice = Notice(protocol=2, heartbeat_timeout=_FIRST_PATIENCE)
        self.views: collections.deque[View] = collections.deque(maxlen=_MOST_VIEWS)
        self.on_notice: Callable[[Notice], None] = lambda notice: None
        self.lock = threading.RLock()
        self.call_failure: BaseException | None = None
        self._heard = time.monotonic()
        self._refusal: str | None = None
        self._failure: BaseException | None = None
        self._was_let_in = False
        self._thread: threading.Thread | None = None

    def _open_port(self, bind: str | None, advertise: str | None, nodes: range) -> None:
        """A host's further processes take the ports after the one that is given."""
        targets = resolved("join", self._coordinator)
        public = parse_address("advertise", advertise) if advertise else None
        if public and is_wildcard(resolved("advertise", public)[0]):
            raise BadInputError(
                f"advertise is the address that other hosts call, so it cannot be {public[0]}. Name one."
            )
        if bind:
            own, port = resolved("bind", parse_address("bind", bind))[0]
        else:
            own = towards(targets)
            port = public[1] if public else 0
        if max(port, public[1] if public else 0) + self._rank > 65535:
            raise BadInputError("Each process of a host takes a port of its own, up to 65535. Choose a lower one.")
        self._tls = tls_for(hosts_token(is_loopback([*targets, (own, port)])))
        self._listener = listen((own, port and port + self._rank))
        if public:
            address = public[0], public[1] + self._rank
        else:
            address = towards(targets) if is_wildcard((own, port)) else own, self._listener.getsockname()[1]
        self.seat = Seat(secrets.token_hex(8), nodes.start, nodes.stop, (address,), has_bbr())

    def unite(self, processes: Transport) -> None:
        """Makes these processes one host, before it enters."""
        names, addresses = zip(*processes.share([self.seat.host, self.seat.addresses[0]]), strict=True)
        self.seat = self.seat._replace(host=names[0], addresses=tuple(map(tuple, addresses)))

    def enter(self, facts: dict[str, Any], **status: Any) -> None:
        """Asks the coordinator for a place. All hosts must have the same `facts`."""
        self._status = Status(seat=self.seat, rank=self._rank, **status)
        self._facts = facts
        self._heard = time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._has_news = asyncio.Event()
        self._leaving = asyncio.Event()
        self.links = Links(
            self._loop, self.seat, self._rank, self._coordinator, self._tls, self._patience, self._note_loss
        )
        self._thread = threading.Thread(target=self._run, name="farflung-network", daemon=True)
        self._thread.start()

    def leave(self, finished: bool = False, has_result: bool = False) -> None:
        """Tells the coordinator, so that nobody waits for this host. A result first reaches all who are to get it."""
        if self._thread:
            self._parting = finished, None if finished or has_result else _SECONDS_TO_SAY_GOODBYE
            self._soon(self._leaving.set)
            self._thread.join()
        self._thread = None
        self._listener.close()

    def note(self, **changes: Any) -> None:
        """Changes the status, which goes to the coordinator with the next heartbeat."""
        with self.lock:
            self._status = self._status.model_copy(update=changes)

    def post(self, **changes: Any) -> None:
        """Changes the status, and sends it at once."""
        self.note(**changes)
        self._soon(self._has_news.set)

    def report_broken(self, ticket: str) -> None:
        with self.lock:
            if ticket not in self._status.broken:
                self.post(broken=[*self._status.broken[-_MOST_BROKEN:], ticket])

    def note_view(self, view: View) -> None:
        with self.lock:
            last = self.views[-1] if self.views else None
            if not last or view.number > last.number or (view.number == 1 and view.id != last.id):
                self.views.append(view)

    def link_to_coordinator(self) -> Link:
        """Opens one that serves only for measuring."""

        async def carry() -> None:
            try:
                connection = await call(self._coordinator, "probe", self._tls.client, self._patience())
            except BROKEN:
                link.lose()
            else:
                await link.carry(connection, is_direct=True)

        link = self.links.to("coordinator")
        asyncio.run_coroutine_threadsafe(carry(), self._loop)
        return link

    def outside(self) -> str | None:
        """Gives None once this host is in the run. Until then it gives the reason, which is empty if none is known."""
        self.raise_if_refused()
        return None if self._was_let_in else self.silence() or ""

    def raise_if_refused(self) -> None:
        if refusal := self.refusal():
            raise BadInputError(refusal)

    def refusal(self) -> str | None:
        if self._failure:
            raise RunFailedError(
                f"This host's connections have failed: {first_line(self._failure)}."
            ) from self._failure
        return self._refusal

    def silence(self, seconds: float | None = None) -> str | None:
        """Gives a reason if the coordinator has not been heard for so long, or else for its own timeout."""
        silent = time.monotonic() - self._heard > (seconds or self._patience())
        return f"the coordinator at {spelled(self._coordinator)} does not answer" if silent else None

    def timed_out(self, reason: str) -> PeerLostError:
        return PeerLostError(f"Gave up after {self.timeout:g} s, since {reason}. Mend that, or raise the timeout.")

    def _patience(self) -> float:
        return self.notice.heartbeat_timeout

    def _soon(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The thread has ended.
            self._loop.call_soon_threadsafe(function)

    # The other thread.

    def _run(self) -> None:
        """Not through `asyncio.run`, whose cleaning up starts a thread, which it cannot while Python exits."""
        try:
            self._loop.run_until_complete(self._stay())
        except BaseException as error:
            self._failure = error
        finally:
            while tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(tasks))
            self._loop.run_until_complete(asyncio.sleep(0.01))  # Sockets are closed in later turns of the loop.
            self._loop.close()

    async def _stay(self) -> None:
        stop_listening = await self.links.listen(self._listener)
        try:
            await until_one_ends(self._keep_in_touch(), self._part())
        finally:
            stop_listening()

    async def _part(self) -> None:
        await self._leaving.wait()
        finished, patience = self._parting
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.links.flush(), patience)
        if self._was_let_in and not self.silence():
            self.post(left=True, finished=finished)
            await asyncio.sleep(_SECONDS_TO_SAY_GOODBYE)  # The coordinator hangs up before that.

    async def _keep_in_touch(self) -> None:
        while True:
            try:
                connection = await call(self._coordinator, "host", self._tls.client, max(self._patience(), 3))
            except BROKEN as error:
                self._note_failed_call(error)
            else:
                with contextlib.ExitStack() as exits:
                    exits.callback(connection.transport.abort)
                    silent = until_silent([connection], self._patience)
                    await until_one_ends(self._read(connection), self._write(connection), silent)
            if self._status.left:
                return
            await asyncio.sleep(pause_for(self._patience()))

    def _note_failed_call(self, error: BaseException) -> None:
        """One wrong certificate may be a stranger's on the way, so only a second in a row is the token's fault."""
        failures = error, self.call_failure
        if all(isinstance(each, ssl.SSLCertVerificationError) for each in failures) and not self._was_let_in:
            self._refusal = f"This host's {TOKEN} is not the coordinator's. Set the same one for both."
        self.call_failure = error

    async def _write(self, connection: Outgoing) -> None:
        while True:
            self._has_news.clear()
            await connection.send(self._full_status().model_dump_json(exclude_defaults=True))
            await wait_for(self._has_news, pause_for(self._patience()))

    def _full_status(self) -> Status:
        """Gives the status with what the coordinator lacks, as it does at first and after its restart."""
        with self.lock:
            known = self.notice.view
            own = self.views[-1] if self.views and self.seat in self.views[-1].seats else None
            view = own if own and (not known or known.number < own.number) else None
            facts = None if self.seat in self.notice.present or self._rank else self._facts
            return self._status.model_copy(update={"facts": facts, "view": view})

    async def _read(self, connection: Outgoing) -> None:
        async for text in connection:
            self._heard = time.monotonic()
            self.call_failure = None
            if not text:
                continue
            try:
                notice = Notice.model_validate_json(text)
            except ValidationError:
                self._refusal = "The coordinator runs another version of farflung. Install the same one."
            else:
                self._take(notice)
            self.links.bell.ring()

    def _take(self, notice: Notice) -> None:
        before = self.notice
        with self.lock:
            self.notice = notice
            if notice.view:
                self.note_view(notice.view)
            self.on_notice(notice)
        if reason := notice.refused.get(self.seat.host):
            self._refusal = f"The coordinator refuses this host: {reason}."
        visitors = [seat for seat, _ in notice.visitors]
        if self.seat in notice.present:
            self._tell_who_came_and_went(before.present if self._was_let_in else [], notice.present)
        if self.seat in notice.present + visitors:
            self._was_let_in = True
            self.links.keep(self._peers(notice.present, visitors), notice.has_bbr)
        else:
            self._has_news.set()

    def _peers(self, present: list[Seat], visitors: list[Seat]) -> list[Seat]:
        """An asynchronous host talks only to the server, which has node 0. Only first ranks talk to visitors."""
        if self._status.role == "asynchronous" and self.seat.first:
            present = [seat for seat in present if seat.first == 0]
        return [seat for seat in present + (visitors if self._rank == 0 else []) if seat != self.seat]

    def _note_loss(self, host: str) -> None:
        """Tells the coordinator whose messages are gone. A listener leaves that to the members."""
        with self.lock:
            view = self.views[-1] if self.views else None
            if not view or self._leaving.is_set():
                return
            peer = next((seat for seat in view.seats if seat.host == host), None)
            is_member = self.seat in view.seats and view.join_id(self.seat) in (None, self._status.entered)
            if not (peer and is_member):
                return
            self.report_broken(view.ticket_of(peer))
            if view.counts_on(peer):
                self.report_broken(view.id)

    def _tell_who_came_and_went(self, before: list[Seat], now: list[Seat]) -> None:
        for seats, others, news in ((before, now, "has left"), (now, before, "is here")):
            for seat in [seat for seat in seats if seat not in others and seat != self.seat]:
                self.say(f"The {seat} {news}.")
