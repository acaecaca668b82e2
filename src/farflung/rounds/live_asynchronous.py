"""One host's side of a live asynchronous run. Its nodes talk to the server, and wait for no other node.

The other side is `server.py`, which runs as a thread on the host of node 0. A message of the kind `x` goes to the
receiver's method `_on_x`:

    server to host                                  host to server
    admit     start from these weights              took        it has taken the weights of an admit or a reply
    progress  the run has come this far             steps       these nodes have taken a step
    pull      send this fragment's update now       update      what a node has learnt, also unasked when its round ends
    reply     new weights, and the steps to take
    stop      the run has taken all its steps       remainder   what the nodes have not sent yet, and their buffers
    measure   sum up BatchNorm's statistics         statistics  those sums
    result    the final model, and the history
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from farflung.comm.ledger import Purpose
from farflung.comm.live.host import Host
from farflung.comm.live.link import Link
from farflung.comm.live.messages import UNTRAINED, Position, Version
from farflung.comm.transport import LocalTransport
from farflung.errors import BadInputError, PeerLostError
from farflung.network.timeline import Timeline
from farflung.nodes.consensus import Consensus
from farflung.nodes.modules import tensors_of
from farflung.rounds.asynchronous import AsynchronousMembership
from farflung.rounds.history import History
from farflung.rounds.hosting import Waiting
from farflung.rounds.membership import Owner, Turn
from farflung.rounds.server import PURPOSE, LiveServer
from farflung.rounds.trees import most_bytes_for, receive_tree, send_tree
from farflung.runfolder.identity import Scope
from farflung.strategies.pipeline import Pipeline

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 1.0


class LiveAsynchronous(AsynchronousMembership):
    """A step of the run ends here when this host learns that the nodes have taken it. Its own may take any number."""

    _max_steps: int

    def __init__(self, host: Host) -> None:
        super().__init__(held=host.seat.nodes)
        self._host = host
        self._alone = LocalTransport()
        self._server: LiveServer | None = None
        self._link: Link | None = None
        self._inbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._steps_left: dict[int, int] = {}  # For each node, until its round ends.
        self._steps_of_all = 0
        self._tokens_of_all = 0
        self._free_since = 0
        self._worked_at = 0.0
        self._has_computed = False
        self._is_admitted = False
        self._has_finished = False
        self._result: dict[str, Any] | None = None
        self._closing: Consensus | None = None

    @property
    def tokens(self) -> int:
        return self._tokens_of_all

    def attach(self, pipeline: Pipeline, owner: Owner, max_steps: int | None) -> None:
        super().attach(pipeline, owner, max_steps)
        self._ctx.comm.regroup(self._alone, [self._ids])
        self._waiting = Waiting(owner)
        self._device = self._ctx.params.device
        self._most_bytes = len(self._ids) * most_bytes_for(tensors_of(self._nodes.modules[0]))
        self._make_server()

    def _make_server(self) -> None:
        if 0 in self._ids:
            sizes = self._learners.coding.sizes
            ledger = self._ctx.comm.ledger
            self._server = LiveServer(self._host, self._serving, self._protocol(), sizes, ledger, self._max_steps)

    # The run.

    def open(self) -> bool:
        if self.step < self._max_steps:
            facts = self._owner.identity(self._first_weights).compared(Scope.LIVE)
            self._host.enter(Version(UNTRAINED, PURPOSE), self._num_nodes, facts)
            self._wait_while(self._host.outside)
            self._open_server()
        return False

    def _open_server(self) -> None:
        if self._server:
            self._wait_while(lambda: self._host.notice.obstacle)
            self._server.open(self._num_nodes * self._most_bytes)

    def turns(self) -> Iterator[Turn]:
        self._skip_missed_steps()
        self._has_computed = False
        while not self._result and (self._run_step() <= self.step or self._is_in_last_step()):
            self._keep_in_touch()
            due = self._nodes_that_can_step()
            if due:
                yield self._turn_of(dict.fromkeys(due, 0), min(self._run_step() + 1, self._max_steps))
            self._worked_at = time.monotonic()
        if self._result and self._is_in_last_step():
            self._take_result(self._result)
        with self.saving():
            self._end_step(self._serving.take_curves())

    def update(self, turn: Turn, lr: float, tokens: int | Tensor, first_stage: int = 0) -> None:
        """Also tells the server of the step, and sends the update of each node whose round it ends."""
        super().update(turn, lr, tokens, first_stage)
        self._nodes.readback.flush()  # A step that has failed must not be reported.
        due = [self._ids[row] for row in turn.node_steps or ()]
        now = time.monotonic_ns()
        self._send("steps", due, turn.step, now - self._free_since, int(tokens))
        self._free_since = now
        self._steps_of_all += len(due)
        self._has_computed = True
        for node in due:
            self._steps_left[node] -= 1
            if not self._steps_left[node]:
                self._send_update(node, 0)

    def load_consensus(self, consensus: Consensus, purpose: Purpose) -> None:
        """Until the end, that is the model which this host last got from the server."""
        if self._result and self.step == self._max_steps:
            consensus.load_state_dict(self._result["model"])
        else:
            consensus.load_mean(purpose, self._learners.per_node.anchor[0])

    def finish(self) -> None:
        self._has_finished = True
        self._hang_up()

    def leave(self) -> None:
        self._hang_up()
        self._host.leave(self._has_finished)

    def _run_step(self) -> int:
        """The steps that the run has taken, as far as this host knows."""
        return self._steps_of_all // self._num_nodes

    def _is_in_last_step(self) -> bool:
        return self.step + 1 == self._max_steps

    def _skip_missed_steps(self) -> None:
        """A host that is slow to evaluate or call back would do nothing else, so it skips to the run's step."""
        missed = range(self.step + 1, min(self._run_step(), self._max_steps) + 1)
        if missed and time.monotonic() - self._worked_at > _PATIENCE_SECONDS:
            self.step = next(filter(self._owner.saves_at, reversed(missed)), missed[-1]) - 1

    def _keep_in_touch(self) -> None:
        """Stops on a signal, helps this host's server to close the run, and connects to the server if need be."""
        self._check()
        if self._server and self._server.closing:
            self._close(self._server)
        if not self._link:
            self._wait_while(self._connect)

    def _nodes_that_can_step(self) -> list[int]:
        """Gives them if no message is to be read first. Otherwise it reads one, or waits a moment for one."""
        due = [node for node, left in self._steps_left.items() if left]
        if not due or not self._inbox.empty():
            with contextlib.suppress(queue.Empty):
                with self._idle():
                    message = self._inbox.get(timeout=_POLL_SECONDS)
                self._read(message)
            return []
        if self._too_few():
            self._wait_while(lambda: self._too_few() if self._inbox.empty() else None)
            return []
        return due

    # What the server says.

    @torch.no_grad()
    def _read(self, message: list[Any] | None) -> None:
        if message is None:
            self._link = None
            self._steps_left = {}
            self._owner.warn("The link to the server is lost, and with it this host's work since its last update.")
            return
        kind, progress, *content = message
        steps_of_all, self._tokens_of_all, traffic, syncs = progress
        self._steps_of_all = steps_of_all if kind == "admit" else max(self._steps_of_all, steps_of_all)
        if not self._server:
            self._ctx.comm.ledger.totals = traffic
            self._ctx.comm.ledger.syncs = syncs
        if kind != "progress":
            getattr(self, f"_on_{kind}")(*content)

    def _on_admit(self, done: list[int], steps: list[int], fragments: list[Tensor]) -> None:
        self.node_steps[self._ids.start : self._ids.stop] = done
        self._steps_left = dict(zip(self._ids, steps, strict=True))
        self._is_admitted = True
        for node in self._ids:
            self._restart(node, fragments)
            self._ages[node] = 0
            self._send("took", "admit", node, 0)
        self._free_since = time.monotonic_ns()
        before = self.step
        step = self._run_step()
        if step < before or not (self._server or self._has_computed):
            self.step = step
            self._owner.jumped(before)
        if step or before:
            self._owner.warn(f"This host goes on from step {step:,}, with the server's weights.")

    def _on_reply(self, node: int, fragment: int, steps: int, weights: Tensor) -> None:
        self._learners.receive(self._row_of(node), fragment, weights)
        self._steps_left[node] = steps
        self._send("took", "reply", node, fragment)

    def _on_pull(self, node: int, fragment: int) -> None:
        self._send_update(node, fragment)

    @torch.no_grad()
    def _send_update(self, node: int, fragment: int) -> None:
        self._nodes.require_finite(self.step + 1)  # This host then drops out, and has spoilt nothing.
        self._send("update", node, fragment, not self._steps_left[node], *self._packet(node, fragment))

    def _on_stop(self) -> None:
        if self._steps_left:
            self._nodes.require_finite(self.step + 1)
            unsent = sum(map(self._learners.unsent, range(len(self._ids))))
            ages = self._ages[self._ids.start : self._ids.stop]
            buffers = [dict(module.named_buffers()) for module in self._nodes.modules]
            self._send("remainder", unsent, list(zip(ages, buffers, strict=True)))
        self._steps_left = {}

    def _on_measure(self, model: dict[str, Any], members: list[int]) -> None:
        consensus = self._new_consensus()
        consensus.load_state_dict(model)
        self._send("statistics", self._owner.refresh.sums(consensus.model, members, self._max_steps))

    def _on_result(self, result: dict[str, Any]) -> None:
        self._result = result
        if not self._is_admitted:  # It came too late, and has nothing to say of the earlier steps.
            self.step = self._max_steps - 1
        self._host.post(version=Version(Position(self._max_steps, closing=True), PURPOSE))

    # The end.

    def _close(self, server: LiveServer) -> None:
        """Makes the result, and publishes it once the hosts have measured its statistics. Call it until then."""
        assert server.closing
        refresh = self._owner.refresh
        if self._closing is None:
            self._closing = self._new_consensus()
            self._closing.load_mean("evaluation", server.closing.weights, server.closing.buffers)
            if refresh.estimates:
                server.ask_for_statistics(self._closing.state_dict())
        answers = server.statistics() if refresh.estimates else []
        if answers is None:
            return
        if answers:
            refresh.apply(self._closing.model, torch.stack(answers).sum(0))
        server.publish(self._closing.state_dict(), self._first_weights)
        self._closing = None

    def _new_consensus(self) -> Consensus:
        comm = self.comm_for_observers(self._ctx.comm)
        return Consensus(self._nodes, comm, refresh=self._owner.refresh)

    def _take_result(self, result: dict[str, Any]) -> None:
        self._ctx.findings |= result["findings"]
        self._warn_of_a_poor_result(result["oldest"])
        self.timeline = Timeline(self._num_nodes, "real hosts", None, History.unpacked(result["history"]).moments)

    # The link.

    def _connect(self) -> str | None:
        """Calls the server. Gives the obstacle, if there is one."""
        self._host.outside()
        notice = self._host.notice
        seat = next((seat for seat in notice.present if seat.first == 0), None)
        if not seat:
            return "the host of node 0, which is the server, is not here"
        if notice.obstacle and not self._steps_of_all and not self._server:
            return notice.obstacle
        self._link = self._host.handshake(PURPOSE).call(seat)
        if not self._link:
            return f"the server on the {seat} does not answer"
        threading.Thread(target=self._listen, args=[self._link, self._inbox], daemon=True).start()
        return None

    def _listen(self, link: Link, inbox: queue.SimpleQueue[list[Any] | None]) -> None:
        try:
            while (message := receive_tree(link, self._most_bytes, self._device))[0] != "result":
                inbox.put(message)
        except PeerLostError:
            message = None
        finally:
            link.close()
        inbox.put(message)

    def _send(self, *message: Any) -> None:
        assert self._link
        send_tree([self._link], list(message), self._device)

    def _hang_up(self) -> None:
        if self._link:
            self._link.close()
        self._link = None
        self._inbox = queue.SimpleQueue()
        self._steps_left = {}
        if self._server:
            self._server.close()

    def _too_few(self) -> str | None:
        least = self._host.notice.min_hosts
        present = len(self._host.notice.present)
        return f"the run needs {least} hosts, and has {present}" if 0 < present < least else None

    def _wait_while(self, find_obstacle: Callable[[], str | None]) -> None:
        began = time.monotonic()
        told = ""
        with self._idle():
            while (obstacle := find_obstacle()) is not None:
                self._check()
                if obstacle not in ("", told) and time.monotonic() - began > _PATIENCE_SECONDS:
                    told = obstacle
                    self._owner.warn(f"Waiting for up to {self._host.timeout:g} s: {obstacle}.")
                    self._waiting.save(self.step)
                if time.monotonic() - began > self._host.timeout:
                    raise self._host.timed_out(obstacle or "the coordinator has not let this host in")
                time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def _idle(self) -> Iterator[None]:
        """The time inside it is no part of the next step's."""
        began = time.monotonic_ns()
        try:
            yield
        finally:
            idle = time.monotonic_ns() - began
            self._free_since += idle
            self._alone.seconds_waited += idle / 1e9

    def _check(self) -> None:
        if self._owner.is_interrupted():
            self._waiting.stop(self.step)
        if self._server and self._server.failure:
            raise self._server.failure

    # State. Only the server's counts, since a node that rejoins starts from the server's weights.

    def saving(self) -> contextlib.AbstractContextManager[object]:
        return self._server.lock if self._server else contextlib.nullcontext()

    def state_dict(self) -> dict[str, Any]:
        result = self._result if self.step == self._max_steps else None
        return {"result": result, "history": self._server and self._server.history.packed()}

    def load_state_dict(self, shared: Mapping[str, Any], state_of: Callable[[int], Any]) -> None:
        if self._server:
            self._server.history = History.unpacked(shared["history"])
        if shared["result"] and self.step == self._max_steps:
            self._result = shared["result"]
            self._take_result(shared["result"])

    def should_load(self, shared: Mapping[str, Any]) -> bool:
        if "history" not in shared:
            raise BadInputError("This state is not from a live run. Load only the model's weights, before wrap.")
        if not self._server:
            self._owner.warn("This host keeps the weights that it got from the server.")
        return self._server is not None

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """Starts the server anew, so that all hosts go on from the loaded state."""
        self._hang_up()
        self._make_server()
        self._steps_of_all = 0
        yield
        if not self._result:
            self._open_server()

    def write_record(self, folder: Path) -> None:
        if self._result:
            History.unpacked(self._result["history"]).write_actions(folder, self._result["first_weights"])
        elif self._server:
            self._server.history.write_actions(folder, self._first_weights)
