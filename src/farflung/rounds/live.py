"""One host's side of a live run in lock step."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from farflung._util.trees import map_tensors, tensor_bytes
from farflung.comm.in_rounds import CommInRounds
from farflung.comm.live.attempt import Greeting
from farflung.comm.live.host import Host
from farflung.comm.live.messages import OPENING, UNTRAINED, Join, Position, Seat, Version, View
from farflung.comm.live.rounds import Round, Rounds
from farflung.comm.retries import RoundTraffic
from farflung.comm.transport import LocalTransport, Transport, Unsettled
from farflung.comm.world import on_all_ranks
from farflung.errors import BadInputError, PeerLostError, RunFailedError
from farflung.nodes.state_map import StateMap
from farflung.rounds.changing import ChangingMembership
from farflung.rounds.hosting import Waiting, interrupted_after
from farflung.rounds.joining import Donor, Joiner
from farflung.rounds.membership import Owner, Turn
from farflung.runfolder.checksums import plain_checksum
from farflung.runfolder.identity import Scope
from farflung.runfolder.members import Entry, MemberLog
from farflung.strategies.core import Sync
from farflung.strategies.core.context import Message
from farflung.strategies.pipeline import Pipeline

# The messages that pile up for joiners may take so many copies of the weights, and so many bytes more.
_COPIES_FOR_JOINERS = 8
_BYTES_FOR_JOINERS = 256 << 20
_SECONDS_BETWEEN_COUNTS = 1.0


class _Joined(Exception):
    """Ends the step of a host that has no place among the members, and has got a donor's `state` instead."""

    def __init__(self, joiner: Joiner, state: dict[str, Any]) -> None:
        self.joiner = joiner
        self.state = state


class Live(ChangingMembership):
    """Runs the strategy over this host's `Rounds`, whose `Participant` it is."""

    def __init__(self, host: Host) -> None:
        super().__init__(held=host.seat.nodes)
        self._host = host
        self._alone = LocalTransport()
        self._has_opened = False
        self._has_finished = False
        self._tokens_in_rounds = 0
        self._own_tokens: int | Tensor = 0
        self._closing_tokens = 0
        self._unfinished: dict[str, Any] | None = None  # What it takes to go on with a step that waits for a round.
        self._operation_at: tuple[int, int] | None = None  # The step and the stage of the last round of no `Sync`.
        self._traffic: dict[Round, RoundTraffic] = {}
        self._logged_joins: set[str] = set()
        self._counted_at = 0.0

    @property
    def tokens(self) -> int:
        return self._tokens_in_rounds + (self._closing_tokens if self.result else int(self._own_tokens))

    @property
    def version(self) -> Version:
        """Names the shared state that this host has."""
        return self._rounds.version

    def attach(self, pipeline: Pipeline, owner: Owner, max_steps: int | None) -> None:
        super().attach(pipeline, owner, max_steps)
        self._comm = self._ctx.comm
        self._comm.regroup(self._alone, [self._host.seat.nodes])
        self._ctx.comm_outside_rounds = CommInRounds(self._comm, self)
        self._ctx.background = self
        self._devices = self._nodes.placement.inside
        self._host.unite(self._devices)
        self._waiting = Waiting(owner)
        self._rounds = Rounds(self._host, self._devices, self, Version(UNTRAINED, self._weights_checksum()))
        self._donor = Donor(self._host, self._rounds, pipeline, self._state_for_joiners)
        self.log = MemberLog(first_weights=self.version.id, missed=[0] * self._ctx.num_nodes)
        # A mask may be infinite from the start.
        buffers = self._nodes.modules[0].named_buffers()
        self._finite_buffers = [name for name, buffer in buffers if buffer.isfinite().all()]

    # The run.

    def open(self) -> bool:
        if self.step == self._max_steps and self.result:
            return False
        facts = self._owner.identity(self.log.first_weights).compared(Scope.LIVE)
        shapes = self._devices.share(plain_checksum([list(shape) for shape in self._nodes.layout.shapes]))
        facts["the number of devices per node"] = self._devices.size
        facts["the checksum of how they divide the weights"] = plain_checksum(shapes)
        self._host.enter(
            facts,
            role="lock step",
            num_nodes=self._ctx.num_nodes,
            version=self.version,
            reached=self.version.position,
            catches_up=self._pipeline.catches_up,
            is_outside=True,
        )
        self._has_opened = True
        self._rounds.replace_state(self.version, self.step)
        self._finish_step()
        return True

    def _finish_step(self) -> None:
        """Takes the rounds that are still to come in this step, after a load or a wait that was given up."""
        with self._joining():
            unfinished = self._unfinished
            if self.version.position == UNTRAINED:
                self._take(OPENING, lambda members: None)
            elif unfinished:
                self._nodes.import_gradients(unfinished["gradients"])
                self._run_stages(unfinished["lr"], unfinished["stage"])
            if self._rounds.standing.boundary <= self.step:
                self._end_step()
        self._close_if_due()

    def update(self, turn: Turn, lr: float, tokens: int | Tensor, first_stage: int = 0) -> None:
        self.step = turn.step
        self._own_tokens = self._own_tokens + tokens
        with self._joining():
            self._run_stages(lr, first_stage)
            self._end_step()

    def _end_step(self) -> None:
        with self._timed():
            self._rounds.pass_boundary(self.step)
            self._donor.end_step(self.step)
        self._report_progress()

    def _report_progress(self) -> None:
        self._host.note(step=self.step)
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._counted_at = time.monotonic()
            held = sum(link.bytes_held for link in self._host.links.all().values())
            limit = _COPIES_FOR_JOINERS * tensor_bytes(self._nodes.weights(0)) + _BYTES_FOR_JOINERS
            self._host.note(is_crowded=held > limit)

    def close_round(self) -> None:
        if self._unfinished:
            self._finish_step()
        if self.result is None:
            with self._joining():
                self._close()

    def _close(self) -> None:
        with self._timed():
            self._rounds.settle()
        self._rounds.stop_if_given_up()
        self.result = self._take(Position(self.step, closing=True), self._mean_of)

    def finish(self) -> None:
        self._has_finished = True
        super().finish()

    def leave(self) -> None:
        has_result = self._has_opened and self.result is not None
        try:
            if has_result:
                self._donor.end_run(self.step)
        finally:
            self._has_opened = False
            self._host.leave(self._has_finished, has_result)

    # The strategy's rounds.

    def take_round(self, fragment: int, prepare: Callable[[list[int]], Message]) -> Message | None:
        position = self._position_of(fragment)
        if position <= self.version.position:  # It was committed before the checkpoint that this step goes on from.
            return None
        stage = self._pipeline.stages[position.stage]
        is_repeatable = isinstance(stage, Sync) and self._operation_at != (self.step, position.stage)
        if is_repeatable and not self._rounds.pending:
            self._unfinished = {
                "lr": self._ctx.lr,
                "stage": position.stage,
                "gradients": self._nodes.export_gradients(),
            }
        prepared: Message = self._take(position, prepare, self._unfinished is not None)
        self._unfinished = None
        return prepared

    def start_round(self, fragment: int, prepare: Callable[[list[int]], Message]) -> Unsettled[Message]:
        self._unfinished = None
        round = self._begin(self._position_of(fragment), prepare, in_background=True, is_repeatable=False)

        def settle() -> Message:
            with self._timed():
                self._rounds.settle(round)
            message: Message = round.message
            return message

        return Unsettled(settle)

    def take_operation(
        self, prepare: Callable[[list[int]], Message], in_background: bool
    ) -> Message | Unsettled[Message]:
        self._unfinished = None
        self._operation_at = self.step, self._pipeline.position
        if in_background:
            return self.start_round(0, prepare)
        prepared: Message = self._take(self._position_of(0), prepare, is_repeatable=False)
        return prepared

    def _take(self, position: Position, prepare: Callable[[list[int]], Any], is_repeatable: bool = True) -> Any:
        return self._begin(position, prepare, False, is_repeatable).message

    def _begin(
        self, position: Position, prepare: Callable[[list[int]], Any], in_background: bool, is_repeatable: bool
    ) -> Round:
        on_all_ranks(self._devices, self._require_finite)  # This host then drops out, and has spoilt nothing.
        tokens = int(self._own_tokens) - sum(round.greeting.tokens for round in self._rounds.pending)
        round = Round(position, prepare, Greeting(tokens, self._common_rates(position)), in_background, is_repeatable)
        self._traffic[round] = RoundTraffic(self._comm.ledger)
        can_save = is_repeatable and not (self._rounds.pending or self._rounds.is_following)
        with self._owner.saving_on_failure() if can_save else contextlib.nullcontext(), self._timed():
            self._rounds.take(round)
        return round

    def _common_rates(self, position: Position) -> list[float]:
        """Gives the rates on which the hosts must agree in that round."""
        if not self._nodes.identical or position.closing or position == OPENING:
            return []
        if self._pipeline.optimizer_is:
            return [float(group["lr"]) for group in self._ctx.optimizers.first.param_groups]
        return [self._ctx.lr, *(lr for lr, _ in self._ctx.rules or ())]

    # What the rounds ask of their participant.

    def run(self, round: Round, transport: Transport, seats: list[Seat], members: list[Seat]) -> Any:
        self._comm.regroup(self._nodes.placement.towards_other_nodes(transport), [seat.nodes for seat in seats])
        try:
            with self._traffic[round].attempt(), torch.no_grad():
                return round.prepare(_nodes_of(members))
        finally:
            self._comm.regroup(self._alone, [self._host.seat.nodes])

    def discard(self, round: Round) -> None:
        self._traffic.pop(round).discard()

    def commit(self, round: Round, members: list[Seat], view: View | None, tokens: int) -> None:
        del self._traffic[round]
        if round.position.closing:  # Joiners miss some of those, so they leave the count as it is.
            self._closing_tokens = tokens
        else:
            self._tokens_in_rounds += tokens
            self._own_tokens = self._own_tokens - round.greeting.tokens
        if view:
            self._log_joins(view, round.position.step + round.position.closing)
        self.log.add(round.position, _nodes_of(members), [])

    def _log_joins(self, view: View, step: int) -> None:
        """Logs those of the hosts that are members in that step. All hosts of a round do so alike."""
        for seat in view.members_at(step):
            join = view.joins.get(seat.host)
            if join and join.enters is not None and join.id not in self._logged_joins:
                self._logged_joins.add(join.id)
                entry = Entry(copied=join.copied, entered=join.enters, donor=join.donor.first, nodes=list(seat.nodes))
                self.log.add_entry(entry)

    def download(self, join: Join) -> None:
        joiner = Joiner(self._host, self._rounds, self._pipeline, join)
        self._host.note(step=-1)
        try:
            state = joiner.receive()
        except PeerLostError as error:
            self._host.say(f"The state of the {join.donor} did not arrive, since {error}.")
        else:
            raise _Joined(joiner, state)

    def is_interrupted(self) -> bool:
        return self._owner.is_interrupted()

    def save(self) -> None:
        if not self._rounds.is_following:
            self._waiting.save(self.step, self.version)

    def stop(self, obstacle: str | None) -> NoReturn:
        self.save()
        raise self._host.timed_out(obstacle) if obstacle else interrupted_after(self.step)

    # Joining.

    def _state_for_joiners(self) -> dict[str, Any]:
        own = self._own_state() | {"own_tokens": 0}
        return self._healer.state_of(0) | {"shared": self._pipeline.export_shared(), "membership": own}

    @contextlib.contextmanager
    def _joining(self) -> Iterator[None]:
        """If the others go on without this host inside it, the host joins them anew."""
        before = self.step
        try:
            yield
            return
        except _Joined as first:
            joined: _Joined | None = first
        if before > max(self.version.position.step, 0) or self._unfinished:
            self._host.say("The others went on without this host, so its work since its last round is dropped.")
        while joined:
            donor = joined.joiner.donor
            try:
                self._take_over(joined.state)
                self._catch_up(joined.joiner)
                joined = None
            except _Joined as again:
                joined = again
        self.events = ()
        self._ctx.curves.clear()
        if self.step:
            self._host.say(f"This host goes on from step {self.step:,}, with the state of the {donor}.")
        self._owner.jumped(before)

    def _take_over(self, state: dict[str, Any]) -> None:
        self._comm.ledger.events.clear()
        self._traffic.clear()
        self._logged_joins.clear()
        self._pipeline.import_shared(state.pop("shared"))
        self._healer.heal(range(len(self._nodes)), state)
        self._load_own_state(state["membership"])
        state.clear()
        self._rounds.begin_following(self.step)

    def _catch_up(self, joiner: Joiner) -> None:
        """Follows the donor's steps until this host enters, or the run is over."""
        rounds = self._rounds
        copied = self.step
        while not (join := rounds.standing.join) or join.enters != self.step or not rounds.has_place:
            try:
                description = joiner.receive() if rounds.has_place else self._wait_for_another_join()
            except PeerLostError as error:
                self._host.say(f"This host could not catch up with the {joiner.donor}, since {error}.")
                self._wait_for_another_join()
            if description is None:
                if self.result is None:
                    self._close()
                break
            self._follow_step(joiner, description)
        if self.step > copied:
            self._healer.admit(list(range(len(self._nodes))))
        rounds.end_following(self.step)
        if join and join.enters == self.step:  # It may be a donor before its first round.
            self._log_joins(rounds.standing.views[-1], self.step + 1)
        else:
            rounds.step_outside()

    def _follow_step(self, joiner: Joiner, description: dict[str, Any]) -> None:
        """It needs the view that the donor had by then, which tells who was a member."""
        standing = self._rounds.standing
        self._rounds.wait_until(
            lambda news: self._rounds.has_place and standing.views[-1].number >= description["view"]
        )
        self.step = description["step"]
        with joiner.as_in(description):
            self._run_stages(description["lr"])
        self._report_progress()

    def _wait_for_another_join(self) -> NoReturn:
        self._rounds.step_outside()
        while True:
            self._rounds.wait_until(lambda news: False)

    # State.

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {
            "unfinished": self._unfinished,
            "version": [list(self.version.position), self.version.id, self.version.run],
            "log": self.log.model_dump(),
            "tokens": self.tokens if self.result else self._tokens_in_rounds,
            "own_tokens": 0 if self.result else int(self._own_tokens),
        }

    def _load_own_state(self, saved: Mapping[str, Any]) -> None:
        super()._load_own_state(saved)
        self._unfinished = saved["unfinished"]
        self._rounds.version = _version_in(saved)
        self.log = MemberLog(**saved["log"])
        self._tokens_in_rounds = saved["tokens"]
        self._own_tokens = saved["own_tokens"]
        self._closing_tokens = 0

    def _map_own_state(self, saved: dict[str, Any], mapping: StateMap) -> dict[str, Any]:
        mapped = super()._map_own_state(saved, mapping)
        unfinished = saved["unfinished"]
        if unfinished and unfinished["gradients"]:
            gradients = unfinished["gradients"] | {"grads": mapping.row(unfinished["gradients"]["grads"])}
            mapped["unfinished"] = unfinished | {"gradients": gradients}
        return mapped

    def should_load(self, shared: Mapping[str, Any]) -> bool:
        if "membership" not in shared:
            raise BadInputError("This state is not from a live run. Load only the model's weights, before wrap.")
        if _version_in(shared["membership"]).position >= self.version.position:
            return True
        self._host.say(
            f"The run is at step {self.step:,} already, so this host keeps the state that it got from a peer."
        )
        return False

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        before = self.version, self.step
        with self._timed():
            self._rounds.settle(may_join=False)
        yield
        if (self.version, self.step) != before:
            self._rounds.replace_state(self.version, self.step)
        self._finish_step()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """A save works in the gradients' memory, and the rest of this step may still need them."""
        with self._timed():
            self._rounds.settle(may_join=False)
        unfinished = self._unfinished
        if unfinished:
            unfinished["gradients"] = map_tensors(Tensor.clone, unfinished["gradients"])
        yield
        if unfinished:
            self._nodes.import_gradients(unfinished["gradients"])

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """The time inside it counts as waiting, and only once where it is nested."""
        began = time.perf_counter()
        waited = self._alone.seconds_waited
        try:
            yield
        finally:
            self._alone.seconds_waited = waited + time.perf_counter() - began

    def _require_finite(self) -> None:
        self._nodes.require_finite(self.step)
        if not all(bound.isfinite() for bound in self._nodes.grads.aminmax()):
            raise RunFailedError(
                f"The gradients of the {self._host.seat} are not finite in step {self.step}. Check its data."
            )
        for node, module in zip(self._nodes.ids, self._nodes.modules, strict=True):
            for name in self._finite_buffers:
                if not module.get_buffer(name).isfinite().all():
                    raise RunFailedError(
                        f"The buffer {name} is not finite on node {node} after step {self.step}. "
                        "Check that node's data."
                    )


def _version_in(saved: Mapping[str, Any]) -> Version:
    position, name, run = saved["version"]
    return Version(Position(*position), name, run)


def _nodes_of(seats: list[Seat]) -> list[int]:
    return [node for seat in seats for node in seat.nodes]
