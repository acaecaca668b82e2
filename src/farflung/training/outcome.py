"""What a run ends with: its last evaluation, its weights and its summary."""

import dataclasses
from typing import Any

from torch import Tensor

from farflung.data.batching import map_tensors
from farflung.training.preparing.job import Job
from farflung.training.setup import Setup
from farflung.training.state import RunState
from farflung.training.storage import exports
from farflung.training.storage.folder import RunFolder
from farflung.training.storage.summary import summarise
from farflung.training.storage.traffic_file import TrafficRecord


@dataclasses.dataclass(frozen=True)
class Outcome:
    weights: dict[str, Any]
    summary: dict[str, Any]
    traffic: TrafficRecord


def conclude(setup: Setup) -> Outcome:
    job, team, state, folder = setup.job, setup.team, setup.state, setup.folder
    val, test = job.datasets.val, job.datasets.test
    if val and state.journal.evaluation.get("step") != state.step:  # Resumed with no step left to take.
        state.journal.note_evaluation(state.step, setup.reporter.evaluate(val, "val"))
    test_metrics = setup.reporter.evaluate(test, "test") if test else {}
    state.consensus.load_mean()
    # A local worker hands its result to the parent only if it is the first.
    wanted = bool(team.launch or team.transport.rank == 0 or (folder and folder.keeper))
    weights = state.nodes.placement.whole_weights(state.consensus.model.state_dict(), wanted)
    weights = map_tensors(lambda tensor: tensor.to("cpu", copy=True), weights)
    priced = setup.meter.summary(state.step, state.journal.timing.compute_seconds_per_step)
    if job.pricing.names_links and not priced:
        setup.observer.noted("The run cannot be priced, since its folder lacks the rounds from before it resumed.")
    outcome = Outcome(weights, summarise(job, team, state, test_metrics | priced), setup.meter.record)
    team.together(lambda: _write(outcome, job, state, folder) if folder else None)
    return outcome


def _write(outcome: Outcome, job: Job, state: RunState, folder: RunFolder) -> None:
    if job.options.export_nodes:
        exports.write_nodes(folder.path, state.nodes)
    if folder.keeper:
        tokenizer = (job.datasets.preprocessing or {}).get("tokenizer")
        exports.write_transformers_config(folder.path, state.consensus.model, tokenizer)
    tensors = {name: value for name, value in outcome.weights.items() if isinstance(value, Tensor)}
    folder.write_result(tensors, outcome.summary)
