"""What a strategy would cost, without training."""

import collections
import contextlib
import dataclasses

import torch
from torch import nn

from farflung.errors import BadInputError
from farflung.network.clock import least_bandwidth, run_clock
from farflung.network.links import Network
from farflung.nodes.layout import trainable
from farflung.optim.recipe import OptimizerRecipe, peak_rate
from farflung.optim.shampoo.optimizer import Shampoo
from farflung.report.hollow import Hollow
from farflung.report.rehearsal import rehearse
from farflung.report.subject import Subject
from farflung.strategies.catalog import make_strategy
from farflung.strategies.ddp import DDP
from farflung.training.course import plan_course
from farflung.training.options import Options
from farflung.training.preparing.job import check_outages, optimizer_recipe, with_node_batch_size
from farflung.training.preparing.memory import tensor_bytes

GOOD_UTILIZATION = 0.9
MOST_STEPS = 1_000_000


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


def forecast(name: str, options: Options, subject: Subject, network: Network, step_seconds: float) -> Forecast:
    num_nodes, strategy = len(network.sites), make_strategy(options.strategy)
    options = with_node_batch_size(options, num_nodes)
    check_outages(options, num_nodes)
    course, recipe = plan_course(options, subject.shard_sizes, {}), optimizer_recipe(options, strategy)
    if (steps := course.max_steps) > MOST_STEPS:
        raise BadInputError(f"A plan covers at most {MOST_STEPS:,} steps. Lower max_steps; its figures are per step.")
    lr, optimizer_bytes, dealt = strategy.default_lr if options.lr is None else options.lr, 0, False
    if recipe:
        lr, optimizer_bytes, dealt = _optimizer(recipe, subject.model)
    if dealt and isinstance(strategy, DDP):
        optimizer_bytes //= strategy.shampoo_group_size or num_nodes
    rates = [lr * course.schedule(done) for done in range(steps)]
    rehearsal = rehearse(strategy, subject.model, num_nodes, course.plan(options, subject.shard_sizes), recipe, rates)
    weights = tensor_bytes([*subject.model.parameters(), *subject.model.buffers()])
    memory = weights + tensor_bytes(trainable(subject.model)) + optimizer_bytes
    clock = run_clock(rehearsal.traffic, steps, network, step_seconds)
    return Forecast(
        name,
        steps,
        rehearsal.bytes_per_node / steps,
        memory + rehearsal.state_bytes + rehearsal.inbox_bytes,
        clock.seconds / steps,
        clock.utilization,
        clock.peak_rate,
        least_bandwidth(rehearsal.traffic, steps, network, step_seconds, GOOD_UTILIZATION),
    )


def _optimizer(recipe: OptimizerRecipe, model: nn.Module) -> tuple[float, int, bool]:
    """Its learning rate, the size of its state, and whether DDP deals that out."""
    named = trainable(model)
    optimizer = recipe.build(list(named.values()), list(named))
    lr = peak_rate(optimizer)
    if isinstance(optimizer, Shampoo):
        return lr, optimizer.state_bytes(), True
    counts: dict[nn.Parameter, int] = {}
    for group in optimizer.param_groups:  # Tensors of one shape get the same state, so one of them takes a step.
        shapes = collections.Counter(tensor.shape for tensor in group["params"])
        group["params"] = list({tensor.shape: tensor for tensor in group["params"]}.values())
        counts |= {tensor: shapes[tensor.shape] for tensor in group["params"]}
        group.update(dict.fromkeys(group.keys() & {"fused"}, False))
    # An optimizer that reads values fails, but as a rule only after it has made its state.
    with Hollow(), contextlib.suppress(RuntimeError):
        for tensor in counts:
            tensor.grad = torch.empty_like(tensor)
        optimizer.step()
    model.zero_grad()
    return lr, sum(count * tensor_bytes(optimizer.state[tensor]) for tensor, count in counts.items()), False
