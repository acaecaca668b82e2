"""Which state is the run's, who takes part in the next round, and whether that round counts.

Only one attempt is under way at a time, and hosts commit it only on the arbiter's word. So two sides of a split network
cannot both commit.
"""

import collections
import dataclasses
import secrets
from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import Field

from farflung._util.validation import Count, NonNegative
from farflung.comm.live.messages import OPENING, UNTRAINED, Attempt, Notice, Seat, Status, Version
from farflung.comm.live.roster import Roster

_TIMEOUTS_APART = 10  # Then two hosts that could not connect try again.


@dataclasses.dataclass(frozen=True)
class Rules:
    min_hosts: Annotated[Count, Field(description="the run goes on while so many hosts are present")] = 1
    heartbeat_timeout: Annotated[
        float, Field(ge=0.5, le=3600, description="a host that is silent so long has left")
    ] = 10
    grace_period: Annotated[NonNegative, Field(description="how long a round waits for hosts that are late")] = 60
    fill_time: Annotated[NonNegative, Field(description="how long the start waits for a further host")] = 20


class Arbiter:
    def __init__(self, rules: Rules, say: Callable[[str], None]) -> None:
        self._rules = rules
        self._say = say
        self._roster = Roster(rules.heartbeat_timeout, say)
        self._newest: Version | None = None
        self._attempt: Attempt | None = None
        self._obstacle: str | None = None
        self._first_ready: float | None = None
        self._apart: dict[frozenset[str], float] = {}

    def decide(self, statuses: Iterable[Status], now: float) -> Notice:
        roster = self._roster
        roster.update(statuses, now)
        if self._attempt:
            self._count_votes(self._attempt, now)
        obstacle = (self._choose_newest(now) or self._start(now)) if roster.present and not self._attempt else None
        if obstacle and obstacle != self._obstacle:
            self._say(f"Waiting: {obstacle}.")
        self._obstacle = obstacle
        return Notice(
            heartbeat_timeout=self._rules.heartbeat_timeout,
            min_hosts=self._rules.min_hosts,
            present=[each.seat for each in roster.present.values()],
            refused=roster.refused,
            newest=self._newest,
            attempt=self._attempt,
            obstacle=obstacle,
        )

    def _count_votes(self, attempt: Attempt, now: float) -> None:
        """A host that has gone has no say. If the others finished, they had all that they needed from it."""
        present = self._roster.present
        cast = {seat.host: present[seat.host].vote for seat in attempt.seats if seat.host in present}
        votes = {host: vote for host, vote in cast.items() if vote and vote.attempt == attempt.result.id}
        if len(votes) < len(cast):
            return
        self._attempt = None
        if votes and all(vote.yes for vote in votes.values()):
            self._newest = attempt.result
            self._first_ready = None
        for host, vote in votes.items():
            for peer in present.keys() & vote.unreachable:
                self._say(f"The {present[host].seat} cannot connect to the {present[peer].seat}.")
                self._apart[frozenset((host, peer))] = now

    def _choose_newest(self, now: float) -> str | None:
        """Gives the obstacle, if a host with a newer state than any here may still come."""
        roster = self._roster
        known = self._newest = None if self._newest and self._newest.position == UNTRAINED else self._newest
        best = max(
            roster.present.values(),
            key=lambda each: (self._version_of(each).position, self._holds(each), -each.seat.first),
        )
        version = self._version_of(best)
        if not (known and (version == known or version.position > known.position)):
            if not roster.is_full and now - roster.changed < self._rules.fill_time:
                return (
                    f"further hosts may still come, within the coordinator's fill time of {self._rules.fill_time:g} s"
                )
            if known and not known.position.closing:
                self._say(f"No host has the state of step {known.position.step} any more, so the run goes back.")
        self._newest = version
        return None

    def _start(self, now: float) -> str | None:
        """Starts an attempt if it is time for one. Gives the obstacle, if there is one."""
        rules = self._rules
        present = [*self._roster.present.values()]
        newest = self._newest
        assert newest
        ready = [each for each in present if each.waiting and each.due and each.version == newest]
        self._first_ready = (self._first_ready or now) if ready else None
        if len(present) < rules.min_hosts:
            self._first_ready = None
            return f"the run needs {rules.min_hosts} hosts, and has {len(present)}"
        healing = [each.healing for each in present if each.healing]
        if any(position.has_ended_before(each.due) for position in healing for each in ready if each.due):
            self._first_ready = None  # A transfer may take long, and neither of its ends is late for that.
            return None
        some_are_late = len(ready) < sum(map(self._holds, present))
        if not ready or (some_are_late and now - (self._first_ready or now) < rules.grace_period):
            return None
        due = collections.Counter(sorted(each.due for each in ready if each.due)).most_common(1)[0][0]
        members = [each.seat for each in ready if each.due == due]
        joiners = [
            each.seat
            for each in present
            if each.waiting and each.seat not in members and (each.due or not self._holds(each))
        ]
        joiners = [seat for seat in joiners if not self._is_committing(self._roster.present[seat.host])]
        members, joiners = self._connected(_by_node(members), _by_node(joiners), now)
        if len(members + joiners) + len(healing) < rules.min_hosts:
            return f"the run needs {rules.min_hosts} hosts, and the others are late or cannot be reached"
        for late in [each.seat for each in present if self._holds(each) and each not in ready]:
            self._say(f"The {late} is late, and is left behind. If that repeats, raise --grace-period.")
        name = secrets.token_hex(8)
        self._attempt = Attempt(Version(due, name, name if due == OPENING else newest.run), newest.id, members, joiners)
        return None

    def _connected(self, members: list[Seat], joiners: list[Seat], now: float) -> tuple[list[Seat], list[Seat]]:
        """Leaves out the hosts with the most broken links, until all that are left can reach each other."""
        since = now - _TIMEOUTS_APART * self._rules.heartbeat_timeout
        self._apart = {
            pair: at for pair, at in self._apart.items() if at > since and pair <= self._roster.present.keys()
        }
        kept = members + joiners
        while broken := [host for pair in self._apart if pair <= {seat.host for seat in kept} for host in pair]:
            last_member = kept[:1] if sum(seat in members for seat in kept) == 1 else []
            kept.remove(
                max(
                    reversed([seat for seat in kept if seat not in last_member]),
                    key=lambda seat: broken.count(seat.host),
                )
            )
        return [seat for seat in kept if seat in members], [seat for seat in kept if seat in joiners]

    def _is_committing(self, status: Status) -> bool:
        """Whether it has the newest state, and has not yet heard that this counts."""
        return bool(self._newest and status.vote and status.vote.yes and status.vote.attempt == self._newest.id)

    def _version_of(self, status: Status) -> Version:
        return self._newest if self._newest and self._is_committing(status) else status.version

    def _holds(self, status: Status) -> bool:
        return self._version_of(status) == self._newest


def _by_node(seats: list[Seat]) -> list[Seat]:
    return sorted(seats, key=lambda seat: seat.first)
