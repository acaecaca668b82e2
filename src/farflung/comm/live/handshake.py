"""Opens a link on which each side has proved that it knows the token."""

import contextlib
import dataclasses
import secrets
import socket

from farflung.comm.live.key import Key
from farflung.comm.live.link import Link
from farflung.comm.live.messages import Seat
from farflung.errors import PeerLostError

_HOST_BYTES = 16
_NONCE_BYTES = 16
_PROOF_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Handshake:
    """Both sides must name the same `purpose`, so that a proof is good for no other."""

    own: Seat
    key: Key
    purpose: str
    silence: float
    rank: int = 0

    def call(self, seat: Seat) -> Link | None:
        try:
            link = Link(socket.create_connection(seat.address_of(self.rank), self.silence), self.silence)
        except OSError:
            return None
        with contextlib.suppress(PeerLostError):
            link.send(memoryview(greeting := self.own.host.encode() + secrets.token_bytes(_NONCE_BYTES)))
            reply = bytes(link.receive(_NONCE_BYTES + _PROOF_BYTES))
            said = self.purpose.encode(), seat.host.encode(), greeting, reply[:_NONCE_BYTES]
            if self.key.accepts(reply[_NONCE_BYTES:], b"answer", *said):
                link.send(memoryview(self.key.proof(b"call", *said)))
                return link
        link.close()
        return None

    def answer(self, connection: socket.socket) -> tuple[str, Link] | None:
        """Also gives the id of the host that has called."""
        try:
            link = Link(connection, self.silence)
        except OSError:
            connection.close()
            return None
        with contextlib.suppress(PeerLostError):
            greeting = bytes(link.receive(_HOST_BYTES + _NONCE_BYTES))
            nonce = secrets.token_bytes(_NONCE_BYTES)
            said = self.purpose.encode(), self.own.host.encode(), greeting, nonce
            link.send(memoryview(nonce + self.key.proof(b"answer", *said)))
            if self.key.accepts(bytes(link.receive(_PROOF_BYTES)), b"call", *said):
                return greeting[:_HOST_BYTES].decode(), link
        link.close()
        return None
