"""Lends the nodes' modules to a callback, and sees to it that a change to them either takes effect or is refused."""

import contextlib
from collections.abc import Callable, Iterator

from farflung._util._compat import own_children, own_parameters
from farflung.engine.engine import Engine
from farflung.engine.guards import address_of, checksum_of_bits
from farflung.engine.snapshot import beside_buffers
from farflung.errors import BadInputError
from farflung.nodes.modules import registered_in
from farflung.nodes.nodes import Nodes


@contextlib.contextmanager
def modules_lent(engine: Engine, step: int, warn: Callable[[str], None]) -> Iterator[None]:
    """Inside it, a callback may change the modules of the engine's nodes."""
    nodes = engine.nodes
    with engine.modules_as_built(), _rows_kept_valid(nodes):
        watched = [] if engine.is_plain_loop else nodes.modules
        snapshots = list(map(beside_buffers, watched))
        registered = list(map(registered_in, watched))
        yield
        changed = [name for snapshot in snapshots for name in snapshot.changed()]
        for before, after in zip(registered, map(registered_in, watched), strict=True):
            changed += [name for name in after if after[name] != before.get(name)]
    if changed:
        # The faster ways run one node's module, or a recording of it, for all nodes.
        reason = f"the callback has changed the part {changed[0]!r} of a node's module"
        engine.take_plain_loop(step, reason)
        warn(f"At step {step:,} {reason}. From now on the nodes run one after another, which is slower.")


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
