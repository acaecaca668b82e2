"""The count of what would travel if every node were a machine of its own."""

import dataclasses
from typing import Literal, get_args

Purpose = Literal["training", "startup", "evaluation", "checkpoint", "control", "inside_node"]


@dataclasses.dataclass
class Ledger:
    """Bytes by purpose, summed over all nodes. Whole numbers, so that every layout agrees exactly."""

    num_nodes: int
    totals: dict[str, int] = dataclasses.field(default_factory=dict)
    syncs: int = 0
    _talked: bool = False

    def record(self, purpose: Purpose, total_bytes: int) -> None:
        self.totals[purpose] = self.totals.get(purpose, 0) + total_bytes
        self._talked |= purpose == "training" and total_bytes > 0

    def record_ring(self, purpose: Purpose, payload_bytes: int, members: int | None = None) -> None:
        """A ring all-reduce, in which each of n members sends 2(n - 1)/n of the payload."""
        self.record(purpose, 2 * ((self.num_nodes if members is None else members) - 1) * payload_bytes)

    def end_step(self) -> bool:
        """Says whether the step had training traffic."""
        talked, self._talked = self._talked, False
        self.syncs += talked
        return talked

    def per_node(self, purpose: Purpose = "training") -> float:
        """The mean over nodes of the bytes sent. Each byte sent is received once, so it is that mean too."""
        return self.totals.get(purpose, 0) / self.num_nodes

    def apart_per_node(self) -> dict[str, float]:
        """The same for each purpose but training."""
        return {purpose: self.per_node(purpose) for purpose in get_args(Purpose) if purpose != "training"}
