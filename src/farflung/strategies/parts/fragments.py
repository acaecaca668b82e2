"""Groups of layers that are synchronized together."""

import itertools
from typing import Literal

import torch
from torch import Tensor

from farflung._util.validation import Count, checked
from farflung.errors import BadInputError
from farflung.nodes.layout import FlatLayout

Pattern = Literal["strided", "sequential"]


class Fragments:
    """Splits the layers into `count` fragments, or without it into up to `most`. A weight and its bias stay together.

    `strided` assigns the layers in turn, and `sequential` keeps neighbours together.
    """

    def __init__(self, count: int | None = None, pattern: Pattern = "strided", most: int = 4) -> None:
        self.most = checked("most", most, Count)
        self.count = checked("fragments", count, Count | None)
        self.pattern = checked("pattern", pattern, Pattern)

    def __call__(self, layout: FlatLayout) -> list[list[int]]:
        """Each fragment's tensors, by index."""
        names = layout.names
        filled = [index for index, shape in enumerate(layout.shapes) if shape.numel()]
        by_layer = itertools.groupby(filled, lambda index: names[index].rpartition(".")[0] or names[index])
        layers = [list(indices) for _, indices in by_layer]
        if (count := self.count or min(self.most, len(layers))) > len(layers):
            raise BadInputError(
                f"The model's {len(layers)} layers make no {count} fragments. Lower strategy.fragments."
            )
        fragments: list[list[int]] = [[] for _ in range(count)]
        for number, layer in enumerate(layers):
            fragments[number % count if self.pattern == "strided" else number * count // len(layers)] += layer
        return fragments


class Fragment:
    """Some tensors of a row, by index. Laid end to end, they have these `sizes`.

    Attributes:
        whole_tensors: the fragment's tensors in the whole model.
        tensors: those of which this device holds anything. They may be none.
    """

    def __init__(self, layout: FlatLayout, tensors: list[int]) -> None:
        self.whole_tensors = tensors
        self.tensors = [index for index in tensors if layout.shapes[index].numel()]
        self.sizes = [layout.shapes[index].numel() for index in self.tensors]
        self.is_whole = sum(self.sizes) == layout.size and self.tensors == sorted(self.tensors)
        self.spans = [slice(0, layout.size)] if self.is_whole else [layout.spans[index] for index in self.tensors]

    def of(self, rows: Tensor) -> Tensor:
        if self.is_whole:
            return rows
        return torch.cat([rows[..., span] for span in self.spans or [slice(0)]], -1)

    def put(self, values: Tensor, rows: Tensor, here: list[int] | slice) -> None:
        parts = values.split([span.stop - span.start for span in self.spans], -1)
        for span, part in zip(self.spans, parts, strict=True):
            rows[here, span] = part[here]
