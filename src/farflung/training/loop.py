"""The one training loop, which every process of every layout runs."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Generator, Mapping
from typing import Any

from torch import Tensor

from farflung.comm.comm import Comm
from farflung.data.batching import map_tensors
from farflung.errors import Interrupted, RunFailedError
from farflung.marks import mark
from farflung.nodes.consensus import Consensus
from farflung.nodes.copies import replicate
from farflung.nodes.engine import Engine
from farflung.nodes.losses import default_loss
from farflung.nodes.nodes import Nodes
from farflung.nodes.precision import Scaling, with_autocast
from farflung.nodes.recompute import recompute_blocks
from farflung.optim.shampoo.optimizer import Shampoo
from farflung.sharding.overview import overview
from farflung.strategies.context import Context
from farflung.strategies.pipeline import Pipeline
from farflung.threads import Threads
from farflung.training import exports, profiling
from farflung.training.batch_norm import BatchNormRefresh
from farflung.training.checkpoints import saving
from farflung.training.checkpoints.triggers import Triggers
from farflung.training.course import plan_course
from farflung.training.evaluation import Evaluator
from farflung.training.folder import RunFolder
from farflung.training.job import Job
from farflung.training.journal import Journal
from farflung.training.meter import Meter
from farflung.training.observer import Observer
from farflung.training.options import Options
from farflung.training.reporting import Reporter
from farflung.training.signals import Interrupts
from farflung.training.state import RunState
from farflung.training.summary import summarise
from farflung.training.team import Team
from farflung.training.traffic_file import TrafficRecord

DEFAULT_KEPT = 3


@dataclasses.dataclass(frozen=True)
class Outcome:
    weights: dict[str, Any]
    summary: dict[str, Any]
    traffic: TrafficRecord


class Trainer:
    """Builds this process's part of a run, and runs it. `stored` is the config of the run that it continues."""

    def __init__(
        self,
        job: Job,
        team: Team,
        threads: Threads,
        observer: Observer,
        folder: RunFolder | None,
        stored: Mapping[str, Any],
    ) -> None:
        options = self.options = job.options
        self.job, self.team, self.threads, self.observer, self.folder = job, team, threads, observer, folder
        self._sent_inside = 0
        placement, between = job.spread.place(job.model, team.transport)
        comm = self.comm = Comm(job.num_nodes, between, threads, placement.total_bytes)

        batcher = team.together(lambda: job.datasets.batcher(team.device, job.dtype))
        self.feed = team.together(lambda: job.datasets.feed(comm.ids, batcher))
        sizes = team.transport.share([len(shard) for shard in self.feed.shards or []])[:: job.spread.devices]
        self.shard_sizes = tuple(size for part in sizes for size in part) if all(sizes) else None
        course = self.course = plan_course(options, self.shard_sizes, stored)
        self.settings = job.settings | course.settings(validates=job.datasets.val is not None)

        model = placement.part_of(job.model)
        if team.device.type != "cpu":
            model = replicate(model, share_weights=False).to(team.device)
        val_loss = placement.adapted(with_autocast(options.loss or default_loss, options.autocast, team.device))
        nodes = Nodes(model, comm.ids, job.strategy.identical, placement=placement)
        refresh = None
        if options.bn_batches:
            size = options.micro_batch_size or options.batch_size
            refresh = BatchNormRefresh(model, self.feed.shards, options.bn_batches, size, batcher, val_loss, comm)
        consensus = Consensus(nodes, comm, borrow=True, refresh=refresh)
        make_optimizer = job.optimizer.for_names(nodes.layout.names) if job.optimizer else None
        self.ctx = Context(nodes, comm, threads, course.plan(options, self.shard_sizes), make_optimizer)
        self.meter = Meter(job.pricing, comm.ledger, placement.whole_layout.size * job.dtype.itemsize, folder)
        journal = Journal(nodes, comm, options.log_nodes, functools.partial(_write_row, folder, self.meter, observer))
        # Batches of nodes round differently in each layout, and distributed Shampoo would amplify that.
        dealt = job.optimizer and nodes.identical and isinstance(self.ctx.optimizers.first, Shampoo)
        engine = _engine(options, nodes, threads, may_batch=not (dealt or options.autocast))
        self.state = RunState(nodes, engine, Pipeline(job.strategy, self.ctx), journal, consensus)
        val_batch_size = options.val_batch_size or 4 * (options.micro_batch_size or options.batch_size)
        evaluator = Evaluator(consensus, nodes.identical, comm, val_loss, batcher, val_batch_size)
        self.reporter = Reporter(job, course, self.state, evaluator, observer, folder)

    def run(self, interrupts: Interrupts, record: dict[str, Any]) -> Outcome:
        """Trains to the end. `record` goes into each checkpoint's manifest."""
        state, max_steps = self.state, self.course.max_steps
        triggers = Triggers(self.options, self.course.steps_per_epoch, self.team.transport, interrupts)
        if self.folder:
            self.folder.write_partition(self.job.datasets.class_counts)
        self.meter.start(state.step)
        self.observer.started(self.settings, self.job.parameter_count, state.step)
        if mesh := self.job.spread.mesh:
            batch_size = self.options.micro_batch_size or self.options.batch_size
            self.observer.told(overview(self.job.model, mesh, self.job.num_nodes, batch_size))
        if state.step == 0:
            self.reporter.before_first_step()
        with contextlib.closing(self._steps()) as steps:
            for step in steps:
                seconds = self._train_step(step)
                state.step, last = step, step == max_steps
                best = self.reporter.after_step()
                due, stop = triggers.check(step, seconds)
                if last or (self.folder and (due or best)):
                    self._save(record)
                    triggers.note_save()
                if stop and not last:
                    triggers.close()
                    how = f" Continue with: farflung resume {self.folder.path} (or resume=True)" if self.folder else ""
                    raise Interrupted(f"Stopped after step {step}.{how}")
        triggers.close()
        return self._finish()

    def _steps(self) -> Generator[int, None, None]:
        steps = range(self.state.step + 1, self.course.max_steps + 1)
        if not (self.options.profile and self.folder and steps):
            yield from steps
            return
        traced = profiling.steps_to_trace(steps[0], steps[-1], getattr(self.job.strategy, "h", None))
        rank = self.team.transport.rank
        yield from range(steps.start, traced.start)
        with profiling.traced(self.folder.path / (f"trace-{rank}.json" if rank else "trace.json")):
            yield from traced
        yield from range(traced.stop, steps.stop)

    def _train_step(self, step: int) -> float:
        state, began, waited = self.state, time.perf_counter(), self.comm.seconds_waited
        state.nodes.placement.take_bytes_sent()  # That was for evaluation or a checkpoint.
        multiplier = self.course.schedule(step - 1)
        if self.job.optimizer:
            self.ctx.optimizers.set_rates([rate * multiplier for rate in self.ctx.optimizers.base_rates])
        with mark("data"):
            batches, samples = self.feed.batches(step)
        state.engine.run(batches, step)
        self.reporter.after_backward(step)
        self.meter.count(step, state.pipeline.run(step, self.job.lr * multiplier))
        seconds = time.perf_counter() - began
        self._sent_inside += state.nodes.placement.take_bytes_sent()
        state.journal.count_step(samples, seconds, self.comm.seconds_waited - waited, self.job.started)
        return seconds

    def _save(self, record: dict[str, Any]) -> None:
        self.state.journal.settle()
        self.team.together(self.meter.flush)
        self.team.together(self._require_finite_weights)
        self._count_traffic_inside()
        if self.folder:
            saving.save(self.state, self.folder, self.team, record)
            pinned = {self.state.journal.best.get("step"), *(self.options.checkpoint_steps or ())}
            saving.prune(self.folder, self.options.keep_checkpoints or DEFAULT_KEPT, pinned)

    def _count_traffic_inside(self) -> None:
        if self.job.spread.mesh:
            self.comm.ledger.record("inside_node", sum(self.team.transport.share(self._sent_inside)))
            self._sent_inside = 0

    def _require_finite_weights(self) -> None:
        nodes = self.state.nodes
        for node, row in zip(nodes.ids, nodes.params, strict=False):
            if not all(bound.isfinite() for bound in row.aminmax()):
                raise RunFailedError(
                    f"The weights are not finite on node {node} after step {self.state.step}. "
                    "Lower the learning rate, or clip the gradients."
                )

    def _finish(self) -> Outcome:
        state, val, test = self.state, self.job.datasets.val, self.job.datasets.test
        if val and state.journal.evaluation.get("step") != state.step:  # Resumed with no step left to take.
            state.journal.note_evaluation(state.step, self.reporter.evaluate(val, "val"))
        test_metrics = self.reporter.evaluate(test, "test") if test else {}
        state.consensus.load_mean()
        # A local worker hands its result to the parent only if it is the first.
        wanted = bool(self.team.launch or self.team.transport.rank == 0 or (self.folder and self.folder.keeper))
        weights = state.nodes.placement.whole_weights(state.consensus.model.state_dict(), wanted)
        weights = map_tensors(lambda tensor: tensor.to("cpu", copy=True), weights)
        priced = self.meter.summary(state.step, state.journal.timing.compute_seconds_per_step)
        if self.job.pricing.names_links and not priced:
            self.observer.noted("The run cannot be priced, since its folder lacks the rounds from before it resumed.")
        summary = summarise(self.job, self.team, state, test_metrics | priced)
        self.team.together(lambda: self._write_result(weights, summary))
        return Outcome(weights, summary, self.meter.record)

    def _write_result(self, weights: dict[str, Any], summary: dict[str, Any]) -> None:
        if self.folder:
            if self.options.export_nodes:
                exports.write_nodes(self.folder.path, self.state.nodes)
            if self.folder.keeper:
                tokenizer = (self.job.datasets.preprocessing or {}).get("tokenizer")
                exports.write_transformers_config(self.folder.path, self.state.consensus.model, tokenizer)
            self.folder.write_result(
                {name: value for name, value in weights.items() if isinstance(value, Tensor)}, summary
            )


def _engine(options: Options, nodes: Nodes, threads: Threads, may_batch: bool) -> Engine:
    loss = options.loss or functools.partial(default_loss, label_smoothing=options.label_smoothing)
    if options.activation_checkpointing:
        for module in nodes.modules:
            recompute_blocks(module)
    if options.compile:
        for module in nodes.modules:  # They share one compiled graph, whose inputs are the weights.
            module.compile()
    scaling = None
    if options.autocast == "fp16" and options.loss_scale != "off":
        scaling = Scaling(
            initial=options.loss_scale or 2.0**16,
            growth=options.loss_scale_growth or 2.0,
            backoff=options.loss_scale_backoff or 0.5,
            interval=options.loss_scale_interval or 2000,
            retries=options.loss_scale_retries or 24,
        )
    loss = nodes.placement.adapted(with_autocast(loss, options.autocast, nodes.params.device))
    return Engine(nodes, loss, threads, options.seed, options.fast_paths, may_batch, scaling)


def _write_row(folder: RunFolder | None, meter: Meter, observer: Observer, row: dict[str, Any]) -> None:
    """Not a method, since a cycle through the trainer would keep the nodes in memory after the run."""
    if folder:
        meter.flush()
        folder.append_metrics(row)
    observer.logged(row)
