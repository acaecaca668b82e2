"""What an asynchronous run cannot do, and whose buffers count."""

from collections.abc import Mapping

from torch.optim import Optimizer

from farflung.config.options import Options
from farflung.errors import BadInputError
from farflung.network.descriptions import PRICING_OPTIONS, Pricing
from farflung.nodes.optimizers import has_modes

SETTLED_AGE = 100


def settled(ages: Mapping[int, int]) -> list[int]:
    """Of nodes with so many steps since their start, those whose running statistics have left their first values."""
    least = min(SETTLED_AGE, max(ages.values(), default=0) / 2)
    return [node for node, age in ages.items() if age >= least]


def check_asynchronous(options: Options, pricing: Pricing, optimizer: Optimizer | None) -> None:
    if optimizer and has_modes(optimizer):
        raise BadInputError(
            f"{type(optimizer).__name__} has other weights for evaluation than for training, and a server would get "
            "only the latter. Choose another optimizer, or a strategy in lock step."
        )
    if not (options.join or options.replay):
        return
    for name in [name for name in PRICING_OPTIONS if getattr(pricing, name) is not None]:
        raise BadInputError(f"Real hosts set the pace of this run, so {name} would have no effect. Leave it out.")
