"""Forward and backward for several nodes in one call, for models too small to keep a core busy alone."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from farflung._util._compat import copy_each_
from farflung._util.accelerators import has_own_memory, total_memory
from farflung._util.profiling import phase
from farflung._util.threads import Threads
from farflung.engine.convolutions import is_convolutional
from farflung.engine.executors import Batches, Executor, NodePass
from farflung.engine.losses import Loss, Score, joined, score
from farflung.engine.rewrites import Rewrites
from farflung.nodes.nodes import Nodes, copy_grads

# Nodes per call on a CPU. More would push their weights, or their images, out of the cache.
_MOST_DENSE_NODES, _MOST_CONVOLUTIONAL_NODES = 16, 8
_SHARE_OF_A_DEVICE = 16


def pays_off(nodes: Nodes, threads: int, samples: int, feature_map: int) -> bool:
    """On a CPU: whether the model and its images are small, its layers are of kinds that gain, and nodes are enough."""
    model, size = nodes.modules[0], nodes.layout.size
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    known = all(isinstance(layer, nn.Linear | nn.LayerNorm | nn.Conv2d) for layer in layers)
    enough = len(nodes) >= 2 * (threads if is_convolutional(model) else min(threads, 2))
    small = max(size, feature_map) <= 2**19 and size * samples <= 2**25
    return known and enough and small and next(model.buffers(), None) is None


def group_on_a_device(nodes: Nodes, pass_bytes: int, count: int | None = None) -> int:
    """As many of `count` nodes as fit in a share of its memory. Going by what is free, runs would not repeat."""
    if not has_own_memory(nodes.params.device) or any(
        isinstance(each, nn.RNNBase) for each in nodes.modules[0].modules()
    ):
        return 1
    room = total_memory(nodes.params.device) // _SHARE_OF_A_DEVICE
    return max(1, min(count or len(nodes), room // max(1, pass_bytes)))


class BatchedExecutor(Executor):
    """Groups of nodes in one `torch.vmap` call each. A group whose batches differ in shape runs node by node."""

    def __init__(self, node_pass: NodePass, threads: Threads, most: int | None = None) -> None:
        nodes, self._pass, self._threads = node_pass.nodes, node_pass, threads
        most = most or (_MOST_CONVOLUTIONAL_NODES if is_convolutional(nodes.modules[0]) else _MOST_DENSE_NODES)
        self._most, self._everyone = most, self._grouped(range(len(nodes)), most)

    def run(self, rows: Sequence[int], batches: Batches, step: int) -> Score:
        def run_group(group: _Group) -> list[Score]:
            with phase("data"):
                stacked = batches.stacked(group.rows)
            if stacked is not None and not self._pass.needs_help_with(stacked[1]):
                return [group.run(*stacked)]
            return [self._pass(row, batches, step, seeded=False) for row in group.rows]

        groups = self._everyone if len(rows) == len(self._pass.nodes) else self._grouped(rows, self._most)
        return joined([score for scores in self._threads.map(run_group, groups) for score in scores])

    def _grouped(self, rows: Sequence[int], most: int) -> list["_Group"]:
        return [_Group(self._pass, rows[part]) for part in self._threads.slices(len(rows), most)]


class _Group:
    """The nodes in `rows`, with their weights as stacked leaves. Those of scattered rows are copies, for one step."""

    def __init__(self, node_pass: NodePass, rows: Sequence[int]) -> None:
        nodes, self.rows, self._pass = node_pass.nodes, rows, node_pass
        self._index = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else list(rows)
        self._grads = nodes.grads[self._index]
        self._grad_views = nodes.layout.views(self._grads)
        self._objective = _Objective(nodes.modules[rows[0]], node_pass.loss)
        stacked = [each.expand(len(nodes.modules), *each.shape[1:])[self._index] for each in nodes.stacked]
        self._leaves = [view.data.requires_grad_() for view in stacked]
        self._buffers = [list(nodes.modules[row].buffers()) for row in rows]
        tensors = [*nodes.parameters[rows[0]], *self._buffers[0]]
        position = {id(tensor): index for index, tensor in enumerate(tensors)}
        self._positions = {
            name: position[id(tensor)]
            for path, module in self._objective.named_modules()
            for named in (module.named_parameters, module.named_buffers)
            for name, tensor in named(path, recurse=False, remove_duplicate=False)
            if id(tensor) in position
        }

    def run(self, batch: Any, samples: int) -> Score:
        """Fills the nodes' gradients from a batch with a leading node axis. Gives their scores."""
        nodes, scaler, count = self._pass.nodes, self._pass.scaler, len(self._leaves)

        def one_node(tensors: list[Tensor], batch: Any) -> Any:
            named = {name: tensors[index] for name, index in self._positions.items()}
            with Rewrites(nodes.params.device):
                result = torch.func.functional_call(self._objective, named, (batch, samples), tie_weights=False)
            after = {index: named[name] for name, index in self._positions.items()}  # A buffer may have been replaced.
            return result, [after[index] for index in range(count, len(tensors))]

        before = self._stacked_buffers()
        with phase("forward"):
            scores, after = torch.vmap(one_node)([*self._leaves, *map(torch.clone, before)], batch)
        with phase("backward"):
            scales = torch.tensor([scaler.scales[row].value for row in self.rows]).to(nodes.grads) if scaler else None
            losses = scores.loss if scales is None else scores.loss * scales
            grads = torch.autograd.grad(losses.sum(), self._leaves, allow_unused=True)
            nodes.has_grad[self._index] = copy_grads(self._grad_views, grads)
            if scales is not None:
                self._grads.div_(scales[:, None])
            if isinstance(self._index, list):
                nodes.grads[self._index] = self._grads
        for index, row in enumerate(self.rows if before else ()):
            self._pass.backups[row].undo = functools.partial(_load_buffers, self._buffers[index], before, index)
        for index, stacked in enumerate(after):
            copy_each_([buffers[index] for buffers in self._buffers], _rows_like(stacked, before[index]))
        result: Score = scores._replace(loss=scores.loss.detach())
        return result

    def _stacked_buffers(self) -> list[Tensor]:
        if self._buffers[0]:  # A pass of a single node may have replaced some.
            self._buffers = [list(self._pass.nodes.modules[row].buffers()) for row in self.rows]
        return [torch.stack(each) for each in zip(*self._buffers, strict=True)]


def _rows_like(stacked: Tensor, before: Tensor) -> tuple[Tensor, ...]:
    if (stacked.shape, stacked.dtype) != (before.shape, before.dtype):
        raise NotImplementedError("the model changes a buffer's shape or type")
    return stacked.detach().unbind()


def _load_buffers(buffers: list[Tensor], stacked: list[Tensor], index: int) -> None:
    copy_each_(buffers, [each[index] for each in stacked])


class _Objective(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self._loss = [loss]  # In a list, or a loss that is a module would be registered as a part.

    def forward(self, batch: Any, samples: int) -> Score:
        return score(self._loss[0], self.model, batch, samples)
