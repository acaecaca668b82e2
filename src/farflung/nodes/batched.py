"""Forward and backward for several nodes in one call, for models too small to keep a core busy alone."""

from typing import Any

import torch
from torch import Tensor, nn

from farflung.marks import mark
from farflung.nodes.channels_last import is_convolutional
from farflung.nodes.losses import Loss, Score, score
from farflung.nodes.nodes import Nodes, copy_grads
from farflung.nodes.rewrites import Rewrites
from farflung.threads import Threads

# Nodes per call. More would push their weights, or their images, out of the cache.
_MOST_DENSE_NODES, _MOST_CONVOLUTIONAL_NODES = 16, 8


def pays_off(nodes: Nodes, lanes: int, samples: int, feature_map: int) -> bool:
    """Whether the model and its images are small, its layers are of the kinds that gain, and the nodes are enough."""
    model, size = nodes.modules[0], nodes.layout.size
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    known = all(isinstance(layer, nn.Linear | nn.LayerNorm | nn.Conv2d) for layer in layers)
    enough = len(nodes) >= 2 * (lanes if is_convolutional(model) else min(lanes, 2))
    return known and enough and max(size, feature_map) <= 2**19 and size * samples <= 2**25


def in_batches(nodes: Nodes, loss: Loss, threads: Threads) -> list["NodeBatch"]:
    most = _MOST_CONVOLUTIONAL_NODES if is_convolutional(nodes.modules[0]) else _MOST_DENSE_NODES
    return [NodeBatch(nodes, rows, loss) for rows in threads.slices(len(nodes), most)]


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
            with Rewrites():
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
