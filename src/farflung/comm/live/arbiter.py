"""Which state is the run's, and which hosts take part. It has a say only when that changes.

The hosts of a view take their rounds among themselves. Each confirms a round to all once it has all of its messages,
and applies the round once all have confirmed it. So if any host has applied a round, every host can.

After a fault, the arbiter halts the view and asks each host for the last round of which it has all messages. The
rounds up to the earliest answer count, and the next view takes the later ones again.
"""

import dataclasses
import secrets
from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import Field

from farflung._util.validation import Count, NonNegative
from farflung.comm.live.addresses import Address
from farflung.comm.live.messages import OWN_STATE, UNTRAINED, Answer, Call, Join, Notice, Seat, Status, Version, View
from farflung.comm.live.pace import Pace
from farflung.comm.live.roster import Roster


@dataclasses.dataclass(frozen=True)
class Rules:
    min_hosts: Annotated[Count, Field(description="the run goes on while so many hosts are present")] = 1
    heartbeat_timeout: Annotated[
        float, Field(ge=0.5, le=3600, description="a host that is silent so long has left")
    ] = 10
    grace_period: Annotated[NonNegative, Field(description="how long a round waits for hosts that are late")] = 60
    fill_time: Annotated[NonNegative, Field(description="how long the start waits for a further host")] = 20


class Arbiter:
    def __init__(self, rules: Rules, say: Callable[[str], None], has_bbr: bool) -> None:
        self._rules = rules
        self._say = say
        self._has_bbr = has_bbr
        self._roster = Roster(rules.heartbeat_timeout, say)
        self._pace = Pace()
        self._view: View | None = None
        self._call: Call | None = None
        self._called_at = 0.0
        self._recalled_at: float | None = None  # When it learnt the view from the hosts, after its own restart.
        self._has_decided = False
        self._has_begun = False
        self._committed: Version | None = None
        self._broken: set[str] = set()
        self._late: set[str] = set()
        self._quiet_at = 0.0
        self._obstacle: str | None = None

    def decide(self, statuses: Iterable[tuple[Status, Address]], now: float) -> Notice:
        statuses = list(statuses)
        for status, _ in statuses:
            self._learn_from(status, now)
        in_view = {seat.host for seat in self._view.seats} if self._view else set()
        in_view -= {host for host, status in self._roster.present.items() if self._has_dropped_out(status)}
        self._roster.update([each for each in statuses if each[0].rank == 0], in_view, now)

        roles = {status.role for status in self._roster.present.values()}
        obstacle = None
        if "lock step" in roles:
            obstacle = self._advance(now)
        elif roles:
            obstacle = (None if self._has_begun else self._filling(now)) or self._too_few(len(self._roster.present))
        self._has_begun = bool(roles) and (self._has_begun or not obstacle)
        if self._roster.is_ending:  # The last hosts need nobody else.
            obstacle = None
        if obstacle and obstacle != self._obstacle:
            self._say(f"Waiting: {obstacle}.")
        self._obstacle = obstacle
        return Notice(
            protocol=2,
            heartbeat_timeout=self._rules.heartbeat_timeout,
            has_bbr=self._has_bbr,
            min_hosts=self._rules.min_hosts,
            present=[each.seat for each in self._roster.present.values()],
            visitors=[(each.seat, each.finished) for each in self._roster.visitors.values()],
            refused=dict(self._roster.refused),
            view=self._view,
            call=self._call,
            committed=self._committed if self._call and self._call.halts else None,
            obstacle=obstacle,
        )

    def _learn_from(self, status: Status, now: float) -> None:
        if status.view and not self._has_decided and (not self._view or status.view.number > self._view.number):
            self._view = status.view
            self._recalled_at = now
            self._open_call(now, halts=True)  # The last coordinator's decisions may have reached only some.
        self._broken.update(status.broken)
        version = status.version
        is_of_this_view = version and self._view and version.id == self._view.id
        if version and is_of_this_view and (not self._committed or version.position > self._committed.position):
            self._committed = version

    def _advance(self, now: float) -> str | None:
        """Gives the obstacle, if there is one."""
        if not (self._call and self._call.halts):
            if self._must_halt(now):
                self._open_call(now, halts=True)
            else:
                self._manage_joins(now)
                return None
        return self._make_view(now)

    def _open_call(self, now: float, halts: bool) -> None:
        self._call = Call(secrets.token_hex(8), self._view.id if self._view else None, halts)
        self._called_at = now

    # The hosts, by their part in the view.

    def _seated(self) -> list[Status]:
        """Those of the view that are still able to take part."""
        present = self._roster.present
        statuses = [present[seat.host] for seat in self._view.seats if seat.host in present] if self._view else []
        return [each for each in statuses if not (self._has_dropped_out(each) or each.seat.host in self._late)]

    def _members(self) -> list[Status]:
        return [each for each in self._seated() if not self._open_join(each)]

    def _joiners(self) -> list[Status]:
        return [each for each in self._seated() if self._open_join(each)]

    def _outsiders(self) -> list[Status]:
        seated = {each.seat.host for each in self._seated()}
        return [each for host, each in self._roster.present.items() if each.is_outside and host not in seated]

    def _open_join(self, status: Status) -> Join | None:
        join = self._view.joins.get(status.seat.host) if self._view else None
        return join if join and status.entered != join.id else None

    def _has_dropped_out(self, status: Status) -> bool:
        if not self._view:
            return False
        join = self._open_join(status)
        return status.renounced == self._view.ticket_of(status.seat) or bool(join and join.id in self._broken)

    def _answer_of(self, status: Status) -> Answer | None:
        return status.answer if status.answer and self._call and status.answer.call == self._call.id else None

    # A new view.

    def _must_halt(self, now: float) -> bool:
        view = self._view
        if not view or view.id in self._broken:
            return True
        members = self._members()
        for status in self._pace.late(members, now - self._rules.grace_period, now):
            self._late.add(status.seat.host)
            self._say(f"The {status.seat} is late, and is left behind. If that repeats, raise --grace-period.")
        seated = {each.seat.host for each in self._seated()}
        needed = [seat for seat in view.seats if view.counts_on(seat)]
        reached = max((each.reached for each in members), default=UNTRAINED)
        newest = self._newest_outside()
        return (
            any(seat.host not in seated for seat in needed)
            or len(seated) < self._rules.min_hosts
            or bool(newest and _is_shared(newest) and newest.position > reached)
        )

    def _make_view(self, now: float) -> str | None:
        """Makes one, once the hosts have answered the call that halts. Gives the obstacle, if there is one."""
        present = self._roster.present
        if self._roster.is_ending and not self._members():
            return None
        is_restarted = self._recalled_at is not None and now - self._recalled_at < self._rules.heartbeat_timeout
        if is_restarted and self._view and any(seat.host not in present for seat in self._view.seats):
            return None  # They have yet to find this coordinator.
        if too_few := self._too_few(len(present)):
            self._called_at = now
            return too_few
        if not self._have_answered(self._members(), now):
            return None
        members = [each for each in self._members() if self._has_of(each)]
        joiners = self._joiners()
        if joiners and not members:
            return None  # Each is about to enter with what it has got, or to give up.

        have = sorted(filter(None, map(self._has_of, members)))
        newest = self._newest_outside()
        goes_on = bool(have) and not (newest and _is_shared(newest) and newest.position > have[-1].position)
        cut = have[0] if goes_on else newest
        if not cut:
            return "no host has the run's state"
        if not goes_on:
            members = []
            joiners = []
            if filling := self._filling(now):
                self._called_at = now
                return filling

        outsiders = self._outsiders()
        returning = [each for each in outsiders if each.version == cut]
        if not self._have_answered(returning, now):
            return None
        members += [each for each in returning if self._has_of(each) == cut]
        newcomers = [each for each in outsiders if each not in returning]
        if not members or len(members + joiners + newcomers) < self._rules.min_hosts:
            return f"the run needs {self._rules.min_hosts} hosts, and the others are late"
        self._begin_view(cut, goes_on, members, joiners, newcomers)
        return None

    def _begin_view(
        self, cut: Version, goes_on: bool, members: list[Status], joiners: list[Status], newcomers: list[Status]
    ) -> None:
        """If it `goes_on` from the last view, it keeps that one's joins."""
        assert self._call
        last = self._view
        known = self._committed
        if not goes_on and known and known.position > cut.position and not known.position.closing:
            self._say(f"No host has the state of step {known.position.step} any more, so the run goes back.")
        staying = {each.seat.host for each in self._seated()} & {each.seat.host for each in members + joiners}
        name = secrets.token_hex(8)
        view = View(
            id=name,
            number=last.number + 1 if last else 1,
            parent=last.id if last and goes_on else None,
            cut=cut,
            run=cut.run or name,
            call=self._call.id,
            seats=_by_node(each.seat for each in members + joiners),
            joins={host: join for host, join in last.joins.items() if host in staying} if last else {},
        )
        # The members wait for joiners only if the run has stood still anyway, or cannot do without them.
        at_once = not goes_on or cut.position == UNTRAINED or len(members) < self._rules.min_hosts
        self._view = self._with_joins(view, members, joiners if at_once else [], newcomers, at_once)
        self._committed = None if cut.position == UNTRAINED else cut
        self._call = None
        self._recalled_at = None
        self._has_decided = True
        self._broken &= {join.id for join in view.joins.values()}
        self._late.clear()
        self._pace = Pace()

    def _has_of(self, status: Status) -> Version | None:
        answer = self._answer_of(status)
        return answer.has if answer else None

    def _have_answered(self, statuses: list[Status], now: float) -> bool:
        """Says whether all of them have, or have had their time."""
        missing = [each for each in statuses if not self._answer_of(each)]
        return not missing or now - self._called_at > self._rules.grace_period + self._rules.heartbeat_timeout

    def _newest_outside(self) -> Version | None:
        ranked = [
            (each.version.position, _is_shared(each.version), -each.seat.first, each.version)
            for each in self._outsiders()
            if each.version
        ]
        return max(ranked)[-1] if ranked else None

    def _filling(self, now: float) -> str | None:
        fill_time = self._rules.fill_time
        if self._roster.is_full or now - self._roster.changed >= fill_time:
            return None
        return f"further hosts may still come, within the coordinator's fill time of {fill_time:g} s"

    def _too_few(self, count: int) -> str | None:
        least = self._rules.min_hosts
        return f"the run needs {least} hosts, and has {count}" if count < least else None

    # Joins, while the view goes on.

    def _manage_joins(self, now: float) -> None:
        view = self._view
        assert view
        seats = [each.seat for each in self._seated()]
        if seats != view.seats:  # Only listeners have gone, for whom nobody waits.
            joins = {seat.host: view.joins[seat.host] for seat in seats if seat.host in view.joins}
            self._view = view.model_copy(update={"number": view.number + 1, "seats": seats, "joins": joins})
            return

        members = self._members()
        joiners = self._joiners()
        if self._roster.is_ending or not members or any(view.counts_on(each.seat) for each in joiners):
            return  # One that is entering would not answer, and might be past the step that the others agree on.
        is_crowded = any(each.is_crowded for each in members + joiners)
        entering = [each for each in joiners if self._pace.has_caught_up(each, members, now) or is_crowded]
        newcomers = self._outsiders()
        # A donor's state is whole only once its messages have arrived, and it should not stand still for them.
        if not newcomers or not any(each.is_sending for each in members):
            self._quiet_at = now
        is_good_time = self._quiet_at == now or now - self._quiet_at > self._rules.heartbeat_timeout
        if not self._call and (entering or (newcomers and is_good_time)):
            self._open_call(now, halts=False)
        elif self._call and all(map(self._answer_of, members)):
            view = view.model_copy(update={"number": view.number + 1, "call": self._call.id})
            self._view = self._with_joins(view, members, entering, newcomers, at_once=False)
            self._call = None

    def _with_joins(
        self, view: View, members: list[Status], entering: list[Status], newcomers: list[Status], at_once: bool
    ) -> View:
        """Gives the view in which these enter, and those get their state, after a step that no member has passed."""
        step = max(answer.promise for answer in map(self._answer_of, members) if answer)
        joins = dict(view.joins)
        donor = min(members, key=lambda each: (each.seat.host in joins, each.seat.first))
        for host in [each.seat.host for each in entering if joins[each.seat.host].enters is None]:
            joins[host] = joins[host]._replace(enters=step)
        for status in newcomers:
            enters = step if at_once or not donor.catches_up else None
            joins[status.seat.host] = Join(secrets.token_hex(8), donor.seat, step, enters)
        seats = _by_node([*view.seats, *(each.seat for each in newcomers)])
        return view.model_copy(update={"seats": seats, "joins": joins})


def _is_shared(version: Version | None) -> bool:
    return version is not None and not version.id.startswith(OWN_STATE)


def _by_node(seats: Iterable[Seat]) -> list[Seat]:
    return sorted(seats, key=lambda seat: seat.first)
