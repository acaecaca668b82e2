"""One process's part in a run: it claims the folder, takes up what is there, and trains."""

import contextlib
from typing import Any

from farflung.choices import describe
from farflung.errors import BadInputError
from farflung.nodes.consensus import tensors_of
from farflung.threads import Threads
from farflung.training.checkpoints import loading
from farflung.training.loop import train
from farflung.training.outcome import Outcome
from farflung.training.preparing.job import Job
from farflung.training.processes.agreement import checksum, data_facts, require_same_run
from farflung.training.processes.devices import deterministic_kernels
from farflung.training.processes.signals import Interrupts
from farflung.training.processes.team import Team
from farflung.training.reporting.observer import Observer
from farflung.training.setup import Setup
from farflung.training.storage.claim import Claim, claim
from farflung.training.storage.folder import RunFolder, flatten_settings


def run_job(job: Job, team: Team, observer: Observer) -> Outcome:
    options, interrupts = job.options, Interrupts()
    held = len(job.spread.nodes_of(team.transport.rank))
    lanes = min(held, team.cores) if team.device.type == "cpu" and options.fast_paths else 1
    with contextlib.ExitStack() as exits:
        claimed = exits.enter_context(claim(options.out, team, options.resume)) if options.out else Claim()
        folder, continuing = claimed.folder, claimed.continuing
        stored = _stored_config(folder, team) if folder and continuing else {}
        if options.deterministic:
            exits.enter_context(deterministic_kernels())
        startup_bytes = _take_first_weights(job, team) if team.launch else 0
        setup = Setup(job, team, exits.enter_context(Threads(lanes, team.cores)), observer, folder, stored)
        exits.callback(setup.feed.close)
        setup.comm.ledger.record("startup", startup_bytes)
        if (warmup := setup.course.schedule.warmup_steps) > setup.course.schedule.steps:
            observer.noted(f"The warm-up of {warmup:,} steps outlasts the run, so the rate never reaches its peak.")
        record = _record(setup) if folder else {}
        if folder and (continuing or options.resume):
            # An earlier attempt has gone back to from_step already, and its work since then counts.
            _take_up(setup, folder, stored, record, None if claimed.restarted else options.from_step)
        claimed.sign(team)
        if folder or team.transport.size > 1:
            exits.enter_context(interrupts.caught())
        try:
            team.together(lambda: folder.write_config(setup.settings) if folder else None)
            return train(setup, interrupts, record)
        except BaseException:
            if folder and setup.state.step == 0 and not continuing:
                folder.abandon()
            raise


def _stored_config(folder: RunFolder, team: Team) -> dict[str, Any]:
    """The first host's that has one, so that all hosts derive the same lengths from it."""
    configs = team.transport.share(describe(team.together(folder.read_config)))
    return next(filter(None, configs), {})


def _take_first_weights(job: Job, team: Team) -> int:
    """A script may build its model with other random weights in each process. Then process 0's count."""
    weights = tensors_of(job.model)
    if len(set(team.transport.share(checksum(weights)))) == 1:
        return 0
    if job.options.init_from and not job.options.resume:
        raise BadInputError("The hosts disagree: the weights in init_from differ. Copy the same file to every host.")
    for tensor in weights.values():
        team.transport.broadcast(tensor)
    return (job.num_nodes - 1) * sum(tensor.nbytes for tensor in weights.values())


def _record(setup: Setup) -> dict[str, Any]:
    """What a later run is compared with before it may continue this one."""
    sizes = setup.shard_sizes
    facts = setup.job.facts | data_facts(setup.job.datasets, across_hosts=False)
    facts["the number of training samples"] = sizes and sum(sizes)
    return {"settings": flatten_settings(setup.settings), "facts": facts}


def _take_up(
    setup: Setup, folder: RunFolder, stored: dict[str, Any], record: dict[str, Any], from_step: int | None
) -> None:
    team, state, course, note = setup.team, setup.state, setup.course, setup.observer.noted
    if stored:
        team.together(lambda: require_same_run(stored, record["settings"], folder.path))
    checkpoint = loading.find(folder, team, setup.comm.ids, from_step, note)
    if checkpoint is None:
        team.together(folder.require_no_result)
        note(f"{folder.path} has no checkpoint yet, so the run starts from its first step.")
    else:
        then = checkpoint.manifest
        now = record["settings"] | record["facts"]
        team.together(lambda: require_same_run(then["settings"] | then["facts"], now, folder.path))
        if then["step"] > course.max_steps:
            raise BadInputError(
                f"{folder.path} has reached step {then['step']}, which is past max_steps {course.max_steps}. "
                "Raise max_steps, or pick an earlier checkpoint with from_step."
            )
        loading.load(checkpoint, state, team.device)
        finished = state.step == course.max_steps
        note(f"The run has taken all its {state.step} steps." if finished else f"Resuming after step {state.step}.")
        if not finished:
            setup.feed.skip_to(state.step)
    if course.max_steps > course.schedule.steps and course.schedule.ends_at_zero:
        note(
            f"The schedule ends at step {course.schedule.steps}, and the rate is 0 after it. "
            f"To go on learning, set schedule_steps to {course.max_steps}."
        )
    team.together(lambda: folder.rewind(state.step))
