"""Records a run's traffic, and prices it if the run was given a network."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from farflung.comm.ledger import Events, Ledger
from farflung.comm.world import World
from farflung.network.clock import run_clock
from farflung.network.descriptions import Pricing
from farflung.nodes.nodes import Nodes
from farflung.runfolder.folder import TRAFFIC, RunFolder
from farflung.runfolder.traffic import TrafficLines, TrafficRecord, read_traffic, upgrade


class TrafficRecorder:
    """`record` holds the traffic only if it is to be priced. The run folder gets it in any case."""

    def __init__(self, pricing: Pricing, ledger: Ledger, nodes: Nodes, folder: RunFolder | None, seed: int) -> None:
        self._pricing, self._ledger, self.folder, self._seed = pricing, ledger, folder, seed
        self._lines = TrafficLines() if folder and folder.writer else None
        self._alike: dict[Events, Events] = {}
        self._placement, self._sent_inside = nodes.placement, 0
        self.record = TrafficRecord(ledger.num_nodes, nodes.placement.whole_layout.size * nodes.layout.dtype.itemsize)

    def start(self, done: int) -> None:
        if self._lines and not done:
            self._lines.begin(self.record)
        if self._lines and self.folder and done:
            upgrade(self.folder.path / TRAFFIC)
        if self.folder and done and self._pricing.names_links:
            self.record = read_traffic(self.folder.path / TRAFFIC) or self.record

    def count(self, step: int, events: Events) -> None:
        if events and self._lines:
            self._lines.add(step, events)
        if events and self._pricing.names_links:
            self.record.traffic[step] = self._alike.setdefault(events, events)

    @contextlib.contextmanager
    def counting_inside(self) -> Iterator[None]:
        """What a node's devices send each other outside it, for evaluation or a checkpoint, does not count."""
        self._placement.take_bytes_sent()
        yield
        self._sent_inside += self._placement.take_bytes_sent()

    def settle(self, world: World) -> None:
        """Brings the ledger and the folder up to date, for a checkpoint."""
        world.on_all_ranks(self.flush)
        if self._placement.inside.size > 1:
            self._ledger.record("inside_node", sum(world.transport.share(self._sent_inside)))
            self._sent_inside = 0

    def flush(self) -> None:
        if self.folder and self._lines:
            self.folder.append(TRAFFIC, "".join(self._lines.unwritten))
            self._lines.unwritten.clear()

    def priced(self, steps: int, measured_step_seconds: float, warn: Callable[[str], None]) -> dict[str, Any]:
        if not self._pricing.names_links:
            return {}
        if not self.record.covers(steps, self._ledger.per_node()):
            warn("The run cannot be priced, since its folder lacks the traffic from before it resumed.")
            return {}
        network = self._pricing.links(self.record.num_nodes)
        step_seconds = self._pricing.step_seconds() or measured_step_seconds
        clock = run_clock(self.record.traffic, steps, network, step_seconds, self._seed)
        return {"network": network.description, **clock.summary()}
