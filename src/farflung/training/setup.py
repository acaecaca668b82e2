"""Puts together what one process trains with."""

import functools
from collections.abc import Mapping
from typing import Any

from farflung.comm.comm import Comm
from farflung.nodes.consensus import Consensus
from farflung.nodes.copies import replicate
from farflung.nodes.default_loss import default_loss
from farflung.nodes.engine import Engine
from farflung.nodes.nodes import Nodes
from farflung.nodes.precision import Scaling, with_autocast
from farflung.nodes.recompute import recompute_blocks
from farflung.optim.shampoo.optimizer import Shampoo
from farflung.strategies.context import Context
from farflung.strategies.pipeline import Pipeline
from farflung.threads import Threads
from farflung.training.course import plan_course
from farflung.training.options import Options
from farflung.training.preparing.job import Job
from farflung.training.processes.team import Team
from farflung.training.reporting.batch_norm import BatchNormRefresh
from farflung.training.reporting.evaluation import Evaluator
from farflung.training.reporting.journal import Journal
from farflung.training.reporting.meter import Meter
from farflung.training.reporting.observer import Observer
from farflung.training.reporting.reporter import Reporter
from farflung.training.state import RunState
from farflung.training.storage.folder import RunFolder


class Setup:
    """Builds this process's part of a run. `stored` is the config of the run that it continues."""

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
        self.job, self.team, self.observer, self.folder = job, team, observer, folder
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
        self.meter = Meter(job.pricing, comm.ledger, nodes, folder)
        journal = Journal(nodes, comm, options.log_nodes, functools.partial(_write_row, folder, self.meter, observer))
        # Batches of nodes round differently in each layout, and distributed Shampoo would amplify that.
        dealt = job.optimizer and nodes.identical and isinstance(self.ctx.optimizers.first, Shampoo)
        engine = _engine(options, nodes, threads, may_batch=not (dealt or options.autocast))
        self.state = RunState(nodes, engine, Pipeline(job.strategy, self.ctx), journal, consensus)
        val_batch_size = options.val_batch_size or 4 * (options.micro_batch_size or options.batch_size)
        evaluator = Evaluator(consensus, nodes.identical, comm, val_loss, batcher, val_batch_size)
        self.reporter = Reporter(job, course, self.state, evaluator, observer, folder)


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
