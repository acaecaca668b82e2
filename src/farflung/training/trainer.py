"""The run, as each of its processes takes it."""

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from farflung._util.process import Interrupts, freed_memory_kept
from farflung._util.profiling import phase
from farflung._util.threads import Threads
from farflung._util.trees import LazyDict, map_tensors
from farflung._util.xla import end_step
from farflung.comm.comm import Comm
from farflung.comm.ledger import Events
from farflung.comm.world import World
from farflung.data.batching import Batcher
from farflung.errors import FarflungError, Interrupted, PeerLostError
from farflung.monitoring.evaluation import Evaluator
from farflung.monitoring.monitor import Monitor
from farflung.monitoring.observer import Observer
from farflung.monitoring.profiler import profiler_for, traced
from farflung.monitoring.refresh import BufferRefresh
from farflung.monitoring.tokens import TokenCount
from farflung.monitoring.traffic import TrafficRecorder
from farflung.nodes.consensus import Consensus
from farflung.nodes.modules import frozen, replicate
from farflung.nodes.nodes import Nodes
from farflung.nodes.optimizers import has_modes
from farflung.optim.factory import amplifies_rounding
from farflung.runfolder import exports, saving
from farflung.runfolder.checkpoint import MODEL_KEY, SHARED, checkpoints_in, node_key
from farflung.runfolder.checksums import checksum
from farflung.runfolder.claim import Claim, claim
from farflung.runfolder.folder import RunFolder
from farflung.runfolder.frozen import FrozenWeights
from farflung.runfolder.hugging_face import write_for_hugging_face
from farflung.runfolder.identity import RunIdentity
from farflung.runfolder.sameness import require_same_config
from farflung.runfolder.traffic import TrafficRecord
from farflung.sharding.overview import overview
from farflung.strategies.cohorts import Cohorts
from farflung.strategies.core import Context
from farflung.strategies.parts.outer_sync import OuterSync
from farflung.strategies.pipeline import Pipeline
from farflung.training import identities, resuming
from farflung.training.devices import deterministic_kernels
from farflung.training.engines import allowed_paths, loss_on_device, make_engine
from farflung.training.first_weights import take_first_weights
from farflung.training.job import Job
from farflung.training.length import run_length
from farflung.training.stretches import LOCAL_STAGES, Stretches
from farflung.training.summary import summarise
from farflung.training.triggers import Triggers

_WEIGHT_BYTES_PER_FILE = 64 << 20  # Bounds what a save stages at once when the nodes are on a GPU.
_MODEL_TENSORS_PER_FILE = 20_000  # Each comes with its state, and a safetensors header holds about 700,000.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`buffers` are those of the consensus model that its `state_dict`, which is `weights`, leaves out."""

    weights: dict[str, Any]
    buffers: dict[str, Any]
    summary: dict[str, Any]
    traffic: TrafficRecord


class Trainer:
    """Builds this process's nodes, and takes up the run in the folder if there is one. `run` then trains them.

    What it holds, such as the run folder, its threads and the loader workers, is released when `exits` closes.
    """

    recorder = TrafficRecorder

    def __init__(self, job: Job, world: World, observer: Observer, exits: contextlib.ExitStack) -> None:
        options = self.options = job.options
        self.job, self.world, self.observer, self.steps_done = job, world, observer, 0
        self.interrupts = Interrupts()
        self._claim = exits.enter_context(claim(options.out, world, options.resume)) if options.out else Claim()
        self.folder = self._claim.folder
        stored = resuming.stored_config(self._claim, world)

        exits.enter_context(freed_memory_kept())
        if options.deterministic:
            exits.enter_context(deterministic_kernels())
        self.ids = job.layout.nodes_of(world.transport.rank)
        rows = self.ids[: job.sampling.size] if job.sampling else self.ids
        parallel = world.device.type == "cpu" and options.fast_paths
        threads = exits.enter_context(Threads(min(len(rows), world.cores) if parallel else 1, world.cores))

        startup_bytes = take_first_weights(job.model, world.transport) if world.launch else 0
        placement, between_nodes = job.layout.place(job.model, world.transport)
        self.comm = Comm(job.num_nodes, between_nodes, threads, placement.total_bytes)
        if job.layout.held:
            self.comm.regroup(between_nodes, [job.layout.held])
        self.comm.ledger.record("startup", (job.num_nodes - 1) * startup_bytes)

        batcher = world.on_all_ranks(lambda: job.datasets.batcher(world.device, *job.dtypes))
        cohort = job.cohort if job.sampling else None
        self.feed = world.on_all_ranks(lambda: job.datasets.feed(self.ids, batcher, cohort))
        exits.callback(self.feed.close)
        shard_sizes = self._shard_sizes()
        self.length = run_length(options, shard_sizes, stored, job.tokens_per_sample, job.sampling)
        job.fit_to(self.length)
        self.settings = job.settings | self.length.settings(validates=job.datasets.val is not None)

        model = placement.part_of(job.model)
        if world.device.type != "cpu":
            model = replicate(model, world.device)
        self.nodes = Nodes(model, rows, job.strategy.identical, placement=placement, compiled=options.compile)
        del model
        make_optimizer = job.optimizer.for_names(self.nodes.layout.names) if job.optimizer else None
        self.ctx = Context(self.nodes, self.comm, threads, self.length.for_stages(options, shard_sizes), make_optimizer)
        self.evaluator = self._make_evaluator(batcher, self.comm)  # It copies a module, which the engine then changes.
        paths = allowed_paths(options, world.device)
        if job.optimizer and self.nodes.identical and amplifies_rounding(self.ctx.optimizers.first):
            paths -= {"batched", "traced"}  # Which nodes take these, and so how they round, depends on the layout.
        self.engine = make_engine(options, self.nodes, threads, batcher, paths)
        self.pipeline = Pipeline(job.strategy, self.ctx)
        self.cohorts = Cohorts(job.sampling, self.pipeline, self.ids) if job.sampling else None
        self.engine.seat()
        self._stretches = Stretches(self.engine, self.pipeline, self.feed)
        traffic = self.traffic = self.recorder(job.pricing, self.comm.ledger, self.nodes, self.folder, options.seed)
        self._frozen = FrozenWeights(frozen(self.nodes.modules[0]).keys(), job.stores_frozen)
        self._tokens = TokenCount(job.datasets.text.input_shape[0] if job.datasets.text else None)
        self.monitor = Monitor(options, self.ctx, self.engine, self.evaluator, traffic, observer, world, self._frozen)

        self._prepare()
        self._identity = RunIdentity()
        if self.folder:
            self._identity = identities.for_checkpoints(job, self.settings, self.feed.shards or (), shard_sizes, world)
        if self.folder and (self._claim.continuing or options.resume):
            self._resume(self.folder, stored)
        self._claim.sign(world)

    def run(self) -> Outcome:
        """Trains to the end, and saves on the way. A signal, or a failed callback, makes it save and raise."""
        interrupts, folder, last = self.interrupts, self.folder, self.length.max_steps
        failure = None
        with contextlib.ExitStack() as exits:
            if folder or self.world.transport.size > 1:
                exits.enter_context(interrupts.caught())
            exits.callback(self._free_an_unused_folder)
            self._begin()
            triggers = Triggers(self.options, self.length.steps_per_epoch, self.world.transport, interrupts)
            trace = profiler_for(folder, self.world) if folder and self.options.profile else None
            steps = traced(lambda: self.steps_done + 1, last, trace, getattr(self.job.strategy, "h", None))
            for step in exits.enter_context(contextlib.closing(steps)):
                self._take_a_stretch(step, triggers)
                seconds = self.step()
                if self._stretches.taken:
                    continue
                best = self._after_step(step := self.steps_done)  # In a live run, it may have jumped.
                if failure := self.monitor.call_back(step) or failure:
                    interrupts.request()  # The other processes learn of it as of a signal, and all save at one step.
                if failure and not folder:
                    raise failure
                due, stop = triggers.check(step, seconds)
                if step == last or (folder and (due or best)):
                    self._save()
                    triggers.note_save()
                if stop:
                    break
            triggers.close()
            if failure or self.steps_done < last:
                how = f" Continue with: farflung resume {folder.path} (or resume=True)" if folder else ""
                raise failure or Interrupted(f"Stopped after step {self.steps_done}.{how}")
            return self._finish()

    def step(self) -> float:
        """Reads each node's batch, computes its gradient, and runs the strategy. Gives the seconds that it took."""
        step, began, waited = self.steps_done + 1, time.perf_counter(), self.comm.seconds_waited
        end_step(self.world.device)  # What evaluation or a save has left must not become a part of this step.
        lr = self._lr_at(step)
        if self.cohorts and self.cohorts.changes_at(step):
            self.cohorts.seat(step, {name: mean for name, (mean, _) in self.consensus.mean_buffers("control").items()})
            self.engine.seat()
        if self.job.optimizer:
            self.ctx.optimizers.set_rates(self._rates_at(step))
        if self._stretches.taken:
            batches, (samples, scores, seconds) = None, self._stretches.taken.popleft()
            began -= seconds
            self.engine.keep(scores, step)
            self.traffic.count(step, self.pipeline.run(step, lr, done=len(LOCAL_STAGES)))
        else:
            with phase("data"), self._saved_on_failure(everywhere=False):
                batches, samples = self.feed.batches(step)
            with self.traffic.counting_inside(), self._earlier_failures_first():
                self.engine.run(batches, step)
                end_step(self.world.device)  # So one graph serves steps with a sync and without.
                self.monitor.after_backward(step)
                self.traffic.count(step, self._run_strategy(step, lr))
        self.monitor.metrics.count_step(self._tokens(batches, self.nodes.rows, samples), self.ctx.curves)
        end_step(self.world.device)
        if step < self.length.max_steps:
            self.feed.prefetch(step + 1)
        if self.monitor.looks_at(step) or self.length.evaluates_at(step):
            self.nodes.readback.flush()  # A GPU catches up here, so this step's time includes what earlier ones lack.
        seconds, self.steps_done = time.perf_counter() - began, step
        self.monitor.metrics.count_time(samples, seconds, self.comm.seconds_waited - waited, self.job.started)
        return seconds

    def state_dict(self) -> Mapping[str, Any]:
        """All that changes in a run, as trees of live tensors: `shared`, the consensus `model`, and each `node/ID`.

        The data order and the random streams follow from the step. Every process must call this, and then ask for
        the same trees before the next step. Of a sharded node's devices, those that write get whole tensors.
        """
        nodes, placement, writes = self.nodes, self.nodes.placement, self.folder is None or self.folder.writer
        self.consensus.load_mean("checkpoint")

        def shared() -> dict[str, Any]:
            tree = self._own_state()
            tree |= placement.whole_state(self.pipeline.export_shared(), writes)
            return tree | ({"weights": nodes.export_weights(0, writes)} if nodes.identical else {})

        def of_node(row: int) -> dict[str, Any]:
            tree = nodes.export_row(row, placement.inside.rank == 0) | self.engine.export_row(row)
            return tree | dict(placement.whole_state(self.pipeline.export_row(row), placement.inside.rank == 0))

        def of_resting(node: int) -> dict[str, Any]:
            first = {"engine": vars(self.engine.choices)} if node == self.ids[0] else {}
            return first | (self.cohorts.resting.get(node, {}) if self.cohorts else {})

        makers = {node_key(node): functools.partial(of_resting, node) for node in self.ids}
        makers |= {node_key(node): functools.partial(of_node, row) for row, node in enumerate(nodes.ids)}
        return LazyDict({SHARED: shared, MODEL_KEY: lambda: self.consensus.tensors(writes), **makers})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def own_part(tree: dict[str, Any]) -> dict[str, Any]:
            return tree | dict(self.nodes.placement.own_state({key: tree[key] for key in ("stages", "optimizer")}))

        tree = state[SHARED]
        self.steps_done = tree["step"]
        self.monitor.metrics.load_state_dict(tree["journal"])
        self.pipeline.import_shared(own_part(tree))
        if self.cohorts:
            self._load_resting(self.cohorts, state)
        self.nodes.import_weights(0, tree.get("weights", {}))
        self.nodes.import_frozen(state[MODEL_KEY])
        for row, node in enumerate(self.nodes.ids):
            tree = state[node_key(node)]
            self.nodes.import_row(row, tree)
            self.engine.import_row(row, tree)
            self.pipeline.import_row(row, own_part(tree))
        self.pipeline.start_added_stages(self.observer.warn)
        self._skip_data()

    def _prepare(self) -> None:
        """For a subclass to set up its own parts, before a checkpoint is loaded."""

    def _skip_data(self) -> None:
        if self.steps_done < self.length.max_steps or self.feed.remembers:
            self.feed.skip_to(self.steps_done)

    def _shard_sizes(self) -> tuple[int, ...] | None:
        sizes = self.world.transport.share([len(shard) for shard in self.feed.shards or []])[:: self.job.layout.devices]
        return tuple(size for part in sizes for size in part) if all(sizes) else None

    def _run_strategy(self, step: int, lr: float) -> Events:
        return self.pipeline.run(step, lr)

    def _own_state(self) -> dict[str, Any]:
        return {"step": self.steps_done, "journal": self.monitor.metrics.state_dict()}

    def _lr_at(self, step: int) -> float:
        return self.job.lr * self.length.schedule(step - 1)

    def _rates_at(self, step: int) -> list[float]:
        multiplier = self.length.schedule(step - 1)
        return [rate * multiplier for rate in self.ctx.optimizers.base_rates]

    def _take_a_stretch(self, first: int, triggers: Triggers) -> None:
        """Other processes could ask for a save at any step."""

        def is_watched(step: int) -> bool:
            return self.monitor.looks_at(step) or self.length.evaluates_at(step) or triggers.is_scheduled(step)

        if not (
            self._stretches.taken
            or self.world.transport.size > 1
            or self.cohorts
            or self.options.profile
            or self._tokens.needs_batches
        ):
            self._stretches.take(first, is_watched, self.monitor.needs_gradients, self._rates_at)

    def _load_resting(self, cohorts: Cohorts, state: Mapping[str, Any]) -> None:
        cohorts.seat(self.steps_done)
        self.engine.seat()
        for node in sorted({*self.ids} - {*self.nodes.ids}):
            tree = state[node_key(node)]
            cohorts.rest(node, tree)
            if "engine" in tree:
                self.engine.take_up(tree["engine"])

    def _make_evaluator(self, batcher: Batcher, comm: Comm) -> Evaluator:
        options, nodes, loss = self.options, self.nodes, loss_on_device(self.options, self.nodes)
        trainer = weakref.proxy(self)  # A cycle would keep the nodes in memory after the run.
        self._refresh = BufferRefresh(
            options,
            nodes.modules[0],
            self.feed,
            batcher,
            loss,
            comm,
            self.job.sampling,
            statistics_fit=self._nodes_run_the_consensus(),
            steps_done=lambda: trainer.steps_done,
        )
        ctx = self.ctx  # Sampled clients get new optimizers in each round.
        evaluating = (lambda: ctx.optimizers.evaluating()) if self.job.optimizer else contextlib.nullcontext
        self.consensus = Consensus(nodes, comm, True, self._refresh, evaluating)
        batch_size = options.val_batch_size or 4 * options.samples_per_pass
        users_loss = options.loss is not None
        return Evaluator(self.consensus, nodes.identical, comm, self.world, loss, users_loss, batcher, batch_size)

    def _nodes_run_the_consensus(self) -> bool:
        """Whether their forward passes have the consensus weights, but for the optimizer's last small steps."""
        job = self.job
        if job.is_asynchronous or (job.optimizer and has_modes(self.ctx.optimizers.first)):
            return False
        has_outer_step = any(isinstance(stage, OuterSync) for stage in job.strategy.stages())
        return job.strategy.identical or (job.num_nodes == 1 and not has_outer_step)

    def _resume(self, folder: RunFolder, stored: dict[str, Any]) -> None:
        world, ids, identity, strategy = self.world, self.ids, self._identity, self.job.strategy
        if stored:
            world.on_all_ranks(lambda: require_same_config(folder.path, stored, identity, strategy))
        # An earlier attempt of the same torchrun has gone back to from_step already, and its work since then counts.
        from_step = None if self._claim.restarted else self.options.from_step
        last = self.length.max_steps
        for correction in world.on_all_ranks(folder.corrections):
            self.observer.warn(correction)
        found = resuming.find_checkpoint(
            folder,
            world,
            ids,
            from_step,
            last,
            identity,
            strategy,
            lambda: checksum(frozen(self.job.model)),
            self.observer,
        )
        if found:
            self.load_state_dict(resuming.state_in(found, ids, world.device, self.pipeline))
            self._frozen.take_up(found)
            if self.job.datasets.val is None:
                self.monitor.metrics.forget_evaluations()
        world.on_all_ranks(lambda: folder.rewind(self.steps_done))

    def _begin(self) -> None:
        job, folder = self.job, self.folder
        for name, data in (("val_data", job.datasets.val), ("the test data", job.datasets.test)):
            if data:
                self.world.on_all_ranks(functools.partial(self.evaluator.try_out, data, name))
        resumed = self._claim.continuing or self.options.resume
        for message in (*self.length.warnings(self.options, resumed), *job.datasets.warnings()):
            self.observer.warn(message)
        if folder:
            self.world.on_all_ranks(lambda: folder.write_config(self.settings))
            folder.write_partition(job.datasets.class_counts)
        self.traffic.start(self.steps_done)
        self.observer.started(self.settings, job.parameter_count, self.steps_done)
        if chosen := job.chosen():
            self.observer.info(f"Chosen for this run: {', '.join(f'{key} {value}' for key, value in chosen.items())}")
        if mesh := job.layout.mesh or job.layout.spmd:
            self.observer.info(overview(job.model, mesh, job.num_nodes, self.options.samples_per_pass))
        if self.steps_done == 0:
            self.monitor.before_first_step(job.datasets.val)

    def _after_step(self, step: int) -> bool:
        val = self.job.datasets.val if self.length.evaluates_at(step) else None
        with self._saved_on_failure(everywhere=val is not None):
            return self.monitor.after_step(step, val, step == self.length.max_steps)

    @contextlib.contextmanager
    def _earlier_failures_first(self) -> Iterator[None]:
        """On a GPU, a loss that is not finite may be unread yet, and be the cause of whatever fails now."""
        try:
            yield
        except Exception:
            with contextlib.suppress(torch.AcceleratorError):
                self.nodes.readback.flush()
            raise

    @contextlib.contextmanager
    def _saved_on_failure(self, everywhere: bool) -> Iterator[None]:
        """For work between steps. Saving takes all processes, so with several the failure must come `everywhere`."""
        try:
            yield
        except Exception as error:
            unsaved = self.folder and self.steps_done and self.steps_done not in checkpoints_in(self.folder.checkpoints)
            if unsaved and not isinstance(error, PeerLostError) and (everywhere or self.world.transport.size == 1):
                with contextlib.suppress(FarflungError):  # The first error says more.
                    self._save()
            raise

    def _save(self) -> None:
        ids, placement = self.ids, self.nodes.placement
        self.world.on_all_ranks(lambda: self.nodes.require_finite(self.steps_done))
        self.monitor.metrics.settle()
        self.traffic.settle(self.world)
        if self.folder:
            tensors = len(self.nodes.modules[0].state_dict())
            most = _WEIGHT_BYTES_PER_FILE // self.traffic.record.weight_bytes, _MODEL_TENSORS_PER_FILE // tensors
            per_file = max(1, min(most))
            parts = [ids[start : start + per_file] for start in range(0, len(ids), per_file)]
            record = {"step": self.steps_done, **self._identity.record()}
            saving.save(self.state_dict(), self.folder, self.world, placement.inside, parts, record, self._frozen)
            pinned = {self.monitor.metrics.best.get("step"), *(self.options.checkpoint_steps or ())}
            # Beside adapters alone, the older checkpoints would be most of the finished folder.
            slim = self.steps_done == self.length.max_steps and not self.job.stores_frozen
            keep = vars(self.options).get("keep_checkpoints", 1 if slim else self.options.keep_checkpoints)
            saving.prune(self.folder, keep, pinned)

    def _finish(self) -> Outcome:
        job, world, folder = self.job, self.world, self.folder
        results = self.monitor.final_results(self.steps_done, job.datasets.val, job.datasets.test)
        self.consensus.load_mean()
        # A local worker passes its result to the parent only if it is the first.
        wanted = bool(world.launch or world.transport.rank == 0 or (folder and folder.writer))
        weights = self.nodes.placement.whole_weights(self.consensus.model.state_dict(), wanted)
        weights = map_tensors(lambda tensor: tensor.to("cpu", copy=True), weights)
        summary = summarise(job, world, self.ctx, self.engine, self.monitor.metrics, self.steps_done, results)

        def write() -> None:
            if folder and self.options.export_nodes:
                with self.consensus.evaluating():
                    exports.write_nodes(folder.path, self.nodes, self._frozen)
            if folder and folder.writer:
                tokenizer = job.datasets.tokenizer
                write_for_hugging_face(folder.path, self.consensus.model, weights, tokenizer, job.stores_frozen)
                folder.write_result(self._frozen.for_export(weights), summary)

        world.on_all_ranks(write)
        buffers = {name: buffer.cpu() for name, buffer in self.consensus.model.named_buffers() if name not in weights}
        return Outcome(weights, buffers, summary, self.traffic.record)

    def _free_an_unused_folder(self) -> None:
        if self.folder and self.steps_done == 0 and not self._claim.continuing:
            self.folder.abandon()
