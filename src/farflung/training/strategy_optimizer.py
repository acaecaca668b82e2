"""The optimizer that `wrap` gives."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from farflung._util._compat import ToldOfOverflows
from farflung._util.threads import Threads
from farflung._util.trees import onto
from farflung.comm.comm import Comm
from farflung.comm.transport import Transport
from farflung.errors import BadInputError, RunFailedError, require_format
from farflung.nodes.consensus import Consensus
from farflung.nodes.modules import tensors_of, trainable
from farflung.nodes.nodes import Nodes
from farflung.nodes.optimizers import AdoptedOptimizer
from farflung.nodes.placement import Placement
from farflung.runfolder.identity import RunIdentity
from farflung.runfolder.migrations import state as migrations
from farflung.runfolder.sameness import require_hosts_agree
from farflung.strategies.catalog import default_options, describe_strategy
from farflung.strategies.core import SHORT_RUN, Context, RunSettings, Strategy
from farflung.strategies.growing import Growth
from farflung.strategies.pipeline import Pipeline

FORMAT_VERSION = 3
_IN_USE: weakref.WeakSet["StrategyOptimizer"] = weakref.WeakSet()
_MAY_STEP: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_TWO_OPTIMIZERS = (
    "Two wrapped optimizers cannot share a model's tensors. Give one optimizer a parameter group for each part, "
    "or wrap each part of the model with its own optimizer."
)


def require_no_rival(model: nn.Module, optimizer: Optimizer) -> None:
    """Wrapping a model again is fine, and retires the earlier optimizer. Two that divide it among them are not."""
    for rival in _sharing(model):
        if not rival._steps and _held_by(rival).isdisjoint(_held_by(optimizer)):
            raise BadInputError(_TWO_OPTIMIZERS)


def _sharing(model: nn.Module) -> list["StrategyOptimizer"]:
    ours = set(map(id, trainable(model).values()))
    return [other for other in _IN_USE if not ours.isdisjoint(map(id, other._trained()))]


def _refuse_own_step(inner: Optimizer, *call: object) -> None:
    """Lets only a strategy step the optimizer that was given to `wrap`, even if the result of `wrap` was dropped."""
    if inner not in _MAY_STEP:
        raise BadInputError(
            "This optimizer was given to wrap, so its own step() would run no strategy and the nodes would never "
            "sync. Call step() on the optimizer that wrap returned. To train one node alone, build a new optimizer."
        )


def _switch_mode(wrapped: Callable[[], Any], mode: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls `train` or `eval` of the inner optimizer, which may change the weights as its step does."""
    outer = wrapped()
    with outer._nodes.updating():
        return getattr(outer._inner, mode)(*arguments, **keywords)


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}


class StrategyOptimizer(ToldOfOverflows, Optimizer):
    """What `wrap` gives. It shares the wrapped optimizer's parameter groups, so schedulers work on it.

    Attributes:
        node, num_nodes: this process's node id, and how many nodes there are.
        steps: the steps taken so far. In a live run, it jumps to the others' when this host is healed.
        syncs, bytes_sent_per_node: the totals in the ledger so far.
        curves: what the strategy's stages logged in the last step.
    """

    def __init__(self, model: nn.Module, inner: Optimizer, strategy: Strategy, plan: RunSettings, transport: Transport):
        super().__init__(inner.param_groups, inner.defaults)
        self.param_groups, self.state = inner.param_groups, inner.state
        self._model, self._inner, self._plan = model, inner, plan
        self._transport = transport
        self._comm = self._make_comm()
        self.node, self.num_nodes = self._comm.ids[0], self._comm.num_nodes
        self._strategy_as_given = strategy
        self._strategy = strategy.for_run(plan.schedule_steps, self.num_nodes)
        self._identity: dict[str, Any] = {"node": self.node, "num_nodes": self.num_nodes}
        self._steps = 0
        _IN_USE.difference_update(_sharing(self._users_model()))
        self._build(())
        _IN_USE.add(self)
        inner.register_step_pre_hook(_refuse_own_step)
        for mode in ("train", "eval"):
            if hasattr(inner, mode):
                vars(self)[mode] = functools.partial(_switch_mode, weakref.ref(self), mode)

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def syncs(self) -> int:
        return self._comm.ledger.syncs

    @property
    def bytes_sent_per_node(self) -> float:
        return self._comm.ledger.per_node()

    @property
    def curves(self) -> dict[str, float]:
        return {name: float(value.mean()) for name, value in self._pipeline.ctx.curves}

    def step(self, closure: Callable[[], Any] | None = None, *, count: float = 1.0) -> Any:
        """Runs the strategy on the model's gradients. Every process must call it equally often.

        Args:
            count: how many labels the gradient is a mean over, where nodes differ in that.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        self._follow_the_model()
        if thawed := [name for name in trainable(self._model) if name not in self._nodes.layout.names]:
            facts = {"the parameters that were thawed": thawed, "the step": self._steps}
            require_hosts_agree(self._transport, RunIdentity(facts=facts))
            self._grow(thawed)
        nodes, ctx, lr = self._nodes, self._pipeline.ctx, float(self.param_groups[0]["lr"])
        with torch.no_grad():
            nodes.collect_grads(0)
        nodes.counts.fill_(count)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            nodes.grads *= scale.double().reciprocal().to(nodes.grads)
        if getattr(self, "found_inf", None):  # This node has no gradient, but the others count on its messages.
            nodes.grads[:], nodes.has_grad[:], nodes.counts[:] = 0, False, 0
        ctx.rules = self._rules_of_groups() if self._strategy.own_update else None
        self._steps += 1
        # A strategy may first ask for the groups in a later step, so only a move without them is a fault.
        before = nodes.params.clone() if ctx.rules and not ctx.groups_read else None
        _MAY_STEP.add(self._inner)
        try:
            self._run_strategy(lr)
        finally:
            _MAY_STEP.discard(self._inner)
        if before is not None and not ctx.groups_read and not torch.equal(before, nodes.params):
            raise BadInputError(
                f"{type(self._strategy).__name__} would give all parameter groups the first one's rate and ignore "
                "their weight decays. Make its stages go by ctx.groups() and not by ctx.lr, or give the optimizer "
                "one group that holds every trainable parameter."
            )
        return loss

    def consensus(self) -> dict[str, Tensor]:
        """The mean of all nodes' models, as a `state_dict`. Every process must call it."""
        self._follow_the_model()
        consensus = Consensus(self._nodes, self._comm)
        consensus.load_mean()
        return dict(consensus.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """This node's state, and the strategy's. Save it in each process, beside the model's own.

        It holds the node's weights and buffers too, since `wrap` replaces any that were loaded before it.
        """
        self._follow_the_model()
        trained, named = set(map(id, self._nodes.parameters[0])), self._model.named_parameters(remove_duplicate=False)
        frozen = {name for name, tensor in named if id(tensor) not in trained}
        model = {name: tensor for name, tensor in tensors_of(self._model).items() if name not in frozen}
        return {
            "format_version": FORMAT_VERSION,
            "strategy": describe_strategy(self._strategy),
            **self._identity,
            "steps": self._steps,
            "rates": [group["lr"] for group in self.param_groups],
            "trained": self._nodes.layout.names,
            "model": model | self._nodes.export_weights(0, wanted=True),  # With the digits that 16 bits cut off.
            "shared": self._pipeline.export_shared(),
            "own": self._pipeline.export_row(0),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes up what `state_dict` gave on this node, with the node's weights."""
        strategy = self._strategy
        if isinstance(state_dict.get("strategy"), dict):
            require_format("This state", state_dict.get("format_version"), FORMAT_VERSION)
            state_dict = migrations.wrapped_upgraded(state_dict)
            strategy = self._strategy_for(state_dict["strategy"])
            state_dict = state_dict | {"strategy": default_options(strategy) | state_dict["strategy"]}
        for key, ours in ({"shard": None, "strategy": describe_strategy(strategy)} | self._identity).items():
            if state_dict.get(key) != ours:
                raise BadInputError(
                    f"This state has {key} {state_dict.get(key)}, not {ours}. "
                    "Load what this process's wrapped optimizer saved, with the same strategy and layout."
                )
        if len(state_dict["rates"]) != len(self.param_groups):
            raise BadInputError(
                f"This state has {len(state_dict['rates'])} parameter groups, not {len(self.param_groups)}. "
                "Add the groups that were added during training, and then load it."
            )
        self._follow_the_model()
        trained = list(state_dict["trained"] or self._nodes.layout.names)
        for name in sorted({*trained} - dict(self._model.named_parameters()).keys()):
            raise BadInputError(f"This state has a parameter {name}, and the model has none. Build the same model.")
        if trained != self._nodes.layout.names or strategy != self._strategy:
            self._strategy = strategy
            self._build(trained)
        self._steps = state_dict["steps"]
        self._model.load_state_dict(state_dict["model"], strict=False)
        self._nodes.import_weights(0, {name: state_dict["model"][name] for name in trained})
        self._pipeline.import_shared(self._tree_in(state_dict, "shared", "shared"))
        self._pipeline.import_row(0, self._tree_in(state_dict, "own", "per_node"))
        self._pipeline.start_added_stages(warnings.warn)
        for group, rate in zip(self.param_groups, state_dict["rates"], strict=True):
            group["lr"] = rate

    def _strategy_for(self, saved: dict[str, Any]) -> Strategy:
        """The strategy, with the saved values for the options that the user has left to farflung."""
        given = self._strategy_as_given
        unset = [name for name in given.defaults_for(SHORT_RUN, self.num_nodes) if getattr(given, name) is None]
        taken = dataclasses.replace(given, **{name: saved.get(name) for name in unset}) if unset else given
        return taken.for_run(self._plan.schedule_steps, self.num_nodes)

    def _tree_in(self, state_dict: dict[str, Any], key: str, kind: migrations.Kind) -> dict[str, Any]:
        tree = onto(self._nodes.params.device, state_dict[key])
        return migrations.upgraded(tree, state_dict["format_version"], kind, self._pipeline, self._nodes.layout.size)

    def _make_comm(self) -> Comm:
        return Comm(self._transport.size, self._transport, Threads(), self._placement(()).total_bytes)

    def _run_strategy(self, lr: float) -> None:
        self._pipeline.run(self._steps, lr)

    def _build(self, names: Collection[str]) -> None:
        """Lays these parameters out in a row, or else the trainable ones, and starts the strategy on it."""
        identical, placement = self._strategy.identical, self._placement(names)
        nodes = self._nodes = Nodes(self._model, self._comm.ids, identical, True, placement, names)
        self._views = [parameter.data for parameter in nodes.parameters[0]]
        inner = None if self._strategy.own_update else self._inner
        self._pipeline = Pipeline(self._strategy, Context(nodes, self._comm, Threads(), self._plan, inner, self._adopt))

    def _placement(self, names: Collection[str]) -> Placement:
        return Placement(self._model, names)

    def _adopt(self, optimizer: Optimizer, nodes: Nodes, grads: Tensor) -> AdoptedOptimizer:
        return AdoptedOptimizer(optimizer, nodes, grads)

    def _trained(self) -> list[nn.Parameter]:
        """The user's own parameters that have a place in the row."""
        return self._nodes.parameters[0]

    def _users_model(self) -> nn.Module:
        return self._model

    def _grow(self, thawed: list[str]) -> None:
        layout, shared, own = self._nodes.layout, self._pipeline.export_shared(), self._pipeline.export_row(0)
        weights = self._nodes.export_weights(0, wanted=True)
        self._build([*layout.names, *thawed])
        self._nodes.import_weights(0, weights)
        growth, pipeline = Growth(layout, self._nodes.layout), self._pipeline
        pipeline.import_shared(growth.of_stages(shared, pipeline.export_shared()))
        pipeline.import_row(0, growth.of_stages(own, pipeline.export_row(0)))
        pipeline.start_added_stages(warnings.warn)
        for stage in sorted(growth.lost):
            warnings.warn(f"{thawed[0]} was thawed, so a part of the state of {stage} starts afresh.", stacklevel=3)

    @torch.no_grad()
    def _follow_the_model(self) -> None:
        """`.to()` and assigning `.data` cut a parameter loose from the row. Its values are taken over."""
        if self not in _IN_USE:
            raise BadInputError(f"This optimizer's model was wrapped again. {_TWO_OPTIMIZERS}")
        current = dict(self._model.named_parameters())
        for name, parameter, view in zip(self._nodes.layout.names, self._nodes.parameters[0], self._views, strict=True):
            alike = (parameter.shape, parameter.dtype, parameter.device) == (view.shape, view.dtype, view.device)
            if current.get(name) is not parameter or not alike:
                raise RunFailedError(
                    f"The parameter {name} was replaced, or got another shape, type or device, after wrap. "
                    "Move and cast the model first, and then wrap it."
                )
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter)
        self._nodes.take_narrow()

    def _rules_of_groups(self) -> list[tuple[float, float | None]] | None:
        """Each tensor's rate and weight decay, if they differ. One that the optimizer does not hold stands still."""
        decays = len({group.get("weight_decay") for group in self.param_groups}) > 1
        rules = {
            id(tensor): (float(group["lr"]), group.get("weight_decay") if decays else None)
            for group in self.param_groups
            for tensor in group["params"]
        }
        found = [rules.get(id(tensor), (0.0, None)) for tensor in self._trained()]
        return None if set(found) == {(float(self.param_groups[0]["lr"]), None)} else found
