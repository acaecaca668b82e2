"""Who is let into a run, and who is still there."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from farflung._util.differences import first_difference
from farflung.comm.live.addresses import Address
from farflung.comm.live.messages import UNTRAINED, Status, Version, pause_for

_ENDED = (
    "the run has ended without it. Copy the result from a host that finished. "
    "For a new run, restart the coordinator and give the hosts new folders"
)


class Roster:
    """Keeps the last status of each host.

    Attributes:
        present: those that were let in.
        visitors: those that only measure the links.
        changed: when a host last came or went.
    """

    def __init__(self, heartbeat_timeout: float, say: Callable[[str], None]) -> None:
        self._timeout = heartbeat_timeout
        self._say = say
        self.changed = 0.0
        self.present: dict[str, Status] = {}
        self.visitors: dict[str, Status] = {}
        self.refused: dict[str, str] = {}
        self._heard: dict[str, float] = {}
        self._asked: dict[str, float] = {}
        self._origins: dict[str, str] = {}
        self._facts: dict[str, Any] = {}
        self._ended: tuple[Version, dict[str, Any]] | None = None
        self._finishing = set[str]()
        self._finishers = set[int]()

    @property
    def is_full(self) -> bool:
        held = sum(len(each.seat.nodes) for each in self.present.values())
        return any(each.num_nodes == held for each in self.present.values())

    @property
    def is_ending(self) -> bool:
        """Whether a host has finished, and others of its run are still there."""
        return bool(self._finishing & self.present.keys())

    def update(self, statuses: Iterable[tuple[Status, Address]], in_view: Collection[str], now: float) -> None:
        """Takes statuses, each with the address that it came from. The hosts `in_view` have a part in the rounds."""
        newcomers = {}
        for status, origin in statuses:
            host = status.seat.host
            self._heard[host] = now
            self._origins[host] = origin[0]
            if status.role == "visitor":
                self.visitors[host] = status
            elif host in self.present:
                self.present[host] = status
            elif host not in self.refused:
                newcomers[host] = status
        self.visitors = {host: each for host, each in self.visitors.items() if not each.left}
        # Those who leave go first, so that a newcomer is not compared with a run that is over.
        for status in [each for each in self.present.values() if each.left]:
            self._remove(status, "has finished" if status.finished else "has left", now)
            if status.finished and status.version:
                self._finishers.update(status.seat.nodes)
                self._ended = status.version, self._facts
                self._finishing = {*self.present}
        # Of hosts that arrive together, the one that has come furthest says what the run is.
        for status in sorted(newcomers.values(), key=lambda each: (each.reached, -each.seat.first), reverse=True):
            if status.facts is not None and not status.left:
                self._consider(status, status.facts, now)
        if self._ended:
            self._refuse_the_late(self._ended[0], in_view, now)
        self._remove_the_silent(now)

    def _remove_the_silent(self, now: float) -> None:
        for host in [host for host, heard in self._heard.items() if now - heard > self._timeout]:
            for known in (self._heard, self._asked, self._origins, self.refused, self.visitors):
                known.pop(host, None)
            if host in self.present:
                self._remove(self.present[host], f"has been silent for {self._timeout:g} s", now)

    def _consider(self, status: Status, facts: dict[str, Any], now: float) -> None:
        seat = status.seat
        asked = self._asked.setdefault(status.seat.host, now)
        rivals = [
            each.seat for each in self.present.values() if each.seat.first < seat.stop and seat.first < each.seat.stop
        ]
        if self.is_ending:
            return  # It may be for the next run, so it waits until this one's hosts have gone.
        if self.present and (difference := first_difference(self._facts, facts, "in the run", "here")):
            self._refuse(status, f"{difference}. Give every host the same settings, model and data")
        elif self._comes_after_the_end(status, facts):
            self._refuse(status, _ENDED)
        elif not rivals:
            self.present[seat.host] = status
            self._facts = facts
            self.changed = now
            del self._asked[seat.host]
            self._finishers.clear()
            self._announce(f"The {seat} has joined from {self._origins[seat.host]}.")
        # The rival may be this host before a restart. Then it stays silent, and its place becomes free.
        elif any(self._heard[rival.host] > asked + 4 * pause_for(self._timeout) for rival in rivals):
            taken = max(seat.first, rivals[0].first)
            origin = self._origins[rivals[0].host]
            self._refuse(status, f"node {taken} is in use by the host at {origin}. Choose other nodes")

    def _comes_after_the_end(self, status: Status, facts: dict[str, Any]) -> bool:
        """A host with an empty disk is taken for the start of a new run only if its nodes finished the last one."""
        if not self._ended or self._ended[1] != facts:
            return False
        if not status.version or status.version.position == UNTRAINED:
            return bool(self._finishers) and status.seat.first not in self._finishers
        return status.version.run == self._ended[0].run and status.version.position < self._ended[0].position

    def _refuse_the_late(self, last: Version, in_view: Collection[str], now: float) -> None:
        """Refuses the hosts that were present at the end, and neither have the result nor are about to get it."""
        for host in self._finishing & self.present.keys():
            status = self.present[host]
            has_result = status.version and status.version.position == last.position
            if status.role == "lock step" and not (has_result or host in in_view):
                self._remove(status, "is too late", now)
                self._refuse(status, _ENDED)

    def _refuse(self, status: Status, reason: str) -> None:
        self.refused[status.seat.host] = reason
        self._say(f"Refused the {status.seat} at {self._origins[status.seat.host]}: {reason}.")

    def _remove(self, status: Status, reason: str, now: float) -> None:
        del self.present[status.seat.host]
        self.changed = now
        self._announce(f"The {status.seat} {reason}.")

    def _announce(self, news: str) -> None:
        spans = [
            str(seat).split()[-1]
            for seat in sorted((each.seat for each in self.present.values()), key=lambda seat: seat.first)
        ]
        self._say(f"{news} Nodes present: {', '.join(spans) or 'none'}.")
