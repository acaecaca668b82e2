"""Runs a job's steps for a node or two on a few samples, to learn how much memory the real ones will take."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from farflung._util.meter import Meter
from farflung._util.randomness import preserved_globals
from farflung._util.threads import Threads, numbers_at_once
from farflung._util.trees import map_batch, tensor_bytes
from farflung.comm.comm import Comm
from farflung.comm.transport import LocalTransport
from farflung.data.batching import Batcher, stack
from farflung.engine.batched import BatchedExecutor, group_on_a_device
from farflung.engine.executors import NodePass
from farflung.engine.losses import score
from farflung.engine.mistakes import is_out_of_memory
from farflung.engine.snapshot import Snapshot
from farflung.monitoring.answers import right_answers, scores_and_labels
from farflung.monitoring.diagnostics import Diagnostics
from farflung.nodes.modules import replicate
from farflung.nodes.nodes import Nodes
from farflung.strategies.core import Context, RunSettings
from farflung.training.engines import allowed_paths, loss_on_device, make_engine
from farflung.training.job import Job


@dataclasses.dataclass
class _SameBatch:
    batch: Any
    samples: int

    def parts(self, row: int) -> list[tuple[Any, int]]:
        return [(map_batch(torch.clone, self.batch), self.samples)]

    def stacked(self, rows: Sequence[int]) -> tuple[Any, int] | None:
        batch = stack([self.batch] * len(rows))
        return None if batch is None else (batch, self.samples)


class Rehearsal:
    """Each figure is in bytes, beyond the nodes' weights and gradients. Samples of an iterable are not read."""

    def __init__(self, job: Job, device: torch.device, held: int) -> None:
        self._job, self._options, self._device, self._held = job, job.options.replace(compile=False), device, held
        self._batcher = Batcher(device, job.dtypes[0], job.options.collate, other_dtypes=job.dtypes)
        self._shard = job.datasets.train[0] if isinstance(job.datasets.train, list) else None
        self._model = job.model if device.type == "cpu" else replicate(job.model, device)
        self._samples = min(job.options.samples_per_pass, len(self._shard or ()))

    def one_pass(self) -> int:
        engine = make_engine(self._options, self._nodes(1), Threads(), self._batcher, frozenset())
        return self._grown(self._samples, lambda batches: engine.run(batches, 1))

    def step(self) -> int:
        """The most that the engine takes, when it checks its fast paths against the loop."""
        single, nodes = self.one_pass(), self._nodes(min(2, self._held))
        paths, row = allowed_paths(self._job.options, self._device), nodes.grads[0].nbytes
        loss = loss_on_device(self._options, nodes)
        batched = BatchedExecutor(NodePass(nodes, loss, 0, None), Threads(), 2)
        group = group_on_a_device(nodes, single, self._held) if "batched" in paths else 1
        pair = self._grown(self._samples, lambda batches: batched.run(range(2), batches, 1)) if group > 1 else 0
        # The check holds two nodes' gradients, and meanwhile one's weights and their shake.
        return max(single + (len(nodes) + 2) * row, pair * group // 2 + 2 * row, 6 * row) if paths else single

    def evaluation(self) -> int:
        options, nodes = self._options, self._nodes(1)
        model, loss, outputs = nodes.modules[0].eval(), loss_on_device(options, nodes), list[Any]()
        model.register_forward_hook(lambda *call: outputs.append(call[-1]))

        @torch.no_grad()
        def evaluate(batches: _SameBatch) -> None:
            batch, samples = batches.parts(0)[0]
            score(loss, model, batch, samples)
            if answers := scores_and_labels(outputs.pop(), batch, False):
                right_answers(*answers, set(), torch.inf)

        held_out = [each for each in (self._job.datasets.val, self._job.datasets.test) if each]
        size = options.val_batch_size or 4 * options.samples_per_pass
        return self._grown(max(min(size, each.longest() or size) for each in held_out), evaluate) if held_out else 0

    def diagnostics(self) -> int:
        nodes = self._nodes(min(2, self._held))
        diagnostics = Diagnostics(nodes, Comm(len(nodes), LocalTransport(), Threads()), False)
        with Meter() as meter:
            diagnostics.look_at_gradients()
            diagnostics.measure()
        return meter.peak

    def optimizer(self) -> tuple[int, int]:
        """One node's state, and the scratch memory of a step."""
        factory, nodes = self._job.optimizer, self._nodes(1)
        if factory is None:
            return 0, 0
        make, threads = factory.for_names(nodes.layout.names), Threads()
        ctx = Context(nodes, Comm(1, LocalTransport(), threads), threads, RunSettings(), make)
        nodes.grads.fill_(1)
        for group in ctx.optimizers.first.param_groups:
            if "start_preconditioning_step" in group:  # That step takes the most.
                group["start_preconditioning_step"] = 1
        with Meter() as meter, warnings.catch_warnings(action="ignore"):
            ctx.apply_optimizer()
            ctx.apply_optimizer()
        together = min(self._held, max(1, numbers_at_once(nodes.params, 0) // nodes.layout.size))
        state = tensor_bytes(ctx.optimizers.state(0))
        return state, max(0, meter.peak - state) * (together if ctx.optimizers.is_shared else 1)

    def _nodes(self, count: int) -> Nodes:
        return Nodes(self._model, range(count), identical=False)

    def _grown(self, samples: int, run: Callable[[_SameBatch], object]) -> int:
        """The peak for so many samples. It may lie at another operator than for a few, so each is scaled up."""
        series = []
        for count in (2, 2, 3) if self._shard and samples else ():  # The first pass takes other ways than later ones.
            meter = Meter()
            with self._without_a_trace():
                assert self._shard
                batches = _SameBatch(self._batcher.read(self._shard, self._shard.indices[:count]), count)
                with meter:
                    run(batches)
            series.append(meter.series)
        few, more = series[1:] or ([0], [0])
        if len(few) != len(more):
            few, more = [max(few)], [max(more)]
        return max(low + max(0, high - low) * (samples - 2) for low, high in zip(few, more, strict=True))

    @contextlib.contextmanager
    def _without_a_trace(self) -> Iterator[None]:
        """A mistake in the model or the loss is left for the run, which explains it."""
        roots = [("the loss", self._options.loss), ("", self._model)]
        state = Snapshot(roots, enter_code=True)
        try:
            with preserved_globals(self._device), warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
        finally:
            state.restore()
