"""The stages that end a round of local steps."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from farflung.errors import BadInputError
from farflung.optim.recipe import OptimizerRecipe
from farflung.strategies.base import Stage
from farflung.strategies.context import Context
from farflung.strategies.pieces.outer import OuterOptimizer
from farflung.strategies.pieces.quantizers import Compression
from farflung.strategies.pieces.reduction import start_mean
from farflung.strategies.pieces.rounds import Rounds


def averaging(rounds: Rounds, compress: Compression | None, weighted: bool = False) -> Stage:
    """θ_i ← mean(θ_i). Weights compress badly, so what is compressed is their change since the last mean."""
    if compress is None:
        return Average(rounds, weighted=weighted)
    return OuterUpdate(rounds, OptimizerRecipe("sgd", lr=1.0, default_lr=1.0), compress, weighted)


class Average(Stage):
    """θ_i ← the mean over the nodes that are present, or over those in the node's island."""

    elementwise = True

    def __init__(self, rounds: Rounds, island_size: int | None = None, weighted: bool = False) -> None:
        self.rounds, self.island_size, self.weighted = rounds, island_size, weighted

    def start(self, ctx: Context) -> None:
        self.sizes = _shard_sizes(ctx) if self.weighted else None

    def traffic_key(self, ctx: Context) -> Hashable:
        return None if self.island_size or ctx.plan.outages else bool(self.rounds.ended(ctx))

    def __call__(self, ctx: Context) -> None:
        if not (number := self.rounds.ended(ctx)):
            return
        groups = [present] if (present := ctx.present(number)) else []
        if self.island_size and present:
            order = torch.randperm(len(present), generator=ctx.generator("islands", number))
            groups = [island.tolist() for island in torch.tensor(present)[order].split(self.island_size)]
        if self.sizes is not None:
            _weigh(ctx, ctx.params, groups, self.sizes)
        average_(ctx, ctx.params, groups)


def average_(ctx: Context, rows: Tensor, groups: list[list[int]]) -> None:
    if len(groups) == 1 and len(groups[0]) == ctx.num_nodes:
        rows.copy_(ctx.comm.mean(rows))
    else:
        ctx.comm.mean_within_(rows, groups)


class OuterUpdate(Stage):
    """Δ = mean(φ - θ_i);  φ ← an outer step on φ with gradient Δ;  θ_i ← φ, for the nodes that are present."""

    def __init__(self, rounds: Rounds, recipe: OptimizerRecipe, compress: Compression | None, weighted: bool = False):
        self.rounds, self.recipe, self.compress, self.weighted = rounds, recipe, compress, weighted
        self.elementwise = recipe.elementwise and not compress

    def start(self, ctx: Context) -> None:
        self.sizes = _shard_sizes(ctx) if self.weighted else None
        self.shared.anchor = ctx.params[0].clone()
        self.shared.optimizer = OuterOptimizer(self.recipe, self.shared.anchor, ctx.layout)
        self.shared.behind = []
        self.per_node.error = torch.zeros_like(ctx.params) if self.compress else None

    def traffic_key(self, ctx: Context) -> Hashable:
        return None if ctx.plan.outages else bool(self.rounds.ended(ctx))

    def __call__(self, ctx: Context) -> None:
        if not (number := self.rounds.ended(ctx)) or not (present := ctx.present(number)):
            return
        shared, error = self.shared, self.per_node.error
        ctx.comm.catch_up(len({*present} & {*shared.behind}), [shared.anchor, *shared.optimizer.tensors()])
        shared.behind = sorted({*range(ctx.num_nodes)} - {*present})
        here: Any = [node - ctx.node_ids.start for node in present if node in ctx.node_ids] if shared.behind else ...

        moved = torch.sub(shared.anchor, ctx.params, out=ctx.grads)  # The gradients have been used.
        if self.sizes is not None:
            _weigh(ctx, moved, [present], self.sizes)
        own_error = None if error is None else error[here]
        mean = start_mean(ctx.comm.among(present), ctx.threads, moved[here], self.compress, own_error).wait()
        if error is not None:
            error[here] = own_error
        shared.optimizer.step(mean)
        ctx.params[here] = shared.anchor


def _shard_sizes(ctx: Context) -> Tensor:
    if ctx.plan.shard_sizes is None:
        raise BadInputError("strategy.weighted needs each node's data to have a length. Leave it out for iterables.")
    return torch.tensor(ctx.plan.shard_sizes, dtype=torch.float64)


def _weigh(ctx: Context, rows: Tensor, groups: list[list[int]], sizes: Tensor) -> None:
    """Scales the rows so that each group's plain mean is its mean weighted by `sizes`."""
    factors = torch.ones_like(sizes)
    for group in groups:
        factors[group] = sizes[group] / sizes[group].mean()
    rows.mul_(factors[ctx.node_ids.start : ctx.node_ids.stop, None].to(rows))
