"""The user's torch optimizer, applied to each node's weights."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from farflung.nodes.layout import Layout
from farflung.nodes.nodes import Nodes
from farflung.nodes.optimizer_state import export_state, import_state
from farflung.nodes.stock_optimizers import stock_type
from farflung.threads import Threads

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

# These treat each tensor alone, so one instance can serve many nodes and save Python's overhead.
_SHAREABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class NodeOptimizers:
    """Steps each row of `params` [R, D] with the same row of `grads`.

    The optimizer sees every node's tensors apart and in their true shapes. So any optimizer is right, and
    a node that lacks a gradient skips that tensor exactly as it would alone.
    """

    def __init__(self, make: MakeOptimizer, layout: Layout, params: Tensor, grads: Tensor, threads: Threads):
        self._threads, self._names = threads, layout.names
        self._grad_views = [layout.views(row) for row in grads]
        self._tensors = [[nn.Parameter(view.data) for view in layout.views(row)] for row in params]
        self._had_grad = np.zeros((len(params), len(layout.names)), dtype=bool)
        self._of_row: list[Optimizer] = []
        first = make(self._tensors[0])
        shareable = stock_type(first) in _SHAREABLE
        for rows in threads.slices(len(params), None if shareable else 1):
            optimizer = make(self._tensors[rows.start]) if rows.start else first
            if shareable:
                _extend(optimizer, self._tensors[rows])
            self._of_row += [optimizer] * (rows.stop - rows.start)
        self._optimizers = list(dict.fromkeys(self._of_row))
        self.base_rates = [float(group["lr"]) for group in first.param_groups]

    @property
    def first(self) -> Optimizer:
        return self._of_row[0]

    def set_rates(self, rates: Sequence[float]) -> None:
        """Sets the learning rate of each parameter group."""
        for optimizer in self._optimizers:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def offer(self, has_grad: NDArray[np.bool_]) -> None:
        """Sets each tensor's `.grad`, to None where it has none."""
        for row, index in np.argwhere(has_grad != self._had_grad).tolist():
            self._tensors[row][index].grad = self._grad_views[row][index] if has_grad[row, index] else None
        self._had_grad[:] = has_grad

    def step(self) -> None:
        self._threads.map(lambda optimizer: optimizer.step(), self._optimizers)

    def tensors(self, row: int) -> dict[str, nn.Parameter]:
        return dict(zip(self._names, self._tensors[row], strict=True))

    def export_row(self, row: int) -> dict[str, Any]:
        return export_state(self._of_row[row], self.tensors(row))

    def import_row(self, row: int, saved: dict[str, Any]) -> None:
        import_state(self._of_row[row], self.tensors(row), saved)

    def state(self, row: int) -> list[dict[str, Any]]:
        """One node's live optimizer state, tensor by tensor."""
        return [self._of_row[row].state[tensor] for tensor in self._tensors[row]]


def _extend(optimizer: Optimizer, nodes: list[list[nn.Parameter]]) -> None:
    """Widens an optimizer made for the first of `nodes` to all of them, and fuses it where that is safe."""
    position = {id(tensor): index for index, tensor in enumerate(nodes[0])}
    for group in optimizer.param_groups:
        indices = [position[id(tensor)] for tensor in group["params"]]
        group["params"] = [tensors[index] for tensors, index in itertools.product(nodes, indices)]
        # Fused SGD cannot mix tensors that have momentum with tensors that have had no gradient yet.
        if isinstance(optimizer, torch.optim.Adam) and group["fused"] is None and group["foreach"] is None:
            group["fused"] = not group["differentiable"]


class AdoptedOptimizer(NodeOptimizers):
    """The user's own optimizer, which already holds the parameters of this process's only node."""

    def __init__(self, optimizer: Optimizer, nodes: Nodes, grads: Tensor) -> None:
        self._names, self._tensors, self._of_row = nodes.layout.names, nodes.parameters, [optimizer]
        self._grad_views = [nodes.layout.views(grads[0])]

    def offer(self, has_grad: NDArray[np.bool_]) -> None:
        for tensor, view, present in zip(self._tensors[0], self._grad_views[0], has_grad[0], strict=True):
            tensor.grad = view if present else None

    def step(self) -> None:
        self.first.step()
