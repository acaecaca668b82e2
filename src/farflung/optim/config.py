"""The options of the nodes' optimizer and of its learning rate."""

from torch.optim import Optimizer

from farflung._util.choices import Named
from farflung._util.declarations import Config, Function, Need, option
from farflung._util.validation import (
    CountOrZero,
    NonNegative,
    Positive,
)
from farflung.errors import BadInputError
from farflung.optim.factory import OPTIMIZERS, OptimizerSpec, ParamGroups
from farflung.optim.schedules import SCHEDULES

OPTIMIZER = Need(
    "takes_optimizer",
    "needs an inner optimizer. Leave it out: {strategy} has an update rule of its own.",
)


def _refuse_built_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, Optimizer):
        raise BadInputError(
            "Each node needs its own optimizer, so pass a function that builds one, such as "
            f"functools.partial(torch.optim.{type(optimizer).__name__}, lr=...)."
        )


def _refuse_scheduler_class(schedule: object) -> None:
    if isinstance(schedule, type):
        raise BadInputError("schedule is a function from completed steps to a multiplier, as LambdaLR takes.")


class OptimizerConfig(Config):
    """Each node's optimizer."""

    optimizer: OptimizerSpec | None = option(
        None,
        "each node's optimizer",
        unset="muon for a language model or a named one from scratch, else adamw",
        catalog=OPTIMIZERS,
        check=_refuse_built_optimizer,
        needs=[OPTIMIZER],
    )
    param_groups: ParamGroups | None = option(
        None, "optimizer options by parameter name, such as {'*.bias': {weight_decay: 0}}", needs=[OPTIMIZER]
    )
    clip_norm: Positive | None = option(None, "scale a node's gradient, or DDP's mean, down to at most this norm")


class ScheduleConfig(Config):
    """How the learning rate changes."""

    schedule: Named | Function = option(
        "cosine", "how the rate changes after warm-up", catalog=SCHEDULES, check=_refuse_scheduler_class
    )
    warmup_steps: CountOrZero | None = option(
        None, "steps over which the rate rises", unset="5% of a cosine, linear or wsd schedule, at most 1000; else 0"
    )
    warmup_epochs: NonNegative | None = option(None, "the warm-up in epochs", excludes=["warmup_steps"])
