"""What a node sends to a server, and its form on the way."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from farflung._util.randomness import Key
from farflung.network.actions import MessageSizes
from farflung.nodes.layout import FlatLayout
from farflung.strategies.parts.codecs import Codec
from farflung.strategies.parts.fragments import Fragment, Fragments
from farflung.strategies.parts.wire import Wire


class Packet(NamedTuple):
    """`work` holds the steps and the tokens behind the `payload`."""

    work: Tensor
    payload: Tensor


@dataclasses.dataclass(frozen=True)
class Update:
    """A node's message, as the server gets it.

    Attributes:
        node: who sent it.
        delta: what `on_round_end` gave, less what the codec has lost.
        staleness: the server's steps since it sent the weights that the node started from.
    """

    node: int
    delta: Tensor
    staleness: int
    _work: Tensor = dataclasses.field(repr=False)

    @property
    def steps(self) -> int:
        """The node's local steps since it got those weights."""
        return round(self._work[0].item())

    @property
    def tokens(self) -> float:
        """The labels in those steps: predicted tokens for text, and samples for a classifier."""
        return float(self._work[1].item())


class Coding:
    """Turns a fragment's values into a payload and back, tensor by tensor. They have the type of `like`."""

    def __init__(self, layout: FlatLayout, fragments: Fragments, codec: Codec | None, like: Tensor) -> None:
        self.codec, self._like = codec, like.new_empty(0)
        self.fragments = [Fragment(layout, tensors) for tensors in fragments(layout)]
        shapes = [[layout.shapes[index] or torch.Size([1]) for index in part.tensors] for part in self.fragments]
        wires = {shape: Wire(codec, shape, like) for each in shapes for shape in {*each}} if codec else {}
        self._wires = [[wires[shape] for shape in each] for each in shapes] if codec else []
        dense = [sum(part.sizes) * like.itemsize for part in self.fragments]
        self.sizes = MessageSizes([sum(wire.size for wire in each) for each in self._wires] or dense, dense)

    def encode(self, fragment: int, values: Tensor, key: Key) -> Tensor:
        """Gives the payload. `key` fixes the random numbers that the codec may draw."""
        if not self.codec:
            return values.clone()
        pairs = zip(self._wires[fragment], values.split(self.fragments[fragment].sizes), strict=True)
        messages = [wire.pack(part.view(1, *wire.shape), [(*key, index)]) for index, (wire, part) in enumerate(pairs)]
        return torch.cat(messages, 1)[0]

    def decode(self, fragment: int, payload: Tensor) -> Tensor:
        if not self.codec:
            return payload
        wires = self._wires[fragment]
        parts = payload[None].split([wire.size for wire in wires], 1)
        return torch.cat([wire.unpack(part).flatten() for wire, part in zip(wires, parts, strict=True)])

    def empty_payload(self, fragment: int) -> Tensor:
        if self.codec:
            return self._like.new_empty(self.sizes.updates[fragment], dtype=torch.uint8)
        return self._like.new_empty(sum(self.fragments[fragment].sizes))
