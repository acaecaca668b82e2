"""The one training loop, which every process of every layout runs."""

import contextlib
import time
from collections.abc import Generator
from typing import Any

from farflung.errors import Interrupted, RunFailedError
from farflung.marks import mark
from farflung.sharding.overview import overview
from farflung.training.checkpoints import saving
from farflung.training.checkpoints.triggers import Triggers
from farflung.training.outcome import Outcome, conclude
from farflung.training.processes.signals import Interrupts
from farflung.training.reporting import profiling
from farflung.training.setup import Setup
from farflung.training.state import RunState

DEFAULT_KEPT = 3


def train(setup: Setup, interrupts: Interrupts, record: dict[str, Any]) -> Outcome:
    """Trains to the end. `record` goes into each checkpoint's manifest."""
    state, folder = setup.state, setup.folder
    triggers = Triggers(setup.options, setup.course.steps_per_epoch, setup.team.transport, interrupts)
    _begin(setup)
    with contextlib.closing(_steps(setup)) as steps:
        for step in steps:
            seconds = _take_step(setup, step)
            state.step, last = step, step == setup.course.max_steps
            best = setup.reporter.after_step()
            due, stop = triggers.check(step, seconds)
            if last or (folder and (due or best)):
                _save(setup, record)
                triggers.note_save()
            if stop and not last:
                triggers.close()
                how = f" Continue with: farflung resume {folder.path} (or resume=True)" if folder else ""
                raise Interrupted(f"Stopped after step {step}.{how}")
    triggers.close()
    return conclude(setup)


def _take_step(setup: Setup, step: int) -> float:
    job, state, comm = setup.job, setup.state, setup.comm
    began, waited, multiplier = time.perf_counter(), comm.seconds_waited, setup.course.schedule(step - 1)
    if job.optimizer:
        setup.ctx.optimizers.set_rates([rate * multiplier for rate in setup.ctx.optimizers.base_rates])
    with mark("data"):
        batches, samples = setup.feed.batches(step)
    with setup.meter.counting_inside():
        state.engine.run(batches, step)
        setup.reporter.after_backward(step)
        setup.meter.count(step, state.pipeline.run(step, job.lr * multiplier))
    seconds = time.perf_counter() - began
    state.journal.count_step(samples, seconds, comm.seconds_waited - waited, job.started)
    return seconds


def _begin(setup: Setup) -> None:
    job, done = setup.job, setup.state.step
    if setup.folder:
        setup.folder.write_partition(job.datasets.class_counts)
    setup.meter.start(done)
    setup.observer.started(setup.settings, job.parameter_count, done)
    if job.spread.mesh:
        batch_size = job.options.micro_batch_size or job.options.batch_size
        setup.observer.told(overview(job.model, job.spread.mesh, job.num_nodes, batch_size))
    if done == 0:
        setup.reporter.before_first_step()


def _steps(setup: Setup) -> Generator[int, None, None]:
    steps = range(setup.state.step + 1, setup.course.max_steps + 1)
    if not (setup.options.profile and setup.folder and steps):
        yield from steps
        return
    traced = profiling.steps_to_trace(steps[0], steps[-1], getattr(setup.job.strategy, "h", None))
    rank = setup.team.transport.rank
    yield from range(steps.start, traced.start)
    with profiling.traced(setup.folder.path / (f"trace-{rank}.json" if rank else "trace.json")):
        yield from traced
    yield from range(traced.stop, steps.stop)


def _save(setup: Setup, record: dict[str, Any]) -> None:
    state, team, options = setup.state, setup.team, setup.options
    state.journal.settle()
    setup.meter.settle(team)
    team.together(lambda: _require_finite_weights(state))
    if setup.folder:
        saving.save(state, setup.folder, team, record)
        pinned = {state.journal.best.get("step"), *(options.checkpoint_steps or ())}
        saving.prune(setup.folder, options.keep_checkpoints or DEFAULT_KEPT, pinned)


def _require_finite_weights(state: RunState) -> None:
    for node, row in zip(state.nodes.ids, state.nodes.params, strict=False):
        if not all(bound.isfinite() for bound in row.aminmax()):
            raise RunFailedError(
                f"The weights are not finite on node {node} after step {state.step}. "
                "Lower the learning rate, or clip the gradients."
            )
