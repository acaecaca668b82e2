"""Any strategy inside the user's own training loop."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from farflung.choices import Named
from farflung.comm.comm import Comm
from farflung.comm.distributed import DistributedTransport
from farflung.comm.torchrun import current_launch, join
from farflung.comm.transport import Transport
from farflung.errors import BadInputError
from farflung.nodes.consensus import Consensus, tensors_of
from farflung.nodes.layout import trainable
from farflung.nodes.nodes import Nodes
from farflung.strategies.base import Strategy
from farflung.strategies.catalog import describe_strategy, make_strategy
from farflung.strategies.context import Context, Plan
from farflung.strategies.pipeline import Pipeline
from farflung.threads import Threads
from farflung.training.options import Options
from farflung.training.preparing.first_model import check_weights
from farflung.training.processes.agreement import model_facts, require_hosts_agree
from farflung.training.processes.devices import choose_backend
from farflung.training.storage.folder import flatten_settings

FORMAT_VERSION = 1


def wrap(
    model: nn.Module,
    optimizer: Optimizer,
    strategy: Strategy | Named = "diloco",
    *,
    clip_norm: float | None = None,
    schedule_steps: int | None = None,
    warmup_steps: int = 0,
    seed: int = 0,
    backend: Literal["gloo", "nccl"] | None = None,
    timeout: float = 600.0,
) -> "StrategyOptimizer":
    """Makes this process one node, and gives an optimizer whose `step()` runs the strategy.

    Under torchrun each process is a node, and all start from process 0's weights. Move the model to its
    device first, and do not wrap it in `DistributedDataParallel`. A strategy with its own update rule takes
    only the learning rate from `optimizer`.

    Args:
        clip_norm: clips at the point where the strategy does, which for DDP is after the mean.
        schedule_steps, warmup_steps: the lengths of your schedule, for the strategies that go by them.
        seed: fixes the strategy's random choices.
    """
    options = Options(
        strategy=strategy,
        clip_norm=clip_norm,
        schedule_steps=schedule_steps,
        warmup_steps=warmup_steps,
        seed=seed,
        backend=backend,
        timeout=timeout,
    )
    plan = Plan(options.seed, options.clip_norm, options.schedule_steps, options.warmup_steps or 0)
    strategy = make_strategy(options.strategy)
    check_weights(model)
    held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    if not held <= set(map(id, model.parameters())):
        raise BadInputError("The optimizer holds tensors that are not the model's parameters. Put them in the model.")

    transport, launch = Transport(), current_launch()
    if launch and launch.size > 1:
        join(launch, options.timeout)
        transport = DistributedTransport(options.timeout)
        first = next(iter(trainable(model).values()))
        facts = flatten_settings({"strategy": describe_strategy(strategy), **vars(plan), "dtype": str(first.dtype)})
        require_hosts_agree(transport, facts | model_facts(model))
        transport.open(
            choose_backend(options.backend, torch.device(first.device.type), launch.local_size), first.device
        )
        for tensor in tensors_of(model).values():
            transport.broadcast(tensor)
    return StrategyOptimizer(model, optimizer, strategy, plan, transport)


class StrategyOptimizer(Optimizer):
    """What `wrap` gives. It shares the wrapped optimizer's parameter groups, so schedulers work on it.

    Attributes:
        node: this process's node id.
        num_nodes: how many there are.
    """

    def __init__(self, model: nn.Module, inner: Optimizer, strategy: Strategy, plan: Plan, transport: Transport):
        super().__init__(inner.param_groups, inner.defaults)
        self.param_groups, self.state = inner.param_groups, inner.state
        self.node, self.num_nodes = transport.rank, transport.size
        threads = Threads()
        self._comm = Comm(transport.size, transport, threads)
        self._nodes = Nodes(model, self._comm.ids, strategy.identical, adopt=True)
        ctx = Context(self._nodes, self._comm, threads, plan, None if strategy.own_update else inner)
        self._pipeline = Pipeline(strategy, ctx)
        self._identity = {"strategy": describe_strategy(strategy), "node": self.node, "num_nodes": self.num_nodes}
        self._steps = 0

    @property
    def syncs(self) -> int:
        return self._comm.ledger.syncs

    @property
    def bytes_sent_per_node(self) -> float:
        return self._comm.ledger.per_node()

    def step(self, closure: Callable[[], Any] | None = None, *, count: float = 1.0) -> Any:
        """Runs the strategy on the model's gradients. Every process must call it equally often.

        Args:
            count: how many labels the gradient is a mean over, where nodes differ in that.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._nodes.check_attached()
        with torch.no_grad():
            self._nodes.collect_grads(0)
        self._nodes.counts.fill_(count)
        self._steps += 1
        self._pipeline.run(self._steps, float(self.param_groups[0]["lr"]))
        return loss

    def consensus(self) -> dict[str, Tensor]:
        """The mean of all nodes' models, as a `state_dict`. Every process must call it."""
        consensus = Consensus(self._nodes, self._comm)
        consensus.load_mean()
        return tensors_of(consensus.model)

    def state_dict(self) -> dict[str, Any]:
        """This node's state, and the strategy's. Save it in each process, beside the model's own.

        It holds the node's weights and buffers too, since `wrap` replaces any that were loaded before it.
        """
        model = self._nodes.modules[0]
        frozen = {name for name, tensor in model.named_parameters(remove_duplicate=False) if not tensor.requires_grad}
        return {
            "format_version": FORMAT_VERSION,
            **self._identity,
            "steps": self._steps,
            "rates": [group["lr"] for group in self.param_groups],
            "model": {name: tensor for name, tensor in tensors_of(model).items() if name not in frozen},
            "shared": self._pipeline.export_shared(),
            "own": self._pipeline.export_row(0),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key, ours in {"format_version": FORMAT_VERSION, **self._identity}.items():
            if state_dict.get(key) != ours:
                raise BadInputError(
                    f"This state has {key} {state_dict.get(key)}, not {ours}. "
                    "Load what this node's wrapped optimizer saved, with the same strategy and node count."
                )
        self._steps = state_dict["steps"]
        self._nodes.modules[0].load_state_dict(state_dict["model"], strict=False)
        self._pipeline.import_shared(state_dict["shared"])
        self._pipeline.import_row(0, state_dict["own"])
        for group, rate in zip(self.param_groups, state_dict["rates"], strict=True):
            group["lr"] = rate
