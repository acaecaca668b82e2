"""One host's side of a live run in lock step: prepare, vote, and then commit or try again."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from farflung._util.trees import map_tensors
from farflung.comm.live.group import Group
from farflung.comm.live.host import Agreed, Host
from farflung.comm.live.link import Link
from farflung.comm.live.links import Links
from farflung.comm.live.messages import OPENING, UNTRAINED, Attempt, Position, Seat, Version
from farflung.comm.transport import LocalTransport
from farflung.comm.world import on_all_ranks
from farflung.errors import BadInputError, PeerLostError, RunFailedError
from farflung.nodes.modules import tensors_of
from farflung.nodes.state_map import StateMap
from farflung.rounds.changing import ChangingMembership
from farflung.rounds.hosting import Waiting
from farflung.rounds.membership import Owner, Turn
from farflung.rounds.trees import most_bytes_for, receive_tree, send_tree
from farflung.runfolder.checksums import plain_checksum
from farflung.runfolder.identity import Scope
from farflung.runfolder.members import MemberLog
from farflung.strategies.core.context import Message
from farflung.strategies.pipeline import Pipeline


class _Joined(Exception):
    """Ends the step of a host that was no member of its round, and has got the `state` of the `donor` instead."""

    def __init__(self, state: dict[str, Any], donor: Seat) -> None:
        self.state = state
        self.donor = donor


class Live(ChangingMembership):
    """The coordinator names the members of each attempt at a round, and says whether it counts.

    Attributes:
        version: names the shared state that this host has.
    """

    def __init__(self, host: Host) -> None:
        super().__init__(held=host.seat.nodes)
        self._host = host
        self._alone = LocalTransport()
        self._has_finished = False
        self._tokens_in_rounds = 0
        self._own_tokens: int | Tensor = 0
        self._unfinished: dict[str, Any] | None = None  # What it takes to go on with a step that waits for a round.
        self._joiners: list[Link] = []

    @property
    def tokens(self) -> int:
        return self._tokens_in_rounds + int(self._own_tokens)

    def attach(self, pipeline: Pipeline, owner: Owner, max_steps: int | None) -> None:
        super().attach(pipeline, owner, max_steps)
        self._ctx.comm.regroup(self._alone, [self._host.seat.nodes])
        self._devices = self._nodes.placement.inside
        self._host.unite(self._devices)
        self._waiting = Waiting(owner)
        module = self._nodes.modules[0]
        self._most_bytes = most_bytes_for(tensors_of(module))
        self.version = Version(UNTRAINED, self._weights_checksum())
        self.log = MemberLog(first_weights=self.version.id, missed=[0] * self._ctx.num_nodes)
        # A mask may be infinite from the start.
        self._finite_buffers = [name for name, buffer in module.named_buffers() if buffer.isfinite().all()]
        if any(getattr(stage, "delay", 0) for stage in pipeline.stages):
            warnings.warn(
                "In a live run, a delayed message is applied late, but the hosts wait while it travels.", stacklevel=2
            )

    # The run.

    def open(self) -> bool:
        if self.step == self._max_steps and self.result:
            return False
        facts = self._owner.identity(self.log.first_weights).compared(Scope.LIVE)
        shapes = self._devices.share(plain_checksum([list(shape) for shape in self._nodes.layout.shapes]))
        facts["the number of devices per node"] = self._devices.size
        facts["the checksum of how they divide the weights"] = plain_checksum(shapes)
        self._host.enter(self.version, self._ctx.num_nodes, facts)
        with self._healing():
            self._meet(OPENING if self.version.position == UNTRAINED else None, lambda members: None)
        self._finish_step()
        return True

    def _finish_step(self) -> None:
        """Takes the rounds that are still to come in this step, after a load or a wait that was given up."""
        self._host.post(version=self.version)
        unfinished = self._unfinished
        if unfinished:
            self._nodes.import_gradients(unfinished["gradients"])
            with self._healing():
                self.events = self._pipeline.run(self.step, unfinished["lr"], unfinished["stage"])
        self._close_if_due()

    def update(self, turn: Turn, lr: float, tokens: int | Tensor, first_stage: int = 0) -> None:
        self.step = turn.step
        self.result = None
        self._own_tokens = self._own_tokens + tokens
        with self._healing():
            self.events = self._pipeline.run(turn.step, lr, first_stage)

    def take_round(self, fragment: int, prepare: Callable[[list[int]], Message]) -> Message | None:
        position = self._position_of(fragment)
        if position <= self.version.position:  # It was committed before the checkpoint that this step goes on from.
            return None
        self._unfinished = {"lr": self._ctx.lr, "stage": position.stage, "gradients": self._nodes.export_gradients()}
        prepared = self._meet(position, prepare)
        self._unfinished = None
        return prepared

    def close_round(self) -> None:
        if self._unfinished:
            self._finish_step()
        if self.result is None:
            with self._healing():
                self.result = self._meet(Position(self.step, closing=True), self._mean_of)

    def finish(self) -> None:
        self._has_finished = True
        super().finish()

    def leave(self) -> None:
        self._host.leave(self._has_finished)

    # A round.

    def _meet(self, due: Position | None, prepare: Callable[[list[int]], Message]) -> Message | None:
        """Gives what `prepare` gave in the attempt that counts. Raises `_Joined` if the others went on without it."""
        on_all_ranks(self._devices, self._require_finite)  # This host then drops out, and has spoilt nothing.
        ledger = self._ctx.comm.ledger
        self._ledger_before = dict(ledger.totals), list(ledger.events)
        self._prepare: Callable[[list[int]], Any] | None = prepare
        try:
            with self._owner.saving_on_failure(), self._timed():
                while agreed := self._host.meet(due, self):
                    if self._host.seat in agreed.attempt.members:
                        prepared: Message = self._commit(agreed)
                        return prepared
                    self._try_to_join(agreed)
            return None
        finally:
            self._prepare = None
            self._prepared: Any = None

    def attempt(self, attempt: Attempt, links: Links) -> None:
        assert self._prepare
        comm = self._ctx.comm
        group = Group(links, attempt.members, self._host.seat, carry_on=self._devices.size > 1)
        comm.regroup(self._nodes.placement.towards_other_nodes(group), [seat.nodes for seat in attempt.members])
        try:
            self._prepared = self._prepare(_nodes_of(attempt.members))
        finally:
            comm.regroup(self._alone, [self._host.seat.nodes])
        # Since each waits for this word from every other, nobody votes while a member still computes.
        self._tokens_of_round = sum(group.share(int(self._own_tokens)))
        failure = next(filter(None, self._devices.share(group.failure)), None)
        if failure:
            raise PeerLostError(failure)

    def discard(self) -> None:
        ledger = self._ctx.comm.ledger
        totals, events = self._ledger_before
        ledger.totals = dict(totals)
        ledger.events = list(events)
        self._prepared = None

    def stalled(self) -> None:
        self._waiting.save(self.step, self.version)

    def is_interrupted(self) -> bool:
        return self._owner.is_interrupted()

    def stop(self) -> NoReturn:
        self._waiting.stop(self.step, self.version)

    def _commit(self, agreed: Agreed) -> Any:
        attempt = agreed.attempt
        self.version = attempt.result
        self._tokens_in_rounds += self._tokens_of_round
        self._own_tokens = 0
        self.log.add(attempt.result.position, _nodes_of(attempt.members), _nodes_of(attempt.joiners))
        self._joiners += agreed.healing_links
        return self._prepared

    # Healing.

    @contextlib.contextmanager
    def _healing(self) -> Iterator[None]:
        """After the rounds inside it, this host hands its state to those who joined, or else takes a member's."""
        try:
            yield
            if self._joiners:
                with self._timed():
                    self._hand_over()
        except _Joined as joined:
            self._take_over(joined.state, joined.donor)
        finally:
            while self._joiners:
                self._joiners.pop().close()

    def _hand_over(self) -> None:
        state = self._healer.state_of(0) | {"shared": self._pipeline.export_shared(), "membership": self._own_state()}
        send_tree(self._joiners, state, self._ctx.params.device)
        for link in self._joiners:
            with contextlib.suppress(PeerLostError):  # A joiner hangs up once it has everything.
                link.receive(0)

    def _try_to_join(self, agreed: Agreed) -> None:
        """Raises `_Joined`, unless a part of the state did not arrive."""
        donor = agreed.attempt.members[0]
        failure = None
        with contextlib.closing(agreed.healing_links[0]) as link:
            try:
                state = receive_tree(link, self._most_bytes, self._ctx.params.device)
            except PeerLostError as error:
                failure = str(error)
        failure = next(filter(None, self._devices.share(failure)), None)
        if not failure:
            raise _Joined(state, donor)
        self._host.say(f"The state of the {donor} did not arrive, since {failure}.")
        self._host.post(healing=None)

    def _take_over(self, state: dict[str, Any], donor: Seat) -> None:
        before = self.step
        has_lost_work = self._unfinished is not None or (before > 0 and self.version.position.step < before)
        self._ctx.comm.ledger.events.clear()
        self._ctx.curves.clear()
        self._pipeline.import_shared(state["shared"])
        self._healer.heal(range(len(self._nodes)), state)
        self._load_own_state(state["membership"])
        self._host.post(version=self.version, healing=None)
        if has_lost_work:
            self._host.say("The others went on without this host, so its work since its last round is dropped.")
        if self.step:
            self._host.say(f"This host goes on from step {self.step:,}, with the state of the {donor}.")
        self._owner.jumped(before)

    # State.

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {
            "unfinished": self._unfinished,
            "version": [list(self.version.position), self.version.id, self.version.run],
            "log": self.log.model_dump(),
            "tokens": self._tokens_in_rounds,
            "own_tokens": int(self._own_tokens),
        }

    def _load_own_state(self, saved: Mapping[str, Any]) -> None:
        super()._load_own_state(saved)
        self._unfinished = saved["unfinished"]
        self.version = _version_in(saved)
        self.log = MemberLog(**saved["log"])
        self._tokens_in_rounds = saved["tokens"]
        self._own_tokens = saved["own_tokens"]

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
        yield
        self._finish_step()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """A save works in the gradients' memory, and the rest of this step may still need them."""
        unfinished = self._unfinished
        if unfinished:
            unfinished["gradients"] = map_tensors(Tensor.clone, unfinished["gradients"])
        yield
        if unfinished:
            self._nodes.import_gradients(unfinished["gradients"])

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._alone.seconds_waited += time.perf_counter() - began

    def _require_finite(self) -> None:
        self._nodes.require_finite(self.step)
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
