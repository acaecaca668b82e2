"""The ways to run the nodes' forward and backward passes. `batched.py` and `traced.py` have two more."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from farflung._util._compat import own_buffers
from farflung._util.compiling import map_compiled
from farflung._util.profiling import phase
from farflung._util.randomness import seed_globals
from farflung._util.threads import Threads
from farflung.engine.guards import ParameterGuard
from farflung.engine.losses import Loss, SafeScore, Score, joined, score, weighted_mean
from farflung.engine.precision import LossScaler
from farflung.engine.probe import Probe
from farflung.engine.single_samples import batch_norms, single_samples_allowed
from farflung.nodes.nodes import Nodes


class Batches(Protocol):
    """One step's data for the nodes of this process."""

    def parts(self, row: int) -> list[tuple[Any, int]]:
        """A node's micro-batches, each with its number of samples."""

    def stacked(self, rows: Sequence[int]) -> tuple[Any, int] | None:
        """These nodes' batches under a leading node axis, or None if they differ in shape."""


class Executor(Protocol):
    def run(self, rows: Sequence[int], batches: Batches, step: int) -> Score:
        """Fills these rising rows of the nodes' `grads` and `has_grad`, and gives a score with an entry for each."""


class ModuleBackup:
    """What a forward pass can change in a module, kept so that an abandoned attempt leaves no trace."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = list(module.modules())
        self.forget()

    def forget(self) -> None:
        self.undo: Callable[[], object] | None = None

    def take(self) -> None:
        parts = self._parts
        attributes = [vars(part).copy() for part in parts]
        buffers = [
            (registry, name, buffer, buffer.data, buffer.clone())
            for registry in map(own_buffers, parts)
            for name, buffer in registry.items()
            if buffer is not None
        ]

        def undo() -> None:
            parts[0].zero_grad()
            for part, before in zip(parts, attributes, strict=True):
                vars(part).clear()
                vars(part).update(before)
            for registry, name, buffer, memory, value in buffers:
                if memory.is_sparse:
                    memory = value
                elif 0 not in memory.stride():  # Another buffer may view that memory. An expanded one takes no writes.
                    memory.copy_(value)
                buffer.data, registry[name] = memory, buffer

        self.undo = undo

    def restore(self) -> None:
        if self.undo:
            self.undo()
        self.forget()


class NodePass:
    """Forward and backward for one node, over all of its micro-batches. `backups` can undo each node's latest pass."""

    def __init__(
        self,
        nodes: Nodes,
        loss: Loss,
        seed: int,
        scaler: LossScaler | None,
        is_labelled: Callable[[], bool] = bool,
        single_samples_are_rare: bool = False,
    ) -> None:
        self.nodes = nodes
        self.loss = loss
        self._seed = seed
        self.scaler = scaler
        self._is_labelled = is_labelled
        self.backups = [ModuleBackup(module) for module in nodes.modules]
        self._guards = [ParameterGuard(module) for module in nodes.modules]
        self._turn = threading.Lock()
        self._helps_single_samples = single_samples_are_rare and bool(batch_norms(nodes.modules[0]))

    def needs_help_with(self, samples: int) -> bool:
        """Whether BatchNorm might fail on a micro-batch of this size."""
        return samples == 1 and self._helps_single_samples

    def helping(self, row: int, samples: int) -> contextlib.AbstractContextManager[None]:
        """Inside it, the node's module can take a micro-batch of this size."""
        if self.needs_help_with(samples):
            return single_samples_allowed(self.nodes.modules[row])
        return contextlib.nullcontext()

    def is_positive(self, scores: Score) -> bool:
        """Whether the counts are known to be, so that nobody need wait for them."""
        return type(scores) is SafeScore and self._is_labelled()

    def __call__(self, row: int, batches: Batches, step: int, seeded: bool, probe: Probe | None = None) -> Score:
        """Threads share the random generators, so `seeded` nodes take turns in the forward pass."""
        nodes = self.nodes
        module = self.nodes.modules[row]
        step = nodes.due[row] if nodes.due else step
        scale = self.scaler.scales[row].value if self.scaler else None
        with phase("data"):
            parts = batches.parts(row)
        self.backups[row].take()
        scores = []
        with nodes.computing(row), contextlib.ExitStack() as help_for_part:
            for index, (batch, samples) in enumerate(parts):
                help_for_part.close()
                help_for_part.enter_context(self.helping(row, samples))
                with self._turn if seeded else contextlib.nullcontext():
                    if seeded:
                        seed_globals(self._seed, "model", nodes.ids[row], step, index, device=nodes.params.device)
                    with probe.forward() if probe else phase("forward"):
                        loss, labels, accuracy, metrics = result = score(self.loss, module, batch, samples)
                if len(parts) > 1:
                    loss, accuracy = result.sums(self.is_positive(result))
                if loss.requires_grad:
                    with probe.backward(loss, row) if probe else phase("backward"):
                        (loss if scale is None else loss * scale).backward()
                metrics = {name: value[None] for name, value in metrics.items()}
                scores.append(type(result)(loss.detach()[None], labels[None], accuracy[None], metrics))
        self._guards[row].check()
        nodes.collect_grads(row)
        if scale is not None:
            nodes.grads[row] /= scale
        if len(parts) == 1:
            return scores[0]
        each = joined(scores)
        loss, labels, accuracy = (column.sum(0, keepdim=True) for column in (each.loss, each.labels, each.accuracy))
        metrics = {name: weighted_mean(values, each.labels) for name, values in each.metrics.items()}
        nodes.grads[row] /= labels
        return type(each)(loss / labels, labels, accuracy / labels, metrics)


class LoopExecutor(Executor):
    """One node after another, each on all cores. It is the reference for the others."""

    def __init__(self, node_pass: NodePass, threads: Threads) -> None:
        self._pass = node_pass
        self._threads = threads

    def run(self, rows: Sequence[int], batches: Batches, step: int) -> Score:
        with self._threads.all_cores():
            return joined([self._pass(row, batches, step, seeded=True) for row in rows])


class ThreadedExecutor(Executor):
    """A node on each thread."""

    def __init__(self, node_pass: NodePass, threads: Threads, seeded: bool) -> None:
        self._pass = node_pass
        self._threads = threads
        self._seeded = seeded

    def run(self, rows: Sequence[int], batches: Batches, step: int) -> Score:
        return joined(self._threads.map(lambda row: self._pass(row, batches, step, self._seeded), rows))


class CompiledExecutor(ThreadedExecutor):
    """The same for compiled modules."""

    def run(self, rows: Sequence[int], batches: Batches, step: int) -> Score:
        run = functools.partial(self._pass, batches=batches, step=step, seeded=self._seeded)
        return joined(map_compiled(self._threads, run, rows, lambda row: self._pass.backups[row].restore()))
