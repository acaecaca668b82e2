"""Replays a recording of one node's forward and backward pass, with no Python and no autograd between operators."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farflung._util.profiling import is_tracing
from farflung._util.threads import Threads
from farflung._util.trees import map_batch, map_tree, tensors_in
from farflung.engine.executors import Batches, Executor, NodePass
from farflung.engine.losses import SafeScore, Score, score
from farflung.engine.purity import PurityGuard
from farflung.engine.recording import record
from farflung.engine.replay import Replay, compiled, interpreted

Update = Callable[[int, NDArray[np.bool_]], Callable[[int], None]]
"""From a row, and which of its tensors have gradients, to a function that updates it after a stretch's nth pass."""

_WEIGHTS_PER_GROUP = 2**20  # Small nodes share the work of reading their batches.


def form_of(parts: list[tuple[Any, int]]) -> str:
    """All that a trace assumes about a node's micro-batches."""
    return str(map_tree(lambda each: (each.shape, each.stride(), each.dtype) if type(each) is Tensor else each, parts))


class Trace:
    """The pass of any node over a batch of this `form`. It is recorded when the first such batch comes.

    Attributes:
        has_grad: which of the trained tensors get a gradient.
    """

    def __init__(self, node_pass: NodePass, form: str, compile: bool) -> None:
        self._pass, self.form, self._compile = node_pass, form, compile
        self.replay: Replay | None = None
        self.has_grad: list[bool] = []

    def record(self, row: int, batch: Any, samples: int) -> None:
        """Leaves the node as it was, but for its gradients."""
        nodes, backup = self._pass.nodes, self._pass.backups[row]
        module, views, batch = nodes.modules[row], nodes.layout.views(nodes.grads[row]), map_batch(torch.clone, batch)
        inputs = [*module.parameters(), *module.buffers(), *tensors_in(batch)]

        def one_pass() -> list[Tensor]:
            result = score(self._pass.loss, module, batch, samples)
            grads = torch.autograd.grad(result.loss, nodes.parameters[row], allow_unused=True)
            self.has_grad = [grad is not None for grad in grads]
            filled = [torch.zeros(()) if grad is None else grad for grad in grads]
            return [*result[:3], *filled]

        backup.take()
        try:
            with self._pass.helping(row, samples):
                one_pass()  # The default loss looks at the values of a module's first batch.
                graph = record(one_pass, inputs)
            examples = [tensor.detach() for tensor in (*views, *inputs)]
            replay = (compiled if self._compile else interpreted)(graph, views)
            replay(*examples)  # Threads must not all set it up at once.
            self.replay = replay
        finally:
            backup.restore()


class TracedExecutor(Executor):
    """A node on each thread. One whose batch has another form than the trace's runs as usual, as do profiled steps."""

    def __init__(self, node_pass: NodePass, threads: Threads, trace: Trace, guards: Sequence[PurityGuard]) -> None:
        self._guards = guards
        nodes, self._pass, self._threads, self._trace = node_pass.nodes, node_pass, threads, trace
        self._tensors = [
            [*nodes.layout.views(grads), *(parameter.detach() for parameter in module.parameters())]
            for grads, module in zip(nodes.grads, nodes.modules, strict=False)
        ]
        self._longest_group = max(1, _WEIGHTS_PER_GROUP // nodes.layout.size)
        self._has_buffers = next(nodes.modules[0].buffers(), None) is not None

    def run(self, rows: Sequence[int], batches: Batches, step: int) -> Score:
        for row in () if self._trace.replay else rows:
            if not self._trace.replay and form_of(parts := batches.parts(row)) == self._trace.form:
                self._trace.record(row, *parts[0])
        if not all(self._guards[row].holds() for row in rows):
            raise NotImplementedError("a layer got a hook or another setting")
        groups = [rows[part] for part in self._threads.slices(len(rows), self._longest_group)]
        return score_of(itertools.chain(*self._threads.map(functools.partial(self._run_group, batches, step), groups)))

    def run_ahead(self, row: int, batches: Batches, steps: Sequence[int], update: Update) -> list[Sequence[Tensor]]:
        """Takes one node through these steps, for each of which `batches` has a row. Gives each step's scores."""
        nodes, replay, results = self._pass.nodes, self._trace.replay, list[Sequence[Tensor]]()
        assert replay
        tensors, apply = [*self._tensors[row], *nodes.modules[row].buffers()], None
        for index, batch in enumerate(self._fitting_batches(batches, range(len(steps)))):
            try:
                if batch is None:
                    results.append(self._plain(row, _OneRow(batches, index), steps[index]))
                else:
                    results.append(replay(*tensors, *batch))
            except RuntimeError:
                self._plain(row, _OneRow(batches, index), steps[index])  # The model's own error says more.
                raise
            if results[-1][1].tolist():  # Without labels there is no gradient.
                apply = apply or update(row, np.array(self._trace.has_grad))
                apply(index)
        return results

    def is_ready(self) -> bool:
        return self._trace.replay is not None and all(guard.holds() for guard in self._guards)

    def _plain(self, row: int, batches: Batches, step: int) -> Sequence[Tensor]:
        with torch.enable_grad():
            return [column[0] for column in self._pass(row, batches, step, seeded=False)[:3]]

    def _run_group(self, batches: Batches, step: int, rows: Sequence[int]) -> list[Sequence[Tensor]]:
        nodes, replay, results = self._pass.nodes, self._trace.replay, list[Sequence[Tensor]]()
        for row, batch in zip(rows, self._fitting_batches(batches, rows), strict=True):
            if batch is None or replay is None or is_tracing():
                results.append(self._plain(row, batches, step))
                continue
            if self._has_buffers:
                self._pass.backups[row].take()
            nodes.has_grad[row] = self._trace.has_grad
            buffers = nodes.modules[row].buffers() if self._has_buffers else ()
            results.append(replay(*self._tensors[row], *buffers, *batch))
        return results

    def _fitting_batches(self, batches: Batches, rows: Sequence[int]) -> Iterable[Sequence[Tensor] | None]:
        """Each node's tensors, if they have the trace's form. Where it can, it reads them all at once."""
        stacked = batches.stacked(rows) if len(rows) > 1 else None
        if stacked and form_of([(map_batch(lambda each: each[0], stacked[0]), stacked[1])]) == self._trace.form:
            return zip(*(each.unbind() for each in tensors_in(stacked[0])), strict=True)
        each = map(batches.parts, rows)
        return (list(tensors_in(parts)) if form_of(parts) == self._trace.form else None for parts in each)


@dataclasses.dataclass
class _OneRow:
    batches: Batches
    index: int

    def parts(self, row: int) -> list[tuple[Any, int]]:
        return self.batches.parts(self.index)

    def stacked(self, rows: Sequence[int]) -> None:
        return None


def score_of(nodes: Iterable[Sequence[Tensor]]) -> Score:
    loss, labels, accuracy = map(torch.stack, zip(*nodes, strict=True))
    return SafeScore(loss, labels, accuracy, {})
