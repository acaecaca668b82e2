"""How far apart the nodes are, and how large their weights and gradients. The cost is linear in N."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from farflung.comm.comm import Comm
from farflung.nodes.nodes import Nodes


class Diagnostics:
    def __init__(self, nodes: Nodes, comm: Comm, per_layer: bool) -> None:
        self._nodes = nodes
        self._comm = comm
        self._per_layer = per_layer
        self._grad_squares = self._of_each(()).repeat(len(nodes), 1)

    def look_at_gradients(self) -> None:
        """Call this before the strategy clips or combines them."""
        if len(rows := self._nodes.rows) == len(self._nodes):
            self._grad_squares = self._of_each(self._nodes.grads)
        else:
            self._grad_squares[list(rows)] = self._of_each(self._nodes.grads[row] for row in rows)

    def measure(self) -> dict[str, Any]:
        """Norms are means over the nodes, and the distance is the root mean square of ‖θ_i - mean(θ)‖."""
        nodes = self._nodes
        comm = self._comm
        rows = [nodes.weights(row) for row in range(len(nodes))]
        mean = rows[0] if nodes.identical else comm.exact_mean(nodes.params)
        apart = self._of_each(row - mean for row in rows)
        weights = self._of_each(rows)
        sums = torch.stack([apart.sum(0), self._grad_squares.sqrt().sum(0), weights.sqrt().sum(0)])
        means = sums.new_tensor(comm.start_total(sums.flatten().tolist(), "evaluation").wait()).view_as(sums)
        means /= comm.num_nodes
        means[0].sqrt_()
        keys = ("consensus_distance", "grad_norm", "weight_norm")
        whole, *layers = (dict(zip(keys, column, strict=True)) for column in means.T.tolist())
        metrics: dict[str, Any] = {**whole, "weight_correlation": self._correlation(rows)}
        return metrics | ({"layers": dict(zip(nodes.layout.names, layers, strict=True))} if self._per_layer else {})

    def _of_each(self, rows: Iterable[Tensor]) -> Tensor:
        """Zeros stand in where this process has no client in the round."""
        none = torch.zeros(1 + self._per_layer * len(self._nodes.layout.names), dtype=torch.float64)
        return torch.stack([self._squares(row) for row in rows] or [none])

    def _squares(self, flat: Tensor) -> Tensor:
        """The squared norm of a row, and then of each tensor if that is asked for."""
        parts = [flat, *(self._nodes.layout.views(flat) if self._per_layer else [])]
        norms = torch.stack([torch.linalg.vector_norm(part, dtype=_wide(flat)) for part in parts])
        return self._nodes.placement.total(norms.cpu().double() ** 2)

    def _correlation(self, rows: list[Tensor]) -> float | None:
        """With each row centred and of norm 1, the sum over pairs of z_i · z_j is ‖Σ z_i‖² - N."""
        count = self._comm.num_nodes
        if count == 1 or self._nodes.identical:
            return None if count == 1 else 1.0
        total = torch.zeros_like(example := self._nodes.weights(0), dtype=_wide(example))
        placement = self._nodes.placement
        for row in rows:
            centred = row.to(total.dtype) - placement.total(row.sum(dtype=total.dtype)) / placement.whole_layout.size
            total += centred / placement.norms(centred.norm())
        return (float(placement.total(self._comm.total(total).square().sum())) - count) / (count * (count - 1))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64
