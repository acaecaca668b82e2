"""What a strategy would cost, without training."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from farflung._util.trees import tensor_bytes
from farflung.comm.ledger import sync_steps
from farflung.config.options import OPTIONS, Options, Update
from farflung.config.settings import is_object
from farflung.errors import BadInputError
from farflung.models.meta import MetaMode
from farflung.network.clock import least_bandwidth, run_clock
from farflung.network.descriptions import Pricing
from farflung.network.links import Network
from farflung.network.simulation import DEFAULT_STEP_SECONDS
from farflung.network.units import format_seconds
from farflung.nodes.layout import FlatLayout
from farflung.nodes.modules import trainable
from farflung.optim.factory import peak_rate
from farflung.planning.asynchronous import asynchronous_cost
from farflung.planning.dry_run import dry_run
from farflung.planning.workload import Workload, make_workload
from farflung.strategies.asynchronous import AsyncStrategy
from farflung.strategies.catalog import make_strategy
from farflung.strategies.cohorts import sampling_of
from farflung.strategies.parts.distributed_shampoo import state_shards
from farflung.training.job import for_node_count, optimizer_factory
from farflung.training.length import run_length
from farflung.training.process_layout import node_count

GOOD_UTILIZATION = 0.9
NOT_PLANNED = "Not planned:"
MOST_STEPS = 1_000_000
_CAVEAT = "This predicts cost, not accuracy: a strategy that sends less may learn less. farflung compare measures that."


@dataclasses.dataclass(frozen=True)
class Forecast:
    """Means over the run. `least_bytes_per_second` reaches GOOD_UTILIZATION, and is None if no bandwidth does."""

    strategy: str
    steps: int
    bytes_sent_per_node_per_step: float
    memory_bytes_per_node: int
    seconds_per_step: float
    utilization: float
    peak_bytes_per_second: float
    least_bytes_per_second: float | None


def forecast(
    name: str, options: Options, workload: Workload, network: Network, step_seconds: float, whole_rounds: bool = False
) -> Forecast:
    """With `whole_rounds`, the steps after the last sync do not lower the bytes, just as in a longer run."""
    num_nodes = len(network.sites)
    strategy = make_strategy(options.strategy)
    sampling = sampling_of(strategy.for_run(None, num_nodes), num_nodes, options.seed)
    options = for_node_count(options, num_nodes, sampling)
    length = run_length(options, workload.shard_sizes, {}, workload.tokens_per_sample, sampling)
    strategy = strategy.for_run(length.planned_steps, num_nodes)
    factory = optimizer_factory(options, strategy, workload.steps_for_muon <= length.whole_steps)
    if (steps := length.max_steps) > MOST_STEPS:
        raise BadInputError(f"A plan covers at most {MOST_STEPS:,} steps. Lower max_steps; its figures are per step.")
    lr, optimizer_bytes = strategy.default_lr if options.lr is None else options.lr, 0
    layout = FlatLayout(workload.model)
    if factory:
        factory.fit_to(workload.model)
        named = trainable(workload.model)
        optimizer = factory.build([nn.Parameter(each.to(layout.row_dtype)) for each in named.values()], list(named))
        lr = peak_rate(optimizer)
        optimizer_bytes = _state_bytes(optimizer) // state_shards(strategy, optimizer, num_nodes)
    weights = tensor_bytes([*workload.model.parameters(), *workload.model.buffers()])
    narrow = sum(each.numel() for each in trainable(workload.model).values() if each.dtype != layout.row_dtype)
    # Each trainable weight has a gradient in the row's type, and a narrower one also a twin in it.
    memory = weights + (layout.size + narrow) * layout.row_dtype.itemsize + optimizer_bytes
    if isinstance(strategy, AsyncStrategy):
        clock, sent, state, least, synced = asynchronous_cost(
            strategy, workload.model, network, steps, step_seconds, options.seed, GOOD_UTILIZATION
        )
    else:
        rates, plan = (
            [lr * length.schedule(done) for done in range(steps)],
            length.for_stages(options, workload.shard_sizes),
        )
        dry = dry_run(strategy, workload.model, num_nodes, plan, factory, rates)
        sent, state = dry.bytes_per_node / steps, dry.state_bytes + dry.inbox_bytes
        synced = max(sync_steps(dry.traffic), default=0) / steps
        clock = run_clock(dry.traffic, steps, network, step_seconds, options.seed)
        least = least_bandwidth(dry.traffic, steps, network, step_seconds, GOOD_UTILIZATION, options.seed)
    if whole_rounds:
        sent = sent / synced if synced else math.inf
    pace = clock.seconds / clock.steps
    return Forecast(name, steps, sent, memory + state, pace, clock.utilization, clock.peak_rate, least)


def _state_bytes(optimizer: Optimizer) -> int:
    if hasattr(optimizer, "state_bytes"):
        return int(optimizer.state_bytes())
    counts: dict[nn.Parameter, int] = {}
    for group in optimizer.param_groups:  # Tensors of one shape and role get the same state, so one takes a step.
        kinds = {tensor: (tensor.shape, tensor in getattr(optimizer, "outer", ())) for tensor in group["params"]}
        shapes = collections.Counter(kinds.values())
        group["params"] = list({kind: tensor for tensor, kind in kinds.items()}.values())
        counts |= {tensor: shapes[kinds[tensor]] for tensor in group["params"]}
        group.update(dict.fromkeys(group.keys() & {"fused"}, False))
    # An optimizer that reads values fails, but as a rule only after it has made its state.
    with MetaMode(), contextlib.suppress(RuntimeError):
        for tensor in counts:
            tensor.grad = torch.empty_like(tensor)
        optimizer.step()
    for tensor in counts:
        tensor.grad = None
    return sum(count * tensor_bytes(optimizer.state[tensor]) for tensor, count in counts.items())


def forecast_all(runs: Mapping[str, Options], parameters: int | None) -> tuple[list[Forecast], list[str]]:
    """A strategy that cannot be planned is left out with a note, unless that leaves none."""
    workloads: dict[str, Workload] = {}
    forecasts, premises, problems = [], [], {}
    for name, options in runs.items():
        pricing, num_nodes = Pricing.of(vars(options)), node_count(options)
        network, step_seconds = pricing.links(num_nodes), pricing.step_seconds() or DEFAULT_STEP_SECONDS
        given = {name: value for name, value in vars(options).items() if OPTIONS[name].group is not Update}
        key = repr(sorted((name, id(value) if is_object(name, value) else value) for name, value in given.items()))
        workload = workloads[key] = workloads.get(key) or make_workload(options, num_nodes, parameters)
        try:
            forecasts.append(forecast(name, options, workload, network, step_seconds))
        except BadInputError as error:
            problems[name] = error
            continue
        pace = format_seconds(step_seconds) + ("" if pricing.step_time else " (assumed; set --step-time)")
        premises.append(
            f"For {workload.name} of {workload.parameters:,} parameters on {num_nodes:,} node{'s' * (num_nodes > 1)}, "
            f"over {forecasts[-1].steps:,} steps of {pace} of compute, on {network.description}."
        )
    if not forecasts:
        raise next(iter(problems.values()))
    notes = [*dict.fromkeys(premises), "Memory is that of all of a node's devices, without activations."]
    if any(each.least_bytes_per_second is None for each in forecasts):
        notes.append("Where no bandwidth is enough, latency or slow nodes alone cost too much.")
    return forecasts, [*notes, *(f"{NOT_PLANNED} {label}. {error}" for label, error in problems.items()), _CAVEAT]
