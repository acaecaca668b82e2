"""Fills the nodes' gradients from the user's ordinary module.

A plain loop over the nodes is the reference. The first step runs that loop and watches what the model
does; later steps take the faster paths that this allows. A fast path that fails is dropped for good, and
its step is run again. Nothing is chosen by timing, so runs stay repeatable.
"""

import contextlib
import dataclasses
import threading
from typing import Any, Protocol

import torch

from farflung.errors import BadInputError, RunFailedError
from farflung.marks import mark
from farflung.nodes import batched
from farflung.nodes.channels_last import is_convolutional, use_channels_last
from farflung.nodes.losses import Loss, Score, score
from farflung.nodes.nodes import Nodes
from farflung.nodes.pooling import pool_first
from farflung.nodes.precision import LossScale, Scaling
from farflung.nodes.randomness import GlobalState, seed_globals
from farflung.nodes.snapshot import Snapshot
from farflung.nodes.watcher import Draws, Watcher
from farflung.threads import Threads


class Batches(Protocol):
    """One step's data for the nodes of this process."""

    def parts(self, row: int) -> list[tuple[Any, int]]:
        """A node's micro-batches, each with its number of samples."""

    def stacked(self, rows: slice) -> tuple[Any, int] | None:
        """These nodes' batches under a leading node axis, or None if they differ in shape."""


@dataclasses.dataclass
class Paths:
    """The engine's choices, which are recorded with the run.

    `draws` says where the model draws random numbers. Threads share the generators, so nodes take turns
    there: in the forward pass, or, with activation checkpointing, throughout.
    """

    watched: bool = False
    draws: Draws = "never"
    channels_last: bool = False
    batched: bool = False
    fast: bool = True

    def describe(self) -> dict[str, Any]:
        return {"batched": self.batched, "channels_last": self.channels_last, "draws": self.draws}


class Engine:
    def __init__(
        self,
        nodes: Nodes,
        loss: Loss,
        threads: Threads,
        seed: int,
        fast: bool,
        may_batch: bool,
        scaling: Scaling | None,
    ) -> None:
        self._nodes, self._loss, self._threads, self._seed, self._fast = nodes, loss, threads, seed, fast
        self._device, self._may_batch = nodes.params.device, may_batch
        self.scales = [LossScale(scaling.initial) for _ in nodes.ids] if scaling else []
        self._scaling = scaling
        self._turn = threading.Lock()
        self.pools_first = fast and any([*map(pool_first, nodes.modules)])
        self._snapshots = [Snapshot(module) for module in nodes.modules]
        self._undo_channels_last = use_channels_last([])
        self._convolutional = is_convolutional(nodes.modules[0])
        self._take(Paths(channels_last=fast and self._convolutional and self._device.type != "mps"))

    def resume(self, paths: Paths) -> None:
        """Takes up a run's earlier choices, so that its next step rounds as it would have without a break."""
        if paths.watched and (paths.fast or not self._fast):  # Otherwise it had no choice then, and has one now.
            self._take(paths if self._fast else Paths(watched=True, draws=paths.draws))

    def _take(self, paths: Paths) -> None:
        self.paths = dataclasses.replace(paths, fast=self._fast)
        self._undo_channels_last()
        self._undo_channels_last = use_channels_last(self._nodes.modules if paths.channels_last else [])
        # A dense model's batched call is mostly Python, for which several lanes would only queue.
        self._threads.use_one_lane(paths.batched and not self._convolutional)
        self._groups = batched.in_batches(self._nodes, self._loss, self._threads) if paths.batched else []

    def run(self, batches: Batches, step: int) -> None:
        """Fills the nodes' `grads`, `has_grad`, `losses`, `counts` and `accuracies` for one step."""
        nodes = self._nodes
        with torch.enable_grad():
            while (outcomes := self._attempt(batches, step)) is None:
                for snapshot in self._snapshots:
                    snapshot.restore()
        nodes.losses, nodes.counts, nodes.accuracies = (column.cpu().double() for column in _joined(outcomes))
        if ((nodes.counts < 1) & (nodes.counts != 0)).any():
            raise BadInputError(
                f"The loss gave the count {nodes.counts[nodes.counts != 0].min():g}. Its second value must be the "
                "number of labels that it is a mean over, not a metric. If in doubt, give the loss alone."
            )
        if step == 1 and nodes.counts.any() and not nodes.has_grad.any():
            raise BadInputError("The loss does not depend on the model's parameters. Look for detach() or no_grad().")
        if not nodes.counts.all():  # A mean over no labels is NaN, and stands for no gradient.
            idle = nodes.counts == 0
            nodes.losses[idle] = nodes.accuracies[idle] = nodes.grads[idle] = 0
            nodes.has_grad[idle.numpy()] = False
        for row in (~nodes.losses.isfinite()).nonzero().flatten().tolist():
            raise RunFailedError(
                f"The loss is {nodes.losses[row].item()} on node {nodes.ids[row]} at step {step}. "
                "Lower the learning rate, clip the gradients, or check that node's data."
            )
        if self._scaling:
            self._retry_overflows(batches, step, self._scaling)

    def _retry_overflows(self, batches: Batches, step: int, scaling: Scaling) -> None:
        nodes = self._nodes
        for row, finite in enumerate(nodes.placement.total(nodes.grads.sum(1)).isfinite().tolist()):
            retries = 0
            while not finite:
                if (retries := retries + 1) > scaling.retries:
                    raise RunFailedError(
                        f"The gradient is not finite on node {nodes.ids[row]} at step {step}, even after "
                        f"{scaling.retries} retries that brought the loss scale to {self.scales[row].value:g}. "
                        "Lower the learning rate, or use autocast bf16."
                    )
                self.scales[row].back_off(scaling)
                self._snapshots[row].restore()
                with torch.enable_grad():
                    self._node(row, batches, step, seeded=True)
                finite = bool(nodes.placement.total(nodes.grads[row].sum()).isfinite())
            self.scales[row].succeed(scaling)

    def _attempt(self, batches: Batches, step: int) -> list[Score] | None:
        """The step's outcomes, or None if it must be run again on a more careful path."""
        paths, rows = self.paths, range(len(self._nodes))
        for snapshot in self._snapshots:
            snapshot.forget()
        generators = GlobalState(self._device)
        try:
            if not paths.watched:
                return self._watch(batches, step)
            if paths.draws == "throughout" or not self._fast:
                with self._threads.together():
                    return [self._node(row, batches, step, seeded=True) for row in rows]
            if paths.draws == "forward":
                return self._threads.map(lambda row: self._node(row, batches, step, seeded=True), rows)
            if paths.batched:
                outcomes = self._threads.map(lambda group: self._group(group, batches, step), self._groups)
            else:
                outcomes = self._threads.map(lambda row: self._node(row, batches, step, seeded=False), rows)
        except Exception as error:
            # If the fault is the model's own, the plain loop meets it too and raises it.
            if not (paths.batched or paths.channels_last):
                if "more than 1 value per channel" in str(error):
                    raise BadInputError(
                        f"BatchNorm got a single value per channel at step {step}, from a batch of one sample. If a "
                        "pass over a shard ends so, set drop_last; otherwise raise the batch or micro-batch size."
                    ) from error
                raise
            self._take(dataclasses.replace(paths, batched=False, channels_last=paths.batched and paths.channels_last))
            return None
        if generators.has_moved():
            self._take(dataclasses.replace(paths, watched=False, batched=False))
            return None
        return outcomes

    def _watch(self, batches: Batches, step: int) -> list[Score]:
        """Runs the plain loop, and chooses the paths for later steps from what the model does."""
        nodes, watcher = self._nodes, Watcher(self._nodes, measure=self._fast)
        outcomes = [self._node(row, batches, step, True, watcher) for row in range(len(nodes))]
        watcher.finish()
        parts = batches.parts(0)
        can_batch = (
            self._fast
            and watcher.is_plain_function
            and self._may_batch
            and len(parts) == 1
            and self.paths.channels_last == self._convolutional
            and batched.pays_off(nodes, self._threads.lanes, parts[0][1], watcher.largest_feature_map)
        )
        self._take(Paths(True, watcher.draws, self.paths.channels_last, can_batch))
        return outcomes

    def _group(self, group: batched.NodeBatch, batches: Batches, step: int) -> Score:
        with mark("data"):
            stacked = batches.stacked(group.rows)
        if stacked is not None:
            return group.run(*stacked)
        return _joined(
            [self._node(row, batches, step, seeded=False) for row in range(group.rows.start, group.rows.stop)]
        )

    def _node(self, row: int, batches: Batches, step: int, seeded: bool, watcher: Watcher | None = None) -> Score:
        nodes, module = self._nodes, self._nodes.modules[row]
        with mark("data"):
            parts = batches.parts(row)
        self._snapshots[row].take()
        scores = []
        with nodes.placement.computing(module):
            for index, (batch, samples) in enumerate(parts):
                with self._turn if seeded else contextlib.nullcontext():
                    if seeded:
                        seed_globals(self._seed, "model", nodes.ids[row], step, index, device=self._device)
                    with watcher.forward() if watcher else mark("forward"):
                        loss, labels, accuracy = result = score(self._loss, module, batch, samples)
                if len(parts) > 1:
                    loss, accuracy = result.sums()
                if loss.requires_grad:
                    with watcher.backward(loss, row) if watcher else mark("backward"):
                        (loss * self.scales[row].value if self.scales else loss).backward()
                scores.append(Score(loss.detach()[None], labels[None], accuracy[None]))
        nodes.collect_grads(row)
        if self.scales:
            nodes.grads[row] /= self.scales[row].value
        if len(parts) == 1:
            return scores[0]
        loss, labels, accuracy = (column.sum(0, keepdim=True) for column in _joined(scores))
        nodes.grads[row] /= labels
        return Score(loss / labels, labels, accuracy / labels)


def _joined(scores: list[Score]) -> Score:
    return Score(*map(torch.cat, zip(*scores, strict=True)))
