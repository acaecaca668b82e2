"""What the stages and the optimizer of a run declare, and what follows from that for its sharded weights."""

from torch import nn
from torch.optim import Optimizer

from farflung.errors import BadInputError
from farflung.nodes.modules import trainable
from farflung.nodes.parts import Parts
from farflung.optim.factory import is_elementwise, is_tensorwise
from farflung.placement.layers import parts_of
from farflung.placement.mesh import Mesh
from farflung.strategies.catalog import describe_strategy
from farflung.strategies.core import Stage, Strategy
from farflung.strategies.state import name_of

_ONLY_A_PART = "each device has only a part of the weights, and a norm or a choice over that is not the node's"


def parts_for(model: nn.Module, mesh: Mesh, strategy: Strategy, optimizer: Optimizer | None) -> Parts:
    """Cuts every tensor evenly if all that touches it is elementwise. Otherwise each device owns some tensors whole."""
    require_declared_stages(strategy)
    if optimizer and not is_tensorwise(optimizer):
        raise BadInputError(
            f"The optimizer {type(optimizer).__name__} may look across tensors, but with sharded weights "
            f"{_ONLY_A_PART}. If it treats each tensor alone, give its class the attribute tensorwise = True. "
            "Otherwise use the sharding batch or spatial."
        )
    stages_are_elementwise = all(getattr(stage, "elementwise", False) for stage in strategy.stages())
    is_even = stages_are_elementwise and (optimizer is None or is_elementwise(optimizer))
    parts = parts_of(model, mesh, whole_tensors=not is_even)
    names = [name for name in trainable(model) if name in parts.shapes]
    if not all(any(parts.runs(name)[device] for name in names) for device in range(mesh.devices)):
        raise too_small(mesh.devices)
    return parts


def require_declared_stages(strategy: Strategy) -> None:
    """Refuses a stage that does not say that it can do without the whole row."""
    for stage in strategy.stages():
        if not (isinstance(stage, Stage) and (stage.elementwise or stage.tensorwise or stage.works_on_shards)):
            raise BadInputError(
                f"With these options, the stage {name_of(stage)} of {describe_strategy(strategy)['name']} may look "
                f"across tensors, but with sharded weights {_ONLY_A_PART}. If the stage, or the rule or optimizer "
                "that you gave it, treats each tensor alone, give that class the attribute tensorwise = True. "
                "Otherwise keep the weights whole."
            )


def too_small(devices: int) -> BadInputError:
    return BadInputError(f"The model is too small to give {devices} devices a part each. Use fewer.")
