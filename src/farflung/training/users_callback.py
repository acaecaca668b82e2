"""Hands each step to the user's callback, and makes the run follow what that has done."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from farflung._util._compat import own_children, own_parameters
from farflung._util.randomness import preserved_globals
from farflung.comm.roll_call import all_arrive
from farflung.comm.world import World
from farflung.engine.engine import Engine
from farflung.engine.guards import address_of, checksum_of_bits
from farflung.engine.snapshot import beside_buffers
from farflung.errors import BadInputError
from farflung.monitoring.callbacks import Callback, StepReport
from farflung.monitoring.metrics import MetricsLog
from farflung.monitoring.observer import Observer
from farflung.monitoring.step_info import Requests, StepInfo
from farflung.nodes.consensus import Consensus, ModelState
from farflung.nodes.modules import registered_in, tensors_of
from farflung.nodes.nodes import Nodes
from farflung.training.job import Job
from farflung.training.length import RunLength
from farflung.training.replica import Replica

_ROLL_CALLS = itertools.count()  # A script may make several runs, and each roll call needs a name of its own.


@dataclasses.dataclass
class UsersCallback(Callback):
    """Calls the user's function after each step, until that fails."""

    job: Job
    length: RunLength
    world: World
    observer: Observer
    replica: Replica
    engine: Engine
    metrics: MetricsLog
    load_consensus: Callable[[], Consensus]
    has_failed: bool = False
    has_lent_modules: bool = False

    def looks_at(self, step: int) -> bool:
        return True

    def after_step(self, report: StepReport) -> None:
        if report.lr is None:
            return
        nodes = self.replica.nodes
        with nodes.placement.lending(functools.partial(_weights_of, nodes)) as read:
            if self.has_failed:
                return
            try:
                self._follow(self._call(report, report.lr, read), report)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self.has_failed = True
                report.failure = error

    def _call(self, report: StepReport, lr: float, read: Callable[[int], dict[str, Tensor]]) -> Requests:
        nodes = self.replica.nodes
        losses = dict(zip(nodes.ids, nodes.losses.tolist(), strict=True))
        requests = Requests()
        with contextlib.ExitStack() as exits:
            exits.callback(setattr, requests, "is_closed", True)
            if self.job.optimizer:
                next_rates = functools.partial(self._rates_after, report.step)
                exits.enter_context(self.replica.ctx.optimizers.following_changes(self.job.optimizer.made, next_rates))
            access = LocalAccess(self, report.step, read, exits)
            if self.has_lent_modules:  # The callback may have kept them.
                access.modules()
            self.observer.stepped(StepInfo(report.step, lr, losses, copy.deepcopy(report.validation), access, requests))
        return requests

    def _rates_after(self, step: int) -> list[float]:
        """Gives the schedule's rates for the next step, or for its own last one."""
        multiplier = self.length.schedule(min(step, self.length.whole_steps - 1))
        return [rate * multiplier for rate in self.replica.ctx.optimizers.base_rates]

    def _follow(self, requests: Requests, report: StepReport) -> None:
        if requests.stops and self.job.options.join:
            raise BadInputError(
                "info.stop() cannot end a live run, since the other hosts would go on. To make this host save and "
                "leave, raise KeyboardInterrupt."
            )
        for name in requests.metrics.keys() & self.replica.nodes.metrics.keys():
            raise BadInputError(f"info.log got the name {name!r}, which the loss gives to a metric too. Rename one.")
        self.metrics.add_to_next_row(requests.metrics)
        report.wants_end = requests.stops
        # A row takes all processes, and under torchrun each has a callback of its own.
        report.wants_row = bool(requests.metrics) and not self.world.launch

    @contextlib.contextmanager
    def lending_modules(self, step: int) -> Iterator[None]:
        """Inside it, the callback may change the nodes' modules."""
        self.has_lent_modules = True
        nodes = self.replica.nodes
        with self.engine.modules_as_built(), _rows_kept_valid(nodes):
            watched = [] if self.engine.is_plain_loop else nodes.modules
            snapshots = list(map(beside_buffers, watched))
            registered = list(map(registered_in, watched))
            yield
            changed = [name for snapshot in snapshots for name in snapshot.changed()]
            for before, after in zip(registered, map(registered_in, watched), strict=True):
                changed += [name for name in after if after[name] != before.get(name)]
        if changed:
            # The faster ways run one node's module, or a recording of it, for all nodes.
            self.engine.take_plain_loop(step, f"the callback has changed the part {changed[0]!r}")
            self.observer.warn(
                f"At step {step:,} the callback has changed the part {changed[0]!r} of a node's module. From now on "
                "the nodes run one after another, which is slower."
            )


class LocalAccess:
    """The nodes of this process, for one call of the callback. What it lends comes back when `exits` closes."""

    def __init__(
        self, owner: UsersCallback, step: int, read: Callable[[int], dict[str, Tensor]], exits: contextlib.ExitStack
    ) -> None:
        self._owner = owner
        self._step = step
        self._read = read
        self._exits = exits
        self._has_lent_modules = False

    def weights(self, node: int) -> dict[str, Tensor]:
        return self._read(node)

    def consensus(self) -> nn.Module:
        state = self.consensus_state(wanted=True)
        return state.loaded_into_a_copy_of(self._owner.job.model)

    def consensus_state(self, wanted: bool) -> ModelState:
        """Every process must call this. A sharded node's devices join their parts only where they are `wanted`."""
        self._require_all_processes()
        self._owner.replica.nodes.take_narrow()
        with preserved_globals(self._owner.world.device):
            return self._owner.load_consensus().on_cpu(wanted)

    def modules(self) -> list[nn.Module]:
        if not self._has_lent_modules:
            self._has_lent_modules = True
            self._exits.enter_context(self._owner.lending_modules(self._step))
        return list(self._owner.replica.nodes.modules)

    def _require_all_processes(self) -> None:
        world = self._owner.world
        if not world.launch or world.transport.size == 1:
            return
        name = f"consensus/{next(_ROLL_CALLS)}/{self._step}"
        if not all_arrive(name, self._owner.job.options.timeout / 2):
            raise BadInputError(
                f"Only some processes called info.consensus() at step {self._step:,}. Call it in all of them, and "
                "then use the result where you need it."
            )


@contextlib.contextmanager
def _rows_kept_valid(nodes: Nodes) -> Iterator[None]:
    """Takes changed weights into the rows. Takes back, and refuses, a change that the rows cannot follow."""
    parameters = [each for module in nodes.modules for each in module.named_parameters()]
    flags = [parameter.requires_grad for _, parameter in parameters]
    memories = [parameter.data for _, parameter in parameters]
    shared = {
        name: (parameter, checksum_of_bits(parameter))
        for name, parameter in nodes.modules[0].named_parameters()
        if (nodes.identical or not parameter.requires_grad) and len(nodes.modules) > 1
    }
    registries = [
        own(layer) for module in nodes.modules for layer in module.modules() for own in (own_parameters, own_children)
    ]
    contents = list(map(dict, registries))
    shared_row = nodes.params.clone() if shared and nodes.identical else None
    problems = []
    try:
        yield
    finally:
        now = [each for module in nodes.modules for each in module.named_parameters()]
        if [(name, id(each)) for name, each in now] != [(name, id(each)) for name, each in parameters]:
            for registry, content in zip(registries, contents, strict=True):
                registry.clear()
                registry.update(content)
            problems.append("which parameters the model has. Change their values in place, as with a mask for pruning")
        for (name, parameter), flag, memory in zip(parameters, flags, memories, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
                problems.append(f"requires_grad of {name}. Use detach() in the model instead, or farflung.wrap")
            if address_of(parameter) != address_of(memory):
                parameter.data = memory
                problems.append(f"the storage of {name}. Change it in place, not by assigning .data or calling .to()")
            parameter.grad = None  # A backward pass of the callback's would add to the next step's gradient.
        for name, (parameter, checksum) in shared.items():
            if checksum_of_bits(parameter) != checksum:
                problems.append(
                    f"{name}, of which all nodes share one copy. Change it in the optimizer's step, or make it a buffer"
                )
        if problems and shared_row is not None:
            nodes.params.copy_(shared_row)
            nodes.round_narrow()
        nodes.take_narrow()
    if problems:
        raise BadInputError(f"The nodes cannot follow the callback's change to {problems[0]}.")


def _weights_of(nodes: Nodes, node: int) -> dict[str, Tensor]:
    module = nodes.modules[nodes.ids.index(node)]
    return {name: value.to("cpu", copy=True) for name, value in tensors_of(module).items()}
