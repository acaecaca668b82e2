"""The rounds of one host of a live run."""

import time
import warnings
from collections.abc import Callable
from typing import Any

from farflung.comm.live.group import Group
from farflung.comm.live.host import Host
from farflung.comm.live.links import Links
from farflung.comm.live.messages import OPENING, UNTRAINED, Attempt, Position, Version
from farflung.comm.transport import LocalTransport
from farflung.errors import RunFailedError
from farflung.nodes.modules import tensors_of
from farflung.runfolder.checksums import checksum
from farflung.runfolder.members import MemberLog
from farflung.strategies.healing import way_back
from farflung.strategies.pipeline import Pipeline
from farflung.training.membership import ChangingMembership, TakeMean
from farflung.training.peer_messages import most_bytes_for, receive_tree, send_tree


class LiveMembership(ChangingMembership):
    """`stalled` and `check_stop` are for the owner to set, and `own_tokens` counts what this host has trained on."""

    def __init__(self, pipeline: Pipeline, take_mean: TakeMean, host: Host) -> None:
        super().__init__(pipeline, take_mean)
        self._host, self._alone = host, LocalTransport()
        self._ctx.comm.regroup(self._alone, [host.seat.nodes])
        weights = tensors_of(self._ctx.nodes.modules[0])
        self._most_bytes = most_bytes_for(weights)
        self.version = Version(UNTRAINED, checksum(weights))
        self.log = MemberLog(first_weights=self.version.id, missed=[0] * self._ctx.num_nodes)
        self.tokens = self.own_tokens = 0
        self.stalled: Callable[[], None] = lambda: None
        self.check_stop: Callable[[], None] = lambda: None
        self._undo: Callable[[], None] | None = None
        buffers = self._ctx.nodes.modules[0].named_buffers()  # A mask may be infinite from the start.
        self._finite_buffers = [name for name, each in buffers if each.isfinite().all()]
        if any(getattr(stage, "delay", 0) for stage in self._syncs):
            warnings.warn(
                "In a live run, a delayed message is applied late, but the hosts wait while it travels.", stacklevel=2
            )

    def open(self, facts: dict[str, Any]) -> None:
        """Returns once this host has the run's newest state."""
        self._host.enter(self.version, self._ctx.num_nodes, facts)
        self._round(OPENING if self.version.position == UNTRAINED else None)

    def state_dict(self) -> dict[str, Any]:
        version = [list(self.version.position), *self.version[1:]]
        counts = {"tokens": self.tokens, "own_tokens": self.own_tokens}
        return super().state_dict() | {"version": version, "log": self.log.model_dump(), **counts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.version = version_in(saved)
        self.log, self.tokens, self.own_tokens = MemberLog(**saved["log"]), saved["tokens"], saved["own_tokens"]

    def attempt(self, attempt: Attempt, links: Links) -> None:
        host, comm, due = self._host, self._ctx.comm, attempt.result.position
        if host.seat in attempt.joiners:
            self._received = receive_tree(links[attempt.members[0]], self._most_bytes, self._ctx.params.device)
            return
        own, stages = self.state_dict(), way_back(self._pipeline)

        def undo() -> None:
            stages()
            self.load_state_dict(own)

        self._undo, members = undo, [node for seat in attempt.members for node in seat.nodes]
        comm.regroup(group := Group(links, attempt.members, host.seat), [seat.nodes for seat in attempt.members])
        try:
            self._perform(due, members)
        finally:
            comm.regroup(self._alone, [host.seat.nodes])
        # Since each waits for this word from every other, nobody votes while a member still computes.
        self.tokens, self.own_tokens = self.tokens + sum(group.share(self.own_tokens)), 0
        self.version, self.owed = attempt.result, None
        self.log.add(*due, members, [node for seat in attempt.joiners for node in seat.nodes])
        if attempt.joiners and host.seat == attempt.members[0]:
            state = self._healer.state_of(0) | {"membership": self.state_dict()}
            send_tree([links[seat] for seat in attempt.joiners], state, self._ctx.params.device)

    def undo(self) -> None:
        if self._undo:
            self._undo()
        self._undo = None

    def _round(self, due: Position | None) -> None:
        self._require_finite()  # This host then drops out, and has spoilt nothing.
        began, self.events = time.perf_counter(), ()
        attempt, self._undo = self._host.meet(due, self), None
        if attempt and self._host.seat in attempt.joiners:
            state = vars(self).pop("_received")
            self._pipeline.import_shared(state["shared"])
            self._healer.heal(range(len(self._ctx.nodes)), state)
            self.load_state_dict(state["membership"])
            self._ctx.curves.clear()
            if due and due.step:
                self._host.say("The others went on without this host, so its work since its last round is dropped.")
            if self.step:
                self._host.say(
                    f"This host goes on from step {self.step:,}, with the state of the {attempt.members[0]}."
                )
        self._alone.seconds_waited += time.perf_counter() - began

    def _require_finite(self) -> None:
        (nodes := self._ctx.nodes).require_finite(self.step)
        for node, module in zip(nodes.ids, nodes.modules, strict=True):
            for name in [name for name in self._finite_buffers if not module.get_buffer(name).isfinite().all()]:
                raise RunFailedError(
                    f"The buffer {name} is not finite on node {node} after step {self.step}. Check that node's data."
                )


def version_in(saved: dict[str, Any]) -> Version:
    position, *names = saved["version"]
    return Version(Position(*position), *names)
