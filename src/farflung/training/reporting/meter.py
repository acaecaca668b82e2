"""Records a run's rounds, and prices them if the run was given a network."""

import contextlib
from collections.abc import Iterator
from typing import Any

from farflung.comm.ledger import Ledger
from farflung.comm.rounds import Events
from farflung.network.clock import run_clock
from farflung.network.descriptions import Pricing
from farflung.nodes.nodes import Nodes
from farflung.training.processes.team import Team
from farflung.training.storage.folder import TRAFFIC, RunFolder
from farflung.training.storage.traffic_file import TrafficLines, TrafficRecord, read_traffic


class Meter:
    """`record` holds the rounds only if they are to be priced. The run folder gets them in any case."""

    def __init__(self, pricing: Pricing, ledger: Ledger, nodes: Nodes, folder: RunFolder | None) -> None:
        self._pricing, self._ledger, self._folder = pricing, ledger, folder
        self._lines = TrafficLines() if folder and folder.keeper else None
        self._alike: dict[Events, Events] = {}
        self._placement, self._sent_inside = nodes.placement, 0
        self.record = TrafficRecord(ledger.num_nodes, nodes.placement.whole_layout.size * nodes.params.itemsize)

    def start(self, done: int) -> None:
        if self._lines and not done:
            self._lines.begin(self.record)
        if self._folder and done and self._pricing.names_links:
            self.record = read_traffic(self._folder.path / TRAFFIC) or self.record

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

    def settle(self, team: Team) -> None:
        """Brings the ledger and the folder up to date, for a checkpoint."""
        team.together(self.flush)
        if self._placement.inside.size > 1:
            self._ledger.record("inside_node", sum(team.transport.share(self._sent_inside)))
            self._sent_inside = 0

    def flush(self) -> None:
        if self._folder and self._lines:
            self._folder.append_traffic(self._lines.take())

    def summary(self, steps: int, measured_step_seconds: float) -> dict[str, Any]:
        """Nothing without a network, or if the folder lacks the rounds from before a resume."""
        if not (self._pricing.names_links and self.record.covers(steps, self._ledger.per_node())):
            return {}
        network = self._pricing.links(self.record.num_nodes)
        clock = run_clock(self.record.traffic, steps, network, self._pricing.step_seconds() or measured_step_seconds)
        return {"network": network.description, **clock.summary()}
