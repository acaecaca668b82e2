"""The stacked state of the K nodes that one process holds."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from farflung.errors import RunFailedError
from farflung.nodes.copies import replicate
from farflung.nodes.layout import Layout, trainable
from farflung.nodes.placement import Placement


class Nodes:
    """Weights and gradients with a leading node axis, and for each node a module that views its row.

    Attributes:
        params: [K, D], or [1, D] when `identical` says that all nodes keep the same weights.
        grads: [K, D]. A missing gradient is zero here and false in `has_grad` [K, tensors].
        losses, counts: [K], each node's mean loss in this step and the number of labels behind it.
        accuracies: [K], on those labels, or NaN where the loss does not tell.
    """

    def __init__(
        self, model: nn.Module, ids: range, identical: bool, adopt: bool = False, placement: Placement | None = None
    ) -> None:
        """With `adopt`, `model` itself becomes the only node's module and is not copied."""
        self.placement = placement or Placement(model)
        self.ids = ids
        self.identical = identical
        self.layout = Layout(model)
        start = self.layout.flatten(list(trainable(model).values()))
        self.params = start.repeat(1 if identical else len(ids), 1)
        self.grads = start.new_zeros(len(ids), self.layout.size)
        self.has_grad = np.ones((len(ids), len(self.layout.names)), dtype=bool)
        self.losses = torch.zeros(len(ids), dtype=torch.float64)
        self.accuracies = torch.full_like(self.losses, torch.nan)
        self.counts = torch.ones(len(ids), dtype=torch.float64)
        self.modules = [model] if adopt else [replicate(model) for _ in ids]
        self.parameters = [list(trainable(module).values()) for module in self.modules]
        self._grad_views = [self.layout.views(row) for row in self.grads]
        for row, parameters in enumerate(self.parameters):
            for parameter, view in zip(parameters, self.layout.views(self.weights(row)), strict=True):
                parameter.data = view

    def __len__(self) -> int:
        return len(self.ids)

    def weights(self, row: int) -> Tensor:
        return self.params[0 if self.identical else row]

    def collect_grads(self, row: int) -> None:
        """Moves what backward left on a node's module into its row of `grads`."""
        parameters = self.parameters[row]
        self.has_grad[row] = copy_grads(self._grad_views[row], [parameter.grad for parameter in parameters])
        for parameter in parameters:
            parameter.grad = None

    def check_attached(self) -> None:
        """Fails if a module has moved its weights, after which updates would no longer reach it."""
        views = self.layout.views(self.weights(0))
        for name, parameter, view in zip(self.layout.names, trainable(self.modules[0]).values(), views, strict=False):
            if view.numel() and parameter.data_ptr() != view.data_ptr():
                raise RunFailedError(
                    f"The model replaced the storage of its parameter {name} during training. "
                    "Change parameters in place, not by assigning .data or calling .to()."
                )


def copy_grads(views: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[bool]:
    """Fills `views`, with zeros where a gradient is missing, and says which were there."""
    dense = [
        torch.zeros_like(view) if grad is None else grad.to_dense() if grad.is_sparse else grad
        for view, grad in zip(views, grads, strict=True)
    ]
    torch._foreach_copy_(list(views), dense)
    return [grad is not None for grad in grads]
