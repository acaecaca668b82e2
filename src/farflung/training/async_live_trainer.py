"""The `Trainer` of one host of a live asynchronous run. Its nodes talk to the server, and wait for no other node."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from farflung._util.trees import map_tensors
from farflung.comm.live.link import Link
from farflung.comm.live.messages import UNTRAINED, Position, Version
from farflung.errors import BadInputError, PeerLostError
from farflung.network.timeline import Timeline
from farflung.nodes.modules import tensors_of
from farflung.runfolder.actions import ActionLog
from farflung.runfolder.checkpoint import SHARED
from farflung.training.async_trainer import AsyncTrainer
from farflung.training.history import History
from farflung.training.host_trainer import HostTrainer
from farflung.training.live_server import PURPOSE, LiveServer
from farflung.training.peer_messages import most_bytes_for, receive_tree, send_tree
from farflung.training.trainer import Outcome
from farflung.training.triggers import Triggers

_POLL, _PATIENCE = 0.05, 1.0


class AsyncLiveTrainer(HostTrainer, AsyncTrainer):
    """A step of the run ends here when this host learns that the nodes have taken it. Its own may take any number."""

    def _prepare(self) -> None:
        super()._prepare()
        if self.feed.shards is None:
            raise BadInputError("A node that rejoins must find its place in the data. Give data that can be indexed.")
        self._device, self._most_bytes = self.world.device, len(self.ids) * most_bytes_for(tensors_of(self.job.model))
        self._link: Link | None = None
        self._inbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._steps_left: dict[int, int] = {}
        self._total = self._tokens_of_all = self._free_since = 0
        self._waited = self._worked_at = 0.0
        self._has_computed = self._is_open = self._is_admitted = False
        self._result: dict[str, Any] | None = None
        self._closing_model: dict[str, Any] | None = None
        sizes, steps, protocol = self.learners.coding.sizes, self.length.max_steps, self.protocol()
        self._server = (
            LiveServer(self._host, self.serving, protocol, sizes, self.comm.ledger, steps) if 0 in self.ids else None
        )
        self._exits.callback(self._hang_up)

    def _begin(self) -> None:
        super()._begin()
        if self.steps_done < self.length.max_steps:
            self._result = self.consensus.agreed = None
            self._host.enter(Version(UNTRAINED, PURPOSE), self.job.num_nodes, self._facts(self.first_weights))
            self._wait_while(self._host.outside)
            if self._server:
                self._wait_while(lambda: self._host.notice.obstacle)
                self._server.open(self.job.num_nodes * self._most_bytes)
                self._is_open = True

    def step(self) -> float:
        began, self._waited, self._has_computed = time.perf_counter(), 0.0, False
        while not self._result and (self._total // self.job.num_nodes <= self.steps_done or self._is_last()):
            self._work()
            self._worked_at = time.monotonic()
        if self._result and self._is_last():
            self._take_result()
        self.consensus.server_weights = self.learners.per_node.anchor[0]
        self.monitor.metrics.tokens = self._tokens_of_all
        if self._server:
            with self._server.lock:
                self.monitor.metrics.count_round(0.0, self.serving.take_curves())
        return self._end_step(began, self._waited)

    def _take_a_stretch(self, first: int, triggers: Triggers) -> None:
        """A host that is slow to evaluate or call back would do nothing else, so it skips to the run's step."""
        missed = range(first, min(self._total // self.job.num_nodes, self.length.max_steps) + 1)
        if missed and time.monotonic() - self._worked_at > _PATIENCE:
            self.steps_done = next(filter(triggers.is_scheduled, reversed(missed)), missed[-1]) - 1

    def _is_last(self) -> bool:
        return self.steps_done + 1 == self.length.max_steps

    def _work(self) -> None:
        """Reads what has come, and takes a step with each node that can."""
        self._check()
        if self._server and self._server.closing and self._is_open:
            self._close(self._server)
        if not self._link:
            self._wait_while(self._connect)
        due = [node for node, left in self._steps_left.items() if left]
        if due and self._too_few() and self._inbox.empty():
            self._wait_while(lambda: self._too_few() if self._inbox.empty() else None)
        elif not due or not self._inbox.empty():
            with contextlib.suppress(queue.Empty):
                with self._idle():
                    message = self._inbox.get(timeout=_POLL)
                self._read(message)
        else:
            self._take_steps(due)

    def _take_steps(self, due: list[int]) -> None:
        step = min(self._total // self.job.num_nodes + 1, self.length.max_steps)
        tokens = int(self._compute(dict.fromkeys(due, 0), step, self._has_computed))
        self.nodes.readback.flush()  # A step that has failed must not be reported.
        self._has_computed, self._total, now = True, self._total + len(due), time.monotonic_ns()
        self._send("steps", due, step, now - self._free_since, tokens)
        self._free_since = now
        for node in due:
            self._steps_left[node] -= 1
            if not self._steps_left[node]:
                self._on_pull(node, 0)

    # What the server says.

    @torch.no_grad()
    def _read(self, message: list[Any] | None) -> None:
        if message is None:
            self._link, self._steps_left = None, {}
            self.observer.warn("The link to the server is lost, and with it this host's work since its last update.")
            return
        kind, (total, self._tokens_of_all, traffic, syncs), *content = message
        self._total = total if kind == "admit" else max(self._total, total)
        if not self._server:
            self.comm.ledger.totals, self.comm.ledger.syncs = traffic, syncs
        if kind != "progress":
            getattr(self, f"_on_{kind}")(*content)

    def _on_admit(self, done: list[int], steps: list[int], fragments: list[Tensor]) -> None:
        self.node_steps[self.ids.start : self.ids.stop] = done
        self._steps_left, self._is_admitted = dict(zip(self.ids, steps, strict=True)), True
        for node in self.ids:
            self._restart(node, fragments)
            self.ages[node] = 0
            self._send("took", "admit", node, 0)
        step, self._free_since = self._total // self.job.num_nodes, time.monotonic_ns()
        if (goes_back := step < self.steps_done) and self.folder:
            self.folder.rewind(step)
        if goes_back or not (self._server or self._has_computed):
            self.steps_done = step
        if step or goes_back:
            self.observer.warn(f"This host goes on from step {step:,}, with the server's weights.")

    def _on_reply(self, node: int, fragment: int, steps: int, weights: Tensor) -> None:
        self.learners.receive(node - self.ids.start, fragment, weights)
        self._steps_left[node] = steps
        self._send("took", "reply", node, fragment)

    @torch.no_grad()
    def _on_pull(self, node: int, fragment: int) -> None:
        self.nodes.require_finite(self.steps_done + 1)  # This host then drops out, and has spoilt nothing.
        self._send("update", node, fragment, not self._steps_left[node], *self._packet(node, fragment))

    def _on_stop(self) -> None:
        if self._steps_left:
            self.nodes.require_finite(self.steps_done + 1)
            unsent = sum(map(self.learners.unsent, range(len(self.ids))))
            buffers = [dict(module.named_buffers()) for module in self.nodes.modules]
            self._send("rest", unsent, list(zip(self.ages[self.ids.start : self.ids.stop], buffers, strict=True)))
        self._steps_left = {}

    def _on_measure(self, model: dict[str, Any], members: list[int]) -> None:
        self._send("statistics", self._refresh.sums(self._loaded(model), members, self.length.max_steps))

    def _on_result(self, result: dict[str, Any]) -> None:
        self._result = result
        if not self._is_admitted:  # It came too late, and has nothing to say of the earlier steps.
            self.steps_done = self.length.max_steps - 1
        self._host.post(version=Version(Position(self.length.max_steps, closing=True), PURPOSE))

    # The end.

    def _close(self, server: LiveServer) -> None:
        """Makes the result, and publishes it once the hosts have measured its statistics. Call it until then."""
        assert server.closing
        weights, buffers, oldest = server.closing
        if self._closing_model is None:
            self.consensus.server_weights = weights
            self.consensus.node_buffers = buffers
            self.consensus.load_mean()
            self.consensus.node_buffers = None
            self._closing_model = map_tensors(torch.clone, self.consensus.state_dict())
            if self._refresh.estimates:
                server.ask_for_statistics(self._closing_model)
        answers = server.statistics() if self._refresh.estimates else []
        if answers is None:
            return
        model = self._loaded(self._closing_model)
        if answers:
            self._refresh.apply(model, torch.stack(answers).sum(0))
        self._publish(server, oldest)
        self._closing_model = None

    def _loaded(self, state: dict[str, Any]) -> nn.Module:
        """Gives the consensus model with these weights and buffers."""
        self.consensus.agreed = state
        self.consensus.load_mean()
        self.consensus.agreed = None
        return self.consensus.model

    def _publish(self, server: LiveServer, oldest: int) -> None:
        with server.lock:
            findings = {"node_steps": server.history.node_steps, **self.serving.findings()}
            record = {"findings": findings, "first_weights": self.first_weights, "history": server.history.packed()}
            server.publish({"model": self.consensus.state_dict(), "oldest": oldest, **record})
        self._is_open = False

    def _take_result(self) -> None:
        assert self._result
        history, self.consensus.agreed = History.unpacked(self._result["history"]), self._result["model"]
        self.ctx.findings |= self._result["findings"]
        self._warn_of_a_poor_result(self._result["oldest"])
        self.traffic.replace(Timeline(self.job.num_nodes, "real hosts", None, history.moments))
        self._write_actions(history, self._result["first_weights"])

    def _write_actions(self, history: History, first_weights: str) -> None:
        if self.folder and history.moments:
            ActionLog.model_construct(
                first_weights=first_weights,
                num_nodes=self.job.num_nodes,
                step=len(history.moments),
                actions=history.actions,
            ).write(self.folder.path)

    def _finish(self) -> Outcome:
        self._hang_up()
        return super()._finish()

    # The link.

    def _connect(self) -> str | None:
        """Gives the obstacle, if there is one."""
        self._host.outside()
        if not (seat := next((seat for seat in self._host.notice.present if seat.first == 0), None)):
            return "the host of node 0, which is the server, is not here"
        if self._host.notice.obstacle and not self._total and not self._server:
            return self._host.notice.obstacle
        if not (link := self._host.handshake(PURPOSE).call(seat)):
            return f"the server on the {seat} does not answer"
        self._link = link
        threading.Thread(target=self._listen, args=[link], daemon=True).start()
        return None

    def _listen(self, link: Link) -> None:
        try:
            while (message := receive_tree(link, self._most_bytes, self._device))[0] != "result":
                self._inbox.put(message)
        except PeerLostError:
            message = None
        finally:
            link.close()
        self._inbox.put(message)

    def _send(self, *message: Any) -> None:
        assert self._link
        send_tree([self._link], list(message), self._device)

    def _hang_up(self) -> None:
        if self._link:
            self._link.close()
        if self._server:
            self._server.close()

    def _too_few(self) -> str | None:
        least, present = self._host.notice.min_hosts, len(self._host.notice.present)
        return f"the run needs {least} hosts, and has {present}" if 0 < present < least else None

    def _wait_while(self, find_obstacle: Callable[[], str | None]) -> None:
        began, told = time.monotonic(), ""
        with self._idle():
            while (obstacle := find_obstacle()) is not None:
                self._check()
                if obstacle not in ("", told) and time.monotonic() - began > _PATIENCE:
                    self.observer.warn(f"Waiting for up to {self.options.timeout:g} s: {(told := obstacle)}.")
                    self._save_while_waiting()
                if time.monotonic() - began > self.options.timeout:
                    raise self._host.timed_out(obstacle or "the coordinator has not let this host in")
                time.sleep(_POLL)

    @contextlib.contextmanager
    def _idle(self) -> Iterator[None]:
        """This time is no part of the next step's."""
        began = time.monotonic_ns()
        try:
            yield
        finally:
            idle = time.monotonic_ns() - began
            self._free_since, self._waited = self._free_since + idle, self._waited + idle / 1e9

    def _check(self) -> None:
        self._check_stop()
        if self._server and self._server.failure:
            raise self._server.failure

    # Checkpoints. Only the server's counts, since a node that rejoins starts from the server's weights.

    def _save(self) -> None:
        with self._server.lock if self._server else contextlib.nullcontext():
            if self._server:
                self._write_actions(self._server.history, self.first_weights)
            super()._save()

    def _own_state(self) -> dict[str, Any]:
        result = self._result if self.steps_done == self.length.max_steps else None
        return super()._own_state() | {"result": result, "history": self._server and self._server.history.packed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        shared = state[SHARED]
        if self._server:
            self._server.history = History.unpacked(shared["history"])
        if shared["result"] and self.steps_done == self.length.max_steps:
            self._result = shared["result"]
            self._take_result()
