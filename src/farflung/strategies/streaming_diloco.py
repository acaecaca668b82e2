import itertools
from collections.abc import Hashable
from typing import Literal

import torch
from torch import Tensor

from farflung.errors import BadInputError
from farflung.nodes.layout import Layout
from farflung.strategies.base import Stage
from farflung.strategies.context import Context
from farflung.strategies.diloco import DiLoCo
from farflung.strategies.pieces.outer import OuterOptimizer
from farflung.strategies.pieces.reduction import start_mean
from farflung.strategies.pieces.stages import Clip, Step
from farflung.validation import Count, CountOrZero, Decay


class StreamingDiLoCo(DiLoCo):
    """DiLoCo on one fragment of the model at a time, with each message in flight while the nodes compute.

    Fragment f of F sends Δ = mean(φ - θ_i) after the steps nH + floor(fH / F), for n = 1, 2, ...
    `delay` steps later, its part of φ takes an outer step, and θ_i ← mixing · θ_i + (1 - mixing) · φ.

    Douillard et al. 2025, "Streaming DiLoCo with overlapping communication", arXiv:2501.18512.

    Args:
        fragments: how many parts the layers are dealt into (default: 4, or fewer if the layers are).
        pattern: strided deals the layers out in turn; sequential keeps neighbours together.
        delay: steps that a message has to arrive.
        mixing: how much of its own weights a node keeps (default: 0.5 with a delay, else 0).
    """

    survives_outages = False

    fragments: Count | None = None
    pattern: Literal["strided", "sequential"] = "strided"
    delay: CountOrZero = 0
    mixing: Decay | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay >= self.h:
            raise BadInputError(f"A message must arrive before the next leaves. Keep delay below h, which is {self.h}.")

    def stages(self) -> list[Stage]:
        return [Clip(), Step(), StreamedUpdates(self)]


class StreamedUpdates(Stage):
    def __init__(self, options: StreamingDiLoCo) -> None:
        self.options = options
        self.mixing = (0.5 if options.delay else 0.0) if options.mixing is None else options.mixing
        self.elementwise = options.outer_recipe().elementwise and not (options.compress or options.delay)

    def start(self, ctx: Context) -> None:
        self.fragments = self._deal_layers(ctx.placement.whole_layout)
        self.spans = [[ctx.layout.spans[index] for index in fragment] for fragment in self.fragments]
        self.shared.anchor = ctx.params[0].clone()
        self.shared.optimizer = OuterOptimizer(self.options.outer_recipe(), self.shared.anchor, ctx.layout)
        self.shared.in_flight = [None] * len(self.fragments)
        self.per_node.errors = [
            torch.zeros_like(self._moved(ctx, spans)) if self.options.compress else None for spans in self.spans
        ]

    def traffic_key(self, ctx: Context) -> Hashable:
        h = self.options.h
        return None if self.options.delay else (ctx.step >= h, ctx.step % h)

    def __call__(self, ctx: Context) -> None:
        h = ctx.period = self.options.h
        for fragment, spans in enumerate(self.spans):
            clock = ctx.step - fragment * h // len(self.spans)
            if clock >= h and clock % h == 0:
                compress, error = self.options.compress, self.per_node.errors[fragment]
                self.shared.in_flight[fragment] = start_mean(
                    ctx.comm, ctx.threads, self._moved(ctx, spans), compress, error
                )
            if clock >= h and clock % h == self.options.delay:
                self._receive(ctx, fragment, spans)

    def _moved(self, ctx: Context, spans: list[slice]) -> Tensor:
        return torch.cat([self.shared.anchor[span] - ctx.params[:, span] for span in spans], dim=1)

    def _receive(self, ctx: Context, fragment: int, spans: list[slice]) -> None:
        anchor, mean = self.shared.anchor, self.shared.in_flight[fragment].wait()
        self.shared.in_flight[fragment] = None
        gradient = ctx.grads[0]  # Free by now, and only this fragment's part of it is read.
        for span, part in zip(spans, mean.split([span.stop - span.start for span in spans]), strict=True):
            gradient[span] = part
        self.shared.optimizer.step(gradient, only=self.fragments[fragment])
        for span in spans:
            ctx.params[:, span].lerp_(anchor[span], 1 - self.mixing)

    def _deal_layers(self, layout: Layout) -> list[list[int]]:
        """Each fragment's tensors, by index. A layer's weight and bias stay together."""
        names, filled = layout.names, [index for index, shape in enumerate(layout.shapes) if shape.numel()]
        by_layer = itertools.groupby(filled, lambda index: names[index].rpartition(".")[0] or names[index])
        layers = [list(indices) for _, indices in by_layer]
        count = self.options.fragments or min(4, len(layers))
        if count > len(layers):
            raise BadInputError(
                f"The model's {len(layers)} layers make no {count} fragments. Lower strategy.fragments."
            )
        fragments: list[list[int]] = [[] for _ in range(count)]
        for number, layer in enumerate(layers):
            fragments[number % count if self.options.pattern == "strided" else number * count // len(layers)] += layer
        return fragments
