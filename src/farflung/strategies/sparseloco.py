import math
from collections.abc import Hashable

import torch
from torch import Tensor

from farflung.strategies.base import Stage, Strategy
from farflung.strategies.context import Context
from farflung.strategies.pieces.quantizers import TwoBit
from farflung.strategies.pieces.rounds import Every
from farflung.strategies.pieces.sparsity import Tiles, narrow, scatter_sum, top_k, widen
from farflung.strategies.pieces.stages import Clip, Step
from farflung.validation import Count, Decay, NonNegative, Share


class SparseLoCo(Strategy):
    """Local steps, then only the largest changes, in 2 bits. Decayed error feedback stands in for outer momentum.

        e_i ← decay · e_i + φ - θ_i;  s_i = 2-bit(top-k of each tile of e_i);  e_i ← e_i - s_i
        φ ← φ - outer_lr · mean(s_i);  θ_i ← φ

    Sarfi et al. 2025, "Communication Efficient LLM Pre-training with SparseLoCo", arXiv:2508.15706.

    Args:
        h: steps between outer updates.
        density: the share of each tile that is sent, rounded up.
        chunk: the longest side of a tile.
        decay: how much of the unsent change is kept.
        outer_lr: the outer rate.
    """

    h: Count = 15
    density: Share = 0.03125
    chunk: Count = 64
    decay: Decay = 0.95
    outer_lr: NonNegative = 1.0

    def stages(self) -> list[Stage]:
        return [Clip(), Step(), SparseOuterUpdate(self)]


class SparseOuterUpdate(Stage):
    def __init__(self, options: SparseLoCo) -> None:
        self.options, self.rounds, self.quantizer = options, Every(options.h), TwoBit()

    def start(self, ctx: Context) -> None:
        self.tensors = [(span, Tiles(shape, self.options.chunk)) for span, shape in ctx.layout.filled()]
        self.shared.anchor = ctx.params[0].clone()
        self.per_node.errors = [ctx.params.new_zeros(len(ctx.node_ids), t.count, t.size) for _, t in self.tensors]

    def traffic_key(self, ctx: Context) -> Hashable:
        return bool(self.rounds.ended(ctx))

    def __call__(self, ctx: Context) -> None:
        if not self.rounds.ended(ctx):
            return
        anchor = self.shared.anchor
        received = iter(ctx.comm.gather_all(ctx.for_rows(lambda rows: self._compress(ctx, rows))))
        for span, tiles in self.tensors:
            values, indices = self._decode(next(received), tiles, anchor.dtype), widen(next(received), tiles.size)
            total = scatter_sum(values, indices, tiles.size).unflatten(1, (tiles.height, tiles.width))
            anchor[span] -= self.options.outer_lr / ctx.num_nodes * tiles.join(total)
        ctx.params = anchor

    def _compress(self, ctx: Context, rows: slice) -> list[Tensor]:
        message = []
        for (span, tiles), errors in zip(self.tensors, self.per_node.errors, strict=True):
            moved = tiles.cut(self.shared.anchor[span] - ctx.params[rows, span]).flatten(-2)
            error = errors[rows].mul_(self.options.decay).add_(moved)
            values, indices = top_k(error, self._kept(tiles))
            packed = self.quantizer.encode(values.flatten(1))
            error.scatter_add_(-1, indices, -self._decode(packed, tiles, error.dtype))
            message += [packed, narrow(indices, tiles.size)]
        return message

    def _kept(self, tiles: Tiles) -> int:
        return math.ceil(self.options.density * tiles.size)

    def _decode(self, packed: Tensor, tiles: Tiles, dtype: torch.dtype) -> Tensor:
        return self.quantizer.decode(packed, tiles.count * self._kept(tiles), dtype).unflatten(1, (tiles.count, -1))
