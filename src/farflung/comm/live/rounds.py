"""A host's rounds, from their first attempt until they count. `arbiter.py` says why all hosts agree on that."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from farflung.comm.live.attempt import Attempt, Greeting, Progress, round_of
from farflung.comm.live.channel import POLL_SECONDS
from farflung.comm.live.host import Host
from farflung.comm.live.link import Name
from farflung.comm.live.messages import OWN_STATE, Join, Position, Seat, Version, View
from farflung.comm.live.obstacles import Obstacles
from farflung.comm.live.standing import News, Standing
from farflung.comm.transport import LocalTransport, Transport

_ROUNDS_PER_SWEEP = 100


@dataclasses.dataclass(eq=False)
class Round:
    """One that this host has begun.

    Attributes:
        prepare: does its work among these nodes. It changes nothing that lasts, so it can be called again.
        is_repeatable: a checkpoint that is saved while it waits can take it again.
        message: what `prepare` gave in the attempt that counts.
    """

    position: Position
    prepare: Callable[[list[int]], Any]
    greeting: Greeting
    in_background: bool
    is_repeatable: bool
    attempt: Attempt | None = None
    is_settled: bool = False
    message: Any = None


class Participant(Protocol):
    """What the rounds ask of the run."""

    def run(self, round: Round, transport: Transport, seats: list[Seat], members: list[Seat]) -> Any:
        """Calls the round's `prepare` over a transport that joins these hosts. That replaces any earlier attempt."""

    def discard(self, round: Round) -> None:
        """Forgets its attempts."""

    def commit(self, round: Round, members: list[Seat], view: View | None, tokens: int) -> None:
        """The round counts, with so many tokens of all members."""

    def download(self, join: Join) -> None:
        """Ends the wait by raising, once the donor's state has arrived. Returns if it does not."""

    def is_interrupted(self) -> bool:
        """Whether a signal has asked the run to stop."""

    def save(self) -> None:
        """It may be long until the run goes on."""

    def stop(self, obstacle: str | None) -> NoReturn:
        """Saves, and ends the run for an obstacle that has lasted too long, or else for a signal."""


class Rounds:
    """Takes them in order. Several may be under way, of which only the last makes the host wait.

    A host that gives up where it cannot save finishes the step alone, and stops after that.

    Attributes:
        version: names the shared state that this host has.
        followed: the id of the join whose state it has. That is no node's own until the host has entered.
    """

    def __init__(self, host: Host, processes: Transport, participant: Participant, version: Version) -> None:
        self.standing = Standing(host, processes)
        self.obstacles = Obstacles(host, participant.is_interrupted)
        self.version = version
        self.pending: list[Round] = []
        self.followed: str | None = None
        self._host = host
        self._processes = processes
        self._participant = participant
        self._least_answer = version
        self._commits_since_sweep = 0
        self._failures: list[float] = []  # When attempts were called off, since the last round that counted.
        self._wants_to_stop = False
        self._has_given_up = False
        self._obstacle: str | None = None

    @property
    def is_following(self) -> bool:
        return self.followed is not None

    @property
    def has_place(self) -> bool:
        """Whether this host is in a view, with the state that goes with its place there."""
        join = self.standing.join
        return bool(self.standing.views) and self.followed == (join.id if join else None)

    def take(self, round: Round) -> None:
        """Returns once it counts, or if it is `in_background`, once it is under way."""
        self.pending.append(round)
        self._host.note(reached=round.position)
        try:
            self.wait_until(lambda news: round.is_settled or (round.in_background and round.attempt is not None))
        except BaseException:
            if round in self.pending:
                if self.has_place:  # The others count on this round.
                    self.step_outside()
                self.pending.remove(round)
                self._participant.discard(round)
            raise

    def settle(self, last: Round | None = None, may_join: bool = True) -> None:
        """Returns once the rounds in the background count, up to that one."""
        last = last or next((round for round in reversed(self.pending) if round.in_background), None)
        if not last or last.is_settled:
            return
        self._host.note(is_settling=True)
        try:
            self.wait_until(lambda news: last.is_settled, may_join=may_join)
        finally:
            self._host.note(is_settling=False)

    def pass_boundary(self, step: int) -> None:
        """Returns once this host knows all joins that begin or end after that step, and is a member."""

        def has_passed(news: News) -> bool:
            if not self.standing.is_member:
                self.standing.boundary = step
            return news.may_pass and self.standing.is_member

        self.wait_until(has_passed, boundary=step)
        self.stop_if_given_up()

    def stop_if_given_up(self) -> None:
        if self._has_given_up:
            self._has_given_up = False
            self._participant.stop(self._obstacle)

    def wait_until(self, is_over: Callable[[News], bool], boundary: int | None = None, may_join: bool = True) -> None:
        """Sees to the rounds and the coordinator meanwhile. It also returns if the host has given up."""
        bell = self._host.links.bell
        obstacle = None
        since = 0.0
        while not self._has_given_up:
            rung = bell.count
            news = self._poll(boundary)
            if is_over(news):
                return
            if not (may_join or self.standing.is_member):
                break
            if self.standing.join and not self.has_place:
                self._participant.download(self.standing.join)
                self.step_outside()

            before = obstacle
            obstacle = news.silence or news.notice.obstacle
            if obstacle and obstacle != before:
                self._host.say(f"Waiting for up to {self._host.timeout:g} s: {obstacle}.")
            if obstacle and not before:
                since = news.now
                if self._can_save():
                    self._participant.save()
            if self._wants_to_stop:
                self._give_up(None)
            elif obstacle and news.now - since > self._host.timeout:
                self._give_up(obstacle)
            elif self._failures and self._failures[-1] - self._failures[0] > self._host.timeout:
                self._give_up("one attempt at a round after another has failed")
            elif not self._only_waits_for_own_processes():
                bell.wait(rung, POLL_SECONDS)
        self._finish_alone()

    def _only_waits_for_own_processes(self) -> bool:
        attempt = self.pending[0].attempt if self.pending and self._processes.size > 1 else None
        return attempt is not None and attempt.progress == Progress.CONFIRMED

    # One look at how things stand.

    def _poll(self, boundary: int | None) -> News:
        news, everyones = self.standing.read([self._own_progress(), self.obstacles.is_impatient()], boundary)
        self._wants_to_stop = any(wants for _, wants in everyones)
        progress = self._least_of([own for own, _ in everyones])
        for view in news.views:
            self._follow(view, news.now)
        self._commit_what_counts(progress, news.notice.committed)
        call = self.standing.unanswered_halt(news.notice)
        if call and not self.is_following:
            self.standing.answer_halt(call, self._halt())
        self._start_attempts(news)
        least = min((progress.get(each, Progress.RUNNING) for each in self.pending), default=Progress.RECEIVED)
        self._host.note(is_sending=least < Progress.RECEIVED)
        return news

    def _own_progress(self) -> list[int]:
        return [round.attempt.progress if round.attempt else Progress.RUNNING for round in self.pending]

    def _least_of(self, everyones: list[list[int]]) -> dict[Round, int]:
        return dict(zip(self.pending, map(min, zip(*everyones, strict=True)), strict=True))

    def _follow(self, view: View, now: float) -> None:
        standing = self.standing
        last = standing.views[-1] if standing.views else None
        if last and not standing.continues(view):
            self.step_outside()
        standing.follow(view, None if self.is_following else self.version)
        if not last:
            return
        for seat in last.seats:
            if seat not in view.seats or view.join_id(seat) != last.join_id(seat):
                self._host.links.to(seat.host).withdraw(lambda name: True)
        if view.id == last.id:
            return
        self._commits_since_sweep = _ROUNDS_PER_SWEEP
        void = [round for round in self.pending if round.position > view.cut.position]
        if any(round.attempt for round in void) and standing.is_member:
            self._failures.append(now)
            self._host.say(f"The round at step {void[0].position.step} is tried again, with the hosts that are there.")
        self._abandon(void)

        def is_void(name: Name) -> bool:
            found = round_of(name)
            return found is not None and found[0] > view.cut.position and found[1] != view.id

        for link in self._host.links.all().values():
            link.withdraw(is_void)

    def _abandon(self, rounds: list[Round]) -> None:
        for round in rounds:
            if round.attempt:
                round.attempt.abandon("its view has ended")
            round.attempt = None

    def _commit_what_counts(self, progress: dict[Round, int], committed: Version | None) -> None:
        while self.pending and (attempt := self.pending[0].attempt):
            round = self.pending[0]
            is_decided = attempt.view.id != self.standing.views[-1].id
            is_applied = committed is not None and committed.id == attempt.view.id and committed >= attempt.version
            if progress[round] == Progress.FAILED and (is_decided or not attempt.is_member):
                self.step_outside()  # Nobody will send those messages again.
            elif progress[round] < (Progress.RECEIVED if is_decided or is_applied else Progress.CONFIRMED):
                return
            else:
                version = attempt.version if attempt.is_member else self._own_version(round.position)
                self._commit(attempt.prepared, version, attempt.members, attempt.view, attempt.tokens)

    def _commit(self, message: Any, version: Version, members: list[Seat], view: View | None, tokens: int) -> None:
        round = self.pending.pop(0)
        round.message = message
        round.is_settled = True
        round.attempt = None
        self.version = version
        self._failures.clear()
        self._participant.commit(round, members, view, tokens)
        self.standing.forget_before(round.position)
        if not self.is_following:
            self._host.note(version=version)
        self._commits_since_sweep += 1
        if self._commits_since_sweep >= _ROUNDS_PER_SWEEP:
            self._sweep()

    def _sweep(self) -> None:
        """Drops what has arrived for rounds that are over."""

        def is_over(name: Name) -> bool:
            found = round_of(name)
            return found is not None and found[0] <= self.version.position

        self._commits_since_sweep = 0
        for link in self._host.links.all().values():
            link.forget(is_over)

    def _halt(self) -> Version:
        """Confirms no more, and gives the last round of which all processes have all messages."""
        for round in self.pending:
            if round.attempt and round.attempt.is_member:
                round.attempt.abandon("the coordinator has halted it")
        progress = self._least_of(self._processes.share(self._own_progress()))
        received = list(itertools.takewhile(lambda round: progress[round] >= Progress.RECEIVED, self.pending))
        has = received[-1].attempt.version if received and received[-1].attempt else self.version
        return max(has, self._least_answer) if self.standing.is_member else has

    def _start_attempts(self, news: News) -> None:
        standing = self.standing
        if not self.has_place:
            return
        for round in [round for round in self.pending if not round.attempt]:
            view = standing.view_for(round.position)
            if not view:
                self.step_outside()
                return
            attempt = Attempt(self._host, view, round.position, self.obstacles.to_attempt)
            if attempt.is_member and view is standing.views[-1] and (standing.is_halted or news.silence):
                return
            round.attempt = attempt
            prepare = functools.partial(self._participant.run, round)
            attempt.run(prepare, round.greeting, round.in_background, carry_on=self._processes.size > 1)

    # Giving up.

    def _can_save(self) -> bool:
        return not self.is_following and all(round.is_repeatable for round in self.pending)

    def _give_up(self, obstacle: str | None) -> None:
        self.step_outside()
        self._failures.clear()
        if self._can_save() or self.is_following:
            self._participant.stop(obstacle)
        self._has_given_up = True
        self._obstacle = obstacle

    def _finish_alone(self) -> None:
        own = [self._host.seat]
        self._abandon(self.pending)
        while self.pending:
            round = self.pending[0]
            message = self._participant.run(round, LocalTransport(), own, own)
            self._commit(message, self._own_version(round.position), own, None, round.greeting.tokens)

    def _own_version(self, position: Position) -> Version:
        return Version(position, OWN_STATE + self._host.seat.host, self.version.run)

    def step_outside(self) -> None:
        self.standing.step_outside()
        self._abandon(self.pending)
        if self.is_following:
            self._host.post(step=-1)

    # A joiner's state.

    def replace_state(self, version: Version, step: int) -> None:
        """This host has loaded another state, with which it must find its place anew."""
        self.step_outside()
        self.pending.clear()
        self.version = version
        self._least_answer = version
        self.standing.boundary = step
        self._host.post(version=version, reached=version.position, step=step)

    def begin_following(self, step: int) -> None:
        """This host has loaded the donor's state, and its `version`."""
        assert self.standing.join
        self.pending.clear()
        self.version = self._own_version(self.version.position)
        self.followed = self.standing.join.id
        self._sweep()
        self._host.post(version=None, reached=self.version.position, step=step)

    def end_following(self, step: int) -> None:
        """The others have not waited for this host's word on the rounds so far, so it must not call those in doubt."""
        self.followed = None
        self._least_answer = self._own_version(Position(step, closing=True))
        self._host.note(version=self.version)
        if self.standing.join:
            self.standing.enter(step + 1)
