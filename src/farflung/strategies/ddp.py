from collections.abc import Hashable

from farflung.errors import BadInputError
from farflung.optim.shampoo.optimizer import Shampoo
from farflung.strategies.base import Stage, Strategy
from farflung.strategies.context import Context
from farflung.strategies.pieces.dealt_shampoo import DealtShampoo, GatherDtype, Gathered
from farflung.strategies.pieces.stages import Clip, MeanGradients
from farflung.validation import Count


class DDP(Strategy):
    """Synchronous data parallelism: average the gradients in every step.

    This is what one device would do with all the nodes' samples, and the baseline for traffic. With
    Shampoo or SOAP, the nodes of a group share out the preconditioner.

    Li et al. 2020, "PyTorch Distributed", arXiv:2006.15704.

    Args:
        shampoo_group_size: how many consecutive nodes share one preconditioner (default: all).
        shampoo_gather: whether they gather updates (the default) or parameters.
        shampoo_gather_dtype: the type that those travel in (default: the parameters').
    """

    identical = True

    shampoo_group_size: Count | None = None
    shampoo_gather: Gathered | None = None
    shampoo_gather_dtype: GatherDtype | None = None

    def stages(self) -> list[Stage]:
        return [MeanGradients(), Clip(), SharedStep(self)]


class SharedStep(Stage):
    """The optimizer's step, with the work dealt out among the nodes if it is Shampoo's."""

    elementwise = True

    def __init__(self, options: DDP) -> None:
        self.options = options

    def start(self, ctx: Context) -> None:
        options, optimizer = self.options, ctx.optimizers.first
        self.per_node.shampoo = None
        if isinstance(optimizer, Shampoo):
            group_size, gathered = options.shampoo_group_size or ctx.num_nodes, options.shampoo_gather or "updates"
            self.per_node.shampoo = DealtShampoo(ctx, optimizer, group_size, gathered, options.shampoo_gather_dtype)
        elif options.shampoo_group_size or options.shampoo_gather or options.shampoo_gather_dtype:
            raise BadInputError(
                "The strategy's shampoo options need the optimizer shampoo or soap. Choose one of them."
            )

    def traffic_key(self, ctx: Context) -> Hashable:
        return ()

    def __call__(self, ctx: Context) -> None:
        if self.per_node.shampoo:
            self.per_node.shampoo.step(ctx)
        else:
            ctx.apply_optimizer()
