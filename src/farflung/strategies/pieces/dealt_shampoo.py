"""Distributed Shampoo: each node of a group preconditions some of the blocks, and they gather the results."""

from typing import Any, Literal

import torch
from torch import Tensor

from farflung.errors import BadInputError
from farflung.nodes.optimizer_state import export_state, import_state
from farflung.optim.shampoo.blocks import Block, deal
from farflung.optim.shampoo.optimizer import Shampoo
from farflung.optim.shampoo.settings import DTYPES
from farflung.strategies.context import Context

Gathered = Literal["updates", "parameters"]
GatherDtype = Literal["fp32", "bf16", "fp16"]


class DealtShampoo:
    """Node i holds hand i mod `group_size`. Nodes of one process that hold the same hand share one copy of it."""

    def __init__(self, ctx: Context, whole: Shampoo, group_size: int, gathered: Gathered, dtype: GatherDtype | None):
        if ctx.num_nodes % group_size:
            raise BadInputError(
                f"{ctx.num_nodes} nodes make no whole groups of {group_size}. "
                "Choose a strategy.shampoo_group_size that divides num_nodes."
            )
        if any(whole.state.values()):
            raise BadInputError(
                "This Shampoo already has state, which DDP cannot deal out. "
                "Wrap a new one, and load saved state through the optimizer that wrap gives."
            )
        self._hands = deal([block for block in whole.blocks() if block.parameter.requires_grad], group_size)
        self._hand_of_row = [node % group_size for node in ctx.node_ids]
        self._parts = {hand: whole.for_blocks(self._hands[hand]) for hand in sorted(set(self._hand_of_row))}
        self._tensors = ctx.optimizers.tensors(0)
        self._as_updates, self._dtype = gathered == "updates", DTYPES[dtype] if dtype else ctx.params.dtype

    def step(self, ctx: Context) -> None:
        ctx.offer_gradients()
        active = [[block for block in hand if block.parameter.grad is not None] for hand in self._hands]
        sizes = [[block.size for block in hand] for hand in active]
        messages = ctx.threads.map(lambda hand: self._message(ctx, hand, active[hand]), list(self._parts))
        received = ctx.comm.gather_in_groups(dict(zip(self._parts, messages, strict=True)), list(map(sum, sizes)))
        if ctx.params.is_meta:
            return
        # A block's owner takes the message too, rounding and all, so that the nodes stay identical.
        for hand, lengths, message in zip(active, sizes, received, strict=True):
            for block, values in zip(hand, message.split(lengths), strict=True):
                block.write(values.view(block.shape), add=self._as_updates)

    def _message(self, ctx: Context, hand: int, blocks: list[Block]) -> Tensor:
        if ctx.params.is_meta:  # A plan has no values to decompose.
            return ctx.params.new_empty(sum(block.size for block in blocks), dtype=self._dtype)
        updates = dict(self._parts[hand].updates())
        values = [
            updates[block] if self._as_updates else block.of(block.parameter) + updates[block] for block in blocks
        ]
        return torch.cat([ctx.params.new_empty(0), *(value.flatten() for value in values)]).to(self._dtype)

    def export_row(self, row: int) -> dict[str, Any]:
        return export_state(self._parts[self._hand_of_row[row]], self._tensors)

    def import_row(self, row: int, saved: dict[str, Any]) -> None:
        import_state(self._parts[self._hand_of_row[row]], self._tensors, saved)
