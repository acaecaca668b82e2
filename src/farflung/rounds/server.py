"""The server of a live asynchronous run. It is a thread on the host of node 0, and takes messages as they come.

It keeps the run's weights, which start as that host's first ones or as its checkpoint. Each update goes to the
strategy's `on_arrival`, which steps those weights at once or holds the update back until the end at the latest;
`strategies/async_diloco.py` is an example. The first update that arrives opens a *window* of the strategy's `grace`,
which is empty by default. When that closes, each waiting node gets the weights and its next steps.

A host tells it all that its nodes do, in order. So the server's list of actions suffices to repeat the run.
"""

import contextlib
import dataclasses
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from farflung.comm.ledger import Ledger
from farflung.comm.live.channel import Channel
from farflung.comm.live.host import Host
from farflung.comm.live.messages import Seat
from farflung.errors import PeerLostError, RunFailedError
from farflung.network.actions import Action, MessageSizes
from farflung.network.protocols import ServerProtocol
from farflung.network.timeline import Tally
from farflung.nodes.consensus import Buffers
from farflung.rounds.asynchronous import settled
from farflung.rounds.history import History
from farflung.rounds.trees import receive_tree, send_tree
from farflung.strategies.parts.server import Serving
from farflung.strategies.parts.updates import Packet

SERVER_CHANNEL = "server"  # Tells calls to the server from those of a round in lock step.
_POLL = 0.05
_PACE_SMOOTHING = 0.2  # The latest step's weight in the moving average of a node's time per step.


def call_server(host: Host, seat: Seat) -> Channel | None:
    """Gives a channel to the server on that host, or None if it does not answer within the heartbeat timeout."""
    link = host.links.to(seat.host)
    channel = Channel(link, host.links.bell, (SERVER_CHANNEL, secrets.token_hex(8)), first=True)
    channel.send(memoryview(b""))
    deadline = time.monotonic() + host.notice.heartbeat_timeout
    while not channel.has_message and time.monotonic() < deadline:
        time.sleep(_POLL / 10)
    with contextlib.suppress(PeerLostError):
        if channel.has_message:
            channel.receive(0)
            return channel
    channel.close()
    return None


@dataclasses.dataclass(eq=False)
class _Peer:
    """A host that is connected.

    Attributes:
        has_stopped: it has sent its remainder.
        statistics: what its data gives for the BatchNorm layers of the result.
    """

    seat: Seat
    link: Channel
    is_admitted: bool = False
    has_stopped: bool = False
    statistics: Tensor | None = None


class Closing(NamedTuple):
    """What the result is made of: its weights, the buffers that count, and the greatest age of a node."""

    weights: Tensor
    buffers: list[Buffers]
    oldest: int


class LiveServer:
    """Answers the hosts' messages. Hold its `lock` to look at its state.

    Args:
        serving: has the weights, and runs the strategy's rule on them.
        protocol: decides when to pull and to reply, and how many steps a round has.
        steps: the length of the run.

    Attributes:
        closing: set from when all hosts have stopped, until the result is published.
        failure: what has ended its thread.
    """

    def __init__(
        self, host: Host, serving: Serving, protocol: ServerProtocol, sizes: MessageSizes, ledger: Ledger, steps: int
    ) -> None:
        self._host = host
        self._serving = serving
        self._protocol = protocol
        self._sizes = sizes
        self._ledger = ledger
        self._num_nodes = ledger.num_nodes
        self._steps = steps
        self._device = serving.weights.device
        self.history = History(Tally(self._num_nodes, len(sizes.updates)), [0] * self._num_nodes)
        self.lock = threading.RLock()
        self._stopped = threading.Event()
        self.closing: Closing | None = None
        self.failure: BaseException | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._peers: list[_Peer] = []
        self._remainders: list[tuple[Seat, Tensor, list[tuple[int, Buffers]]]] = []
        self._threads: list[threading.Thread] = []
        self._result: dict[str, Any] | None = None
        self._started_at: int | None = None
        serving.leave_globals_alone()

    def open(self, most_bytes: int) -> None:
        """Starts to serve, from its `history`. A host's message may have `most_bytes`."""
        self._most_bytes = most_bytes
        self._total = sum(self.history.node_steps)
        for node in [node for node, state in enumerate(self.history.tally.states) if state != "away"]:
            self._note_leaving(node)
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._listen, self._serve)]
        for thread in self._threads:
            thread.start()

    def ask_for_statistics(self, model: dict[str, Any]) -> None:
        """Sends the result to the hosts that have ended with the run, since each has only its own nodes' data."""
        with self.lock:
            peers = self._peers_at_the_end()
            self._tell(peers, "measure", model, [node for peer in peers for node in peer.seat.nodes])

    def statistics(self) -> list[Tensor] | None:
        """Gives the answers of those hosts that are still there, once all of them have answered."""
        with self.lock:
            peers = self._peers_at_the_end()
            answers = [peer.statistics for peer in peers if peer.statistics is not None]
            return answers if len(answers) == len(peers) else None

    def _peers_at_the_end(self) -> list[_Peer]:
        return sorted((peer for peer in self._peers if peer.has_stopped), key=lambda peer: peer.seat.first)

    def publish(self, model: dict[str, Any], first_weights: str) -> None:
        """Sends every host the result, with the run's record."""
        with self.lock:
            assert self.closing
            self._result = {
                "model": model,
                "oldest": self.closing.oldest,
                "findings": {"node_steps": self.history.node_steps, **self._serving.findings()},
                "first_weights": first_weights,
                "history": self.history.packed(),
            }
            self.closing = None
            self._tell(self._peers, "result", self._result)

    def close(self) -> None:
        """Stops serving. Once there is a result, it waits until each host has hung up, as one does that has it."""
        while self._result and self._peers and not self.failure:
            time.sleep(_POLL)
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        for peer in self._peers:
            peer.link.close()

    @property
    def _is_over(self) -> bool:
        return self._total >= self._steps * self._num_nodes

    def _now(self) -> int:
        if self._started_at is not None:
            self.history.elapsed = time.monotonic_ns() - self._started_at
        return self.history.elapsed

    # Other threads wait for calls and messages, and hand them to the one that serves.

    def _listen(self) -> None:
        """Takes the calls of the hosts that the coordinator has let in."""
        links = self._host.links
        while not self._stopped.is_set():
            rung = links.bell.count
            for seat in self._host.notice.present:
                link = links.to(seat.host)
                for name in link.new_channels():
                    if name[0] == SERVER_CHANNEL and name[-1]:
                        channel = Channel(link, links.bell, name[:-1], first=False)
                        with contextlib.suppress(PeerLostError):
                            channel.send(memoryview(channel.receive(0)))
                            threading.Thread(target=self._attend, args=[seat, channel], daemon=True).start()
            links.bell.wait(rung, _POLL)

    def _attend(self, seat: Seat, link: Channel) -> None:
        peer = _Peer(seat, link)
        self._later(self._admit, peer)
        try:
            while not self._stopped.is_set():
                self._later(self._take, peer, *receive_tree(link, self._most_bytes, self._device))
        except PeerLostError:
            pass
        finally:
            link.close()
            self._later(self._drop, peer)

    def _later(self, job: Callable[..., None], *arguments: Any) -> None:
        self._jobs.put(lambda: job(*arguments))

    @torch.no_grad()
    def _serve(self) -> None:
        try:
            while not self._stopped.is_set():
                with self.lock:
                    wait = self._follow_protocol()
                with contextlib.suppress(queue.Empty):
                    job = self._jobs.get(timeout=wait)
                    with self.lock:
                        job()
                        self._close_if_all_have_stopped()
        except BaseException as error:
            self.failure = error

    # What the server does.

    def _follow_protocol(self) -> float:
        """Gives the seconds until it should be asked again."""
        while not self._is_over and (due := self._protocol.due()) is not None:
            if due > (now := self._now()):
                return min(_POLL, (due - now) / 1e9)
            for kind, node, fragment, steps in self._protocol.orders(now):
                peer = [peer for peer in self._peers if node in peer.seat.nodes]
                if kind != "pull":
                    self.history.actions.append(Action(kind, node, fragment))
                if kind == "close":
                    self._serving.close_window(fragment)
                elif kind == "reply":
                    self._require_finite()
                    self.history.tally.sent += self._sizes.replies[fragment]
                    self._tell(peer, "reply", node, fragment, steps, self._serving.reply(node, fragment))
                else:
                    self._tell(peer, "pull", node, fragment)
        return _POLL

    def _admit(self, peer: _Peer) -> None:
        nodes = peer.seat.nodes
        for former in [each for each in self._peers if {*each.seat.nodes} & {*nodes}]:  # The same host, before a break.
            self._drop(former)
        self._peers.append(peer)
        if self._result:
            self._tell([peer], "result", self._result)
        if self._is_over:
            return
        if self._started_at is None:
            self._started_at = time.monotonic_ns() - self.history.elapsed
        peer.is_admitted = True
        for node in nodes:
            self._protocol.join(node, 0)
            self.history.actions.append(Action("admit", node))
            self.history.tally.enter(node, "waits", self._now())
            self.history.tally.sent += sum(self._sizes.replies)
        fragments, *_ = map(self._serving.admit, nodes)  # All get the same.
        done = self.history.node_steps[nodes.start : nodes.stop]
        steps = self._protocol.first_steps([*nodes])
        self._tell([peer], "admit", done, steps, fragments)

    def _drop(self, peer: _Peer) -> None:
        """Goes on without a host that has hung up, or has been silent for `heartbeat_timeout`."""
        if peer in self._peers:
            self._peers.remove(peer)
            peer.link.close()
            for node in peer.seat.nodes if peer.is_admitted and not peer.has_stopped else ():
                self._protocol.leave(node, self._now())
                self._note_leaving(node)

    def _note_leaving(self, node: int) -> None:
        self.history.actions.append(Action("leave", node))
        self.history.tally.lose(node, self._now())

    def _take(self, peer: _Peer, kind: str, *content: Any) -> None:
        if peer in self._peers:
            getattr(self, f"_on_{kind}")(peer, *content)

    def _on_steps(self, peer: _Peer, nodes: list[int], step: int, nanoseconds: int, tokens: int) -> None:
        history = self.history
        protocol = self._protocol
        now = self._now()
        was_over = self._is_over
        history.tokens += tokens
        for node in nodes:
            history.actions.append(Action("step", node, step))
            history.node_steps[node] += 1
            history.tally.enter(node, "computes", now - nanoseconds)
            history.tally.compute(node, nanoseconds)
            pace = protocol.paces[node] or nanoseconds
            protocol.paces[node] = round(pace + _PACE_SMOOTHING * (nanoseconds - pace))
            protocol.step(node, now)
            self._total += 1
        for ended in range(len(history.moments) + 1, min(self._total // self._num_nodes, self._steps) + 1):
            history.moments.append(history.tally.moment(ended, now))
        if not self._is_over:
            self._tell([peer], "progress")
        elif not was_over:
            self._tell(self._peers, "stop")

    def _on_update(self, peer: _Peer, node: int, fragment: int, waits: bool, work: Tensor, payload: Tensor) -> None:
        """Hands an update to the strategy, and lets its node wait for the reply. `work` is its steps and tokens."""
        self.history.actions += [Action("send", node, fragment), Action("arrive", node, fragment)]
        self.history.tally.deliver(node, fragment, self._sizes.updates[fragment])
        if waits:
            self.history.tally.enter(node, "waits", self._now())
        self._serving.arrive(node, fragment, Packet(work, payload))
        self._protocol.arrive(node, self._now())

    def _on_ack(self, peer: _Peer, kind: str, node: int, fragment: int) -> None:
        self.history.actions.append(Action("restart" if kind == "admit" else "receive", node, fragment))

    def _on_remainder(self, peer: _Peer, unsent: Tensor, buffers: list[tuple[int, Buffers]]) -> None:
        peer.has_stopped = True
        self._remainders.append((peer.seat, unsent, buffers))

    def _on_statistics(self, peer: _Peer, sums: Tensor) -> None:
        peer.statistics = sums

    def _close_if_all_have_stopped(self) -> None:
        """The result is the server's weights, moved by the mean of what the nodes have not sent."""
        have_stopped = all(peer.has_stopped or not peer.is_admitted for peer in self._peers)
        if self.closing or self._result or not (self._is_over and have_stopped):
            return
        self._require_finite()
        remainders = sorted(self._remainders, key=lambda remainder: remainder[0].first)
        nodes = [each for _, _, of_a_host in remainders for each in of_a_host]
        unsent = sum(unsent for _, unsent, _ in remainders) / max(1, len(nodes))
        ages = {index: age for index, (age, _) in enumerate(nodes)}
        buffers = [nodes[index][1] for index in settled(ages)]
        self.closing = Closing(self._serving.final_weights() - unsent, buffers, max(ages.values(), default=0))

    def _require_finite(self) -> None:
        if not self._serving.weights.isfinite().all():
            raise RunFailedError("The server's weights are not finite. Lower its rate.")

    def _tell(self, peers: Iterable[_Peer], kind: str, *content: Any) -> None:
        """Each message also says how far the run is."""
        progress = self._total, self.history.tokens, self._ledger.totals, self._ledger.syncs
        send_tree([peer.link for peer in peers], [kind, progress, *content], self._device)
