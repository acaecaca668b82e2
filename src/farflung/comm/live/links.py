"""One attempt's connections between its hosts."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

from farflung.comm.live.handshake import Handshake
from farflung.comm.live.link import Link
from farflung.comm.live.messages import Attempt, Seat

_POLL = 0.02


class Links:
    """A host calls those after it in the attempt, and is called by those before it."""

    def __init__(self, attempt: Attempt, handshake: Handshake) -> None:
        self._attempt = attempt
        self._handshake = handshake
        self._own = handshake.own
        self._silence = handshake.silence
        self._links: dict[str, Link] = {}
        self._lock = threading.Lock()
        self._open = True
        self._progress = socket.socketpair()

    def __getitem__(self, seat: Seat) -> Link:
        return self._links[seat.host]

    def connect(self, listener: socket.socket, is_present: Callable[[Seat], bool]) -> list[Seat]:
        """Gives the peers that it could not connect to."""
        seats = self._attempt.seats
        deadline = time.monotonic() + self._silence
        for seat in seats[seats.index(self._own) + 1 :]:
            threading.Thread(target=self._call, args=[seat], daemon=True).start()
        while missing := [seat for seat in seats if seat != self._own and seat.host not in self._links]:
            if time.monotonic() > deadline or not all(map(is_present, missing)):
                return missing if all(map(is_present, missing)) else [seat for seat in missing if not is_present(seat)]
            for ready in select.select([listener, self._progress[0]], [], [], _POLL)[0]:
                with contextlib.suppress(OSError):
                    if ready is listener:
                        threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True).start()
                    else:
                        ready.recv(1024)
        return []

    def end(self) -> None:
        """Tells the other members that nothing follows."""
        if self._own in self._attempt.members:
            for seat in self._attempt.members:
                if seat != self._own:
                    self[seat].end()

    def take_for_healing(self) -> list[Link]:
        """Gives this host's links between the first member and the joiners, which then outlast the attempt."""
        donor = self._attempt.members[0]
        peers = self._attempt.joiners if self._own == donor else [donor] if self._own in self._attempt.joiners else []
        with self._lock:
            return [self._links.pop(seat.host) for seat in peers]

    def close(self) -> None:
        with self._lock:
            self._open = False
            for link in self._links.values():
                link.close()
            for end in self._progress:
                end.close()

    def _call(self, seat: Seat) -> None:
        if link := self._handshake.call(seat):
            self._keep(seat.host, link)

    def _answer(self, connection: socket.socket) -> None:
        if caller := self._handshake.answer(connection):
            self._keep(*caller)

    def _keep(self, host: str, link: Link) -> None:
        with self._lock:
            if self._open:
                self._links[host] = link
                self._progress[1].send(b".")
            else:
                link.close()
