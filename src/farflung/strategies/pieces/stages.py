"""The stages that many strategies share."""

import math
from collections.abc import Hashable

import torch

from farflung.optim.shampoo.optimizer import Shampoo
from farflung.strategies.base import Stage
from farflung.strategies.context import Context


class Clip(Stage):
    """g ← g · min(1, c / (‖g‖ + 1e-6)) on each node, where c is the run's `clip_norm`, or that over √N."""

    elementwise = True

    def __init__(self, per_root_of_nodes: bool = False) -> None:
        self.per_root_of_nodes = per_root_of_nodes

    def traffic_key(self, ctx: Context) -> Hashable:
        return ()

    def __call__(self, ctx: Context) -> None:
        if ctx.plan.clip_norm is None:
            return
        limit = ctx.plan.clip_norm / (math.sqrt(ctx.num_nodes) if self.per_root_of_nodes else 1)

        def clip(rows: slice) -> None:
            norms = ctx.placement.norms(torch.linalg.vector_norm(ctx.grads[rows], dim=1, keepdim=True))
            ctx.grads[rows].mul_((limit / (norms + 1e-6)).clamp_(max=1))

        ctx.threads.map(clip, ctx.threads.slices(len(ctx.grads)))


class Step(Stage):
    """Each node applies the run's optimizer to its gradient."""

    elementwise = True

    def __call__(self, ctx: Context) -> None:
        ctx.apply_optimizer()


class MeanGradients(Stage):
    """Every node takes the mean gradient, weighted by label counts as one large batch would be."""

    elementwise = True

    def traffic_key(self, ctx: Context) -> Hashable:
        return ()

    def __call__(self, ctx: Context) -> None:
        # Shampoo's roots amplify rounding, so for it the sum must not depend on the layout.
        mean = ctx.comm.ordered_mean if isinstance(ctx.optimizers.first, Shampoo) else ctx.comm.mean
        ctx.set_gradient(mean(ctx.grads, weights=ctx.counts))
