"""What a strategy would cost, without training."""

import dataclasses
import math
from collections.abc import Mapping

from farflung.comm.ledger import collectives_in, sync_steps
from farflung.config.options import OPTIONS, Options, Update
from farflung.config.settings import is_object
from farflung.errors import BadInputError
from farflung.network.clock import least_bandwidth, run_clock
from farflung.network.descriptions import Pricing
from farflung.network.links import Network
from farflung.network.restarts import Checkpoints
from farflung.network.simulation import DEFAULT_STEP_SECONDS
from farflung.network.units import format_seconds
from farflung.planning.asynchronous import Cost, asynchronous_cost
from farflung.planning.estimate import Estimate
from farflung.planning.workload import Workload, make_workload
from farflung.rounds.faulty_rounds import FaultModel, FaultyRounds, goes_on_after_failures
from farflung.strategies.asynchronous import AsyncStrategy
from farflung.training.process_layout import node_count

GOOD_UTILIZATION = 0.9
NOT_PLANNED = "Not planned:"
MOST_STEPS = 1_000_000
_CAVEAT = "This predicts cost, not accuracy: a strategy that sends less may learn less. farflung compare measures that."
_OF_FAILURES = (
    "After a failure, a strategy that needs all nodes takes the steps since its last checkpoint again. The others go "
    "on without the node, and lose its work. The least bandwidth is for the time in which no node fails."
)


@dataclasses.dataclass(frozen=True)
class Forecast:
    """Means over the run. `least_bytes_per_second` reaches GOOD_UTILIZATION, and is None if no bandwidth does.

    `relayed_bytes_per_step` pass through the coordinator. It is None unless the run is live and in lock step.
    """

    strategy: str
    steps: int
    bytes_sent_per_node_per_step: float
    memory_bytes_per_node: int
    seconds_per_step: float
    utilization: float
    peak_bytes_per_second: float
    least_bytes_per_second: float | None
    relayed_bytes_per_step: float | None


def forecast(
    name: str, options: Options, workload: Workload, network: Network, step_seconds: float, whole_rounds: bool = False
) -> Forecast:
    """Prices the run's estimate on this network.

    With `whole_rounds`, the steps after the last sync do not lower the bytes, just as in a longer run.
    """
    estimate = Estimate.of_workload(options, workload, len(network.sites))
    steps = estimate.length.max_steps
    if steps > MOST_STEPS:
        raise BadInputError(f"A plan covers at most {MOST_STEPS:,} steps. Lower max_steps; its figures are per step.")
    if isinstance(estimate.strategy, AsyncStrategy):
        cost = asynchronous_cost(
            estimate.strategy, workload.model, network, steps, step_seconds, options.seed, GOOD_UTILIZATION
        )
    else:
        cost = _lock_step_cost(estimate, network, step_seconds)
    sent = cost.bytes_per_step
    if whole_rounds:
        sent = sent / cost.synced if cost.synced else math.inf
    return Forecast(
        strategy=name,
        steps=steps,
        bytes_sent_per_node_per_step=sent,
        memory_bytes_per_node=estimate.one_node().peak,
        seconds_per_step=cost.clock.seconds / cost.clock.steps,
        utilization=cost.clock.utilization,
        peak_bytes_per_second=cost.clock.peak_rate,
        least_bytes_per_second=cost.least_bandwidth,
        relayed_bytes_per_step=cost.relayed_bytes_per_step,
    )


def _lock_step_cost(estimate: Estimate, network: Network, step_seconds: float) -> Cost:
    steps = estimate.length.max_steps
    seed = estimate.options.seed
    if goes_on_after_failures(estimate.strategy, network):
        rounds = FaultyRounds(FaultModel(network, step_seconds, estimate.options), keeps_changes=False)
        dry = estimate.dry_run(rounds)
        clock = rounds.timeline.lock_step_clock(steps, dry.traffic, network)
        assert clock
    else:
        dry = estimate.dry_run()
        checkpoints = Checkpoints.of(estimate.options, estimate.length.steps_per_epoch)
        clock = run_clock(dry.traffic, steps, network, step_seconds, seed, checkpoints)
    relayed = sum(map(network.relayed_bytes, collectives_in(dry.traffic.values()))) if network.coordinator else None
    return Cost(
        clock=clock,
        bytes_per_step=dry.bytes_per_node / steps,
        least_bandwidth=least_bandwidth(dry.traffic, steps, network, step_seconds, GOOD_UTILIZATION, seed),
        synced=max(sync_steps(dry.traffic), default=0) / steps,
        relayed_bytes_per_step=relayed and relayed / steps,
    )


def forecast_all(runs: Mapping[str, Options], parameters: int | None) -> tuple[list[Forecast], list[str]]:
    """Gives a forecast of each run, and notes. One that cannot be planned is left out, unless that leaves none."""
    workloads: dict[str, Workload] = {}
    forecasts = []
    premises = []
    problems = {}
    has_failures = False
    for name, options in runs.items():
        pricing = Pricing.of(vars(options))
        num_nodes = node_count(options)
        network = pricing.links(num_nodes)
        step_seconds = pricing.step_seconds() or DEFAULT_STEP_SECONDS
        key = _workload_key(options)
        if key not in workloads:
            workloads[key] = make_workload(options, num_nodes, parameters)
        workload = workloads[key]
        try:
            forecasts.append(forecast(name, options, workload, network, step_seconds))
        except BadInputError as error:
            problems[name] = error
            continue
        has_failures = has_failures or network.has_failures
        pace = format_seconds(step_seconds) + ("" if pricing.step_time else " (assumed; set --step-time)")
        nodes = "1 node" if num_nodes == 1 else f"{num_nodes:,} nodes"
        premises.append(
            f"For {workload.name} of {workload.parameters:,} parameters on {nodes}, "
            f"over {forecasts[-1].steps:,} steps of {pace} of compute, on {network.description}."
        )
    if not forecasts:
        raise next(iter(problems.values()))
    notes = [*dict.fromkeys(premises), "Memory is that of all of a node's devices, without activations."]
    if any(each.least_bytes_per_second is None for each in forecasts):
        notes.append("Where no bandwidth is enough, latency or slow nodes alone cost too much.")
    if has_failures:
        notes.append(_OF_FAILURES)
    return forecasts, [*notes, *(f"{NOT_PLANNED} {label}. {error}" for label, error in problems.items()), _CAVEAT]


def _workload_key(options: Options) -> str:
    """Gives a key that is equal for runs that differ only in how they update, and so can share a workload."""
    given = {name: value for name, value in vars(options).items() if OPTIONS[name].group is not Update}
    return repr(sorted((name, id(value) if is_object(name, value) else value) for name, value in given.items()))
