"""Several steps of each node back to back. No code of the user's runs between them, so the guards hold for all."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from farflung._util.threads import Threads
from farflung._util.trees import tensors_in
from farflung.engine.losses import Score, joined
from farflung.engine.mistakes import is_out_of_memory
from farflung.engine.node_pass import Batches, NodePass
from farflung.engine.programs import Call, Pass
from farflung.engine.traced import TracedExecutor

Update = Callable[[int, NDArray[np.bool_]], Callable[[int], None]]
"""From a row, and which of its tensors have gradients, to a function that updates it after a stretch's nth pass."""


class Stretch:
    """Replays one program for all nodes.

    Args:
        passes: each node's, bound to the same `example` of a batch, whose place the real batches take.
        require_same: raises unless the guards still lead to that program.
    """

    def __init__(
        self,
        node_pass: NodePass,
        executor: TracedExecutor,
        threads: Threads,
        passes: Sequence[Pass],
        example: object,
        require_same: Callable[[], None],
    ) -> None:
        self._pass = node_pass
        self._executor = executor
        self._threads = threads
        self._passes = passes
        self._require_same = require_same
        self._program, inputs = passes[0].calls[0]
        leaves = {id(tensor): leaf for leaf, tensor in enumerate(tensors_in(example))}
        self._leaves = {position: leaves[id(each)] for position, each in enumerate(inputs) if id(each) in leaves}
        self._one_at_a_time = threading.Lock()
        self._has_run_python = False

    @torch.no_grad()
    def run(self, batches: Sequence[Batches], steps: Sequence[int], update: Update) -> list[Score]:
        """Gives each step's scores. Each node's `batches` have a row for each step."""
        results = self._threads.map(lambda each: self._run_node(each, batches[each.row], steps, update), self._passes)
        score = self._program.graph.score
        if self._has_run_python:
            self._require_same()
            return [joined([each.as_entry() for each in nodes]) for nodes in zip(*results, strict=True)]
        columns = [zip(*map(_columns, nodes), strict=True) for nodes in zip(*results, strict=True)]
        return [score(list(map(torch.stack, each))) for each in columns]

    def _run_node(self, node: Pass, batches: Batches, steps: Sequence[int], update: Update) -> list[Score]:
        program = self._program
        row = node.row
        inputs = list(node.calls[0].inputs)
        call = Call(program, inputs)
        scores = []
        apply = None
        for index, parts in enumerate(batches.each(range(len(steps)))):
            tensors = list(tensors_in(parts))
            for position, leaf in self._leaves.items():
                inputs[position] = tensors[leaf]
            undo = Pass(row, [call]).backed_up() if program.written else None
            try:
                scores.append(program.graph.score(self._executor.replay(row, call, steps[index])))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if undo:
                    undo()
                scores.append(self._plainly(row, batches, index, steps[index]))
                if scores[-1].labels:
                    update(row, self._pass.nodes.has_grad[row].copy())(index)
                apply = None
                continue
            if scores[-1].labels.tolist():  # Without labels there is no gradient.
                apply = apply or update(row, np.array(program.has_grad))
                apply(index)
        return scores

    def _plainly(self, row: int, batches: Batches, index: int, step: int) -> Score:
        """The user's code may catch the error, and if it does not, its traceback says more."""
        with self._one_at_a_time, torch.enable_grad():
            self._has_run_python = True
            loss, labels, accuracy, metrics = result = self._pass(row, batches.parts(index), step)
        return type(result)(loss[0], labels[0], accuracy[0], {name: each[0] for name, each in metrics.items()})


def _columns(score: Score) -> tuple[Tensor, ...]:
    return score.loss, score.labels, score.accuracy, *score.metrics.values()
