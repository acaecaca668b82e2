"""Any strategy inside the user's own training loop."""

from typing import Literal

from torch import nn
from torch.optim import Optimizer

from farflung._util.choices import Named
from farflung._util.xla import is_xla
from farflung.comm import torchrun
from farflung.comm.data_parallel import take_over
from farflung.comm.distributed import DistributedTransport
from farflung.config.options import Options
from farflung.errors import BadInputError
from farflung.nodes.modules import tensors_of, trainable
from farflung.optim.factory import require_plain_step
from farflung.runfolder.identity import Scope
from farflung.runfolder.sameness import require_hosts_agree
from farflung.strategies.asynchronous import AsyncStrategy
from farflung.strategies.catalog import make_strategy
from farflung.strategies.cohorts import sampling_of
from farflung.strategies.core import RunSettings, Strategy
from farflung.training import identities
from farflung.training.devices import assign_device
from farflung.training.initial_model import check_weights
from farflung.training.live_optimizer import LiveOptimizer
from farflung.training.membership import require_live_strategy
from farflung.training.process_layout import held_nodes
from farflung.training.strategy_optimizer import StrategyOptimizer, require_no_rival


def wrap(
    model: nn.Module,
    optimizer: Optimizer,
    strategy: Strategy | Named = "diloco",
    *,
    clip_norm: float | None = None,
    schedule_steps: int | None = None,
    warmup_steps: int = 0,
    seed: int = Options.seed,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: float = Options.timeout,
    join: str | None = None,
    node: int | None = None,
    num_nodes: int | None = None,
    bind: str | None = None,
) -> StrategyOptimizer:
    """Makes this process one node, and gives an optimizer whose `step()` runs the strategy.

    Under torchrun each process is a node, and all start from process 0's weights. If `fully_shard` has sharded the
    model, the ranks of its mesh are one node. Move the model to its device first.
    A `DistributedDataParallel` around it no longer averages anything. A strategy with its own update
    rule takes the learning rates from `optimizer`, and the weight decays if its groups differ in those.

    Args:
        clip_norm: clips at the point where the strategy does, which for DDP is after the mean.
        schedule_steps, warmup_steps: the lengths of your schedule, for the strategies that go by them. Without
            `schedule_steps`, a strategy's unset options get values that are safe in a short run.
        seed, backend, timeout: as in `train`. The seed fixes the strategy's random choices.
        join, node, num_nodes, bind: make this process that node of a live run, in place of torchrun. The call
            returns once it has the run's state, so let the loop go by the optimizer's `steps`.
    """
    if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
        raise BadInputError("wrap takes an nn.Module and then an optimizer that is built on its parameters.")
    given = {name: value for name, value in locals().items() if name not in ("model", "optimizer", "node")}
    options = Options(**given, nodes=node)
    if (join is None) != (node is None) or (join is None) != (num_nodes is None) or (bind and not join):
        raise BadInputError("A live run needs join, node and num_nodes. Give all three, or none of them and no bind.")
    # The loop's length is unknown, so a schedule that it outlasts is extended to twice its length, again and again.
    extensions = tuple(options.schedule_steps * 2**times for times in range(1, 41)) if options.schedule_steps else ()
    plan = RunSettings(
        options.seed,
        options.clip_norm,
        options.schedule_steps,
        options.warmup_steps or 0,
        schedule_extensions=extensions,
    )
    as_given = make_strategy(options.strategy)
    strategy = as_given.for_run(options.schedule_steps, num_nodes or 1)  # The optimizer will know the node count.
    if isinstance(strategy, AsyncStrategy):
        raise BadInputError("An asynchronous strategy decides when nodes step, but here your loop does. Use train.")
    if sampling_of(strategy):
        raise BadInputError("participation decides which nodes compute, but here your loop does. Use farflung.train.")
    check_weights(model)
    if any(map(is_xla, model.parameters())):
        raise BadInputError("wrap does not support XLA. Use farflung.train with the device xla.")
    for name in [name for name, each in model.named_parameters() if each.is_meta]:
        raise BadInputError(f"The parameter {name} has no values yet. Call to_empty() and initialize it before wrap.")
    if sharded := _is_sharded(model):
        from farflung.training.sharded_optimizer import ShardedOptimizer, check_sharded

        check_sharded(model, optimizer, strategy)
    require_plain_step(optimizer)
    require_no_rival(model, optimizer)
    held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    if not held <= set(map(id, model.parameters())):
        fix = "Build the optimizer after fully_shard" if sharded else "Put them in the model"
        raise BadInputError(f"The optimizer holds tensors that are not the model's parameters. {fix}.")

    first = next(iter(trainable(model).values()))
    if join:
        if sharded or backend:
            raise BadInputError("A live run's node is one process. Leave out fully_shard and backend, or join.")
        require_live_strategy(strategy)
        live = LiveOptimizer(model, optimizer, as_given, plan, options, held_nodes(options.nodes, options.num_nodes))
        live.open(identities.for_live_wrap(model, strategy, plan, optimizer, options.num_nodes).compared(Scope.LIVE))
        return live
    transport = torchrun.join(launch := torchrun.current_launch(), options.timeout)
    if launch and isinstance(transport, DistributedTransport):
        require_hosts_agree(transport, identities.for_wrap(model, strategy, plan))
        transport.open(assign_device(first.device, options.backend, transport, launch).backend, first.device)
    if sharded:
        return ShardedOptimizer(model, optimizer, as_given, plan, transport)
    for tensor in tensors_of(model).values():
        transport.broadcast(tensor)
    wrapped = StrategyOptimizer(model, optimizer, as_given, plan, transport)
    if transport.size > 1:
        take_over(model, wrapped)
    return wrapped


def _is_sharded(model: nn.Module) -> bool:
    """By name, since these classes take a second to import."""
    kinds = {type(each) for each in (*model.modules(), *model.parameters())}
    return any(
        base.__name__ in ("DTensor", "FSDPModule", "FullyShardedDataParallel")
        for kind in kinds
        for base in kind.__mro__
    )
