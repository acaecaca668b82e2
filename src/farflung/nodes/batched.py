"""Forward and backward for several nodes in one call, for models too small to keep a core busy alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from farflung.marks import mark
from farflung.nodes.losses import IGNORED_LABEL, Loss, Score, score
from farflung.nodes.nodes import Nodes, copy_grads

MOST_NODES = 16
"""Nodes per call. More would push their weights and gradients out of the cache."""

_PLAIN = dict.fromkeys(("weight", "size_average", "reduce"))
_PLAIN |= {"ignore_index": IGNORED_LABEL, "reduction": "mean", "label_smoothing": 0.0}


def pays_off(nodes: Nodes, samples: int) -> bool:
    """Whether Python's overhead outweighs the arithmetic. Batched convolutions are no faster, or slower."""
    layers = [module for module in nodes.modules[0].modules() if list(module.parameters(recurse=False))]
    dense = all(isinstance(layer, nn.Linear | nn.LayerNorm) for layer in layers)
    return dense and nodes.layout.size <= 2**19 and nodes.layout.size * samples <= 2**25


class NodeBatch:
    """The nodes in `rows`, with their weights as stacked leaves."""

    def __init__(self, nodes: Nodes, rows: slice, loss: Loss) -> None:
        self.rows = rows
        self._nodes = nodes
        self._grads = nodes.layout.views(nodes.grads[rows])
        self._objective = _Objective(nodes.modules[rows.start], loss)
        stacked = nodes.layout.views(nodes.params.expand(len(nodes), -1)[rows])
        self._leaves = [view.data.requires_grad_() for view in stacked]
        position = {id(parameter): index for index, parameter in enumerate(nodes.parameters[rows.start])}
        self._positions = {
            name: position[id(parameter)]
            for path, module in self._objective.named_modules()
            for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False)
            if parameter.requires_grad
        }

    def run(self, batch: Any, samples: int) -> Score:
        """Fills the nodes' gradients from a batch with a leading node axis. Gives their scores."""

        def one_node(leaves: list[Tensor], batch: Any) -> Any:
            weights = {name: leaves[index] for name, index in self._positions.items()}
            with _Rewrites():
                return torch.func.functional_call(self._objective, weights, (batch, samples), tie_weights=False)

        with mark("forward"):
            scores: Score = torch.vmap(one_node)(self._leaves, batch)
        with mark("backward"):
            grads = torch.autograd.grad(scores.loss.sum(), self._leaves, allow_unused=True)
            self._nodes.has_grad[self.rows] = copy_grads(self._grads, grads)
        return scores._replace(loss=scores.loss.detach())


class _Objective(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self._loss = [loss]  # In a list, or a loss that is a module would be registered as a part.

    def forward(self, batch: Any, samples: int) -> Score:
        return score(self._loss[0], self.model, batch, samples)


class _Rewrites(TorchFunctionMode):
    """Writes two operations in the way that is quickest under vmap.

    A linear layer is (W xᵀ)ᵀ, so that W's batched gradient needs no transposing copy. Plain cross-entropy would go
    through a decomposition in Python.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and len(args) == 3 and args[0].ndim == args[1].ndim == 2:
            inputs, weight, bias = args
            product = (weight @ inputs.T).T.contiguous()
            return product if bias is None else product + bias
        if func is functional.cross_entropy and kwargs == _PLAIN and args[0].ndim == 2 and args[1].dtype == torch.int64:
            logits, targets = args
            counted = targets != IGNORED_LABEL
            scores = logits.log_softmax(1).gather(1, (targets * counted)[:, None]).squeeze(1)
            return -scores.where(counted, 0).sum() / counted.sum()
        return func(*args, **(kwargs or {}))
