"""Sends many tensors to a peer as one message."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from farflung.comm.transport import Transport


def swap_packed(
    transport: Transport, outgoing: Mapping[int, Sequence[Tensor]], incoming: Mapping[int, Sequence[Tensor]]
) -> None:
    """Sends each peer its tensors, and fills the tensors listed for each peer with what that peer sent."""
    if transport.imagined:
        return
    packed: dict[int, Tensor] = {}  # By identity, since a gather sends the same list to every peer.
    messages, arriving, in_place = {}, {}, {}
    for peer, tensors in outgoing.items():
        if sum(tensor.numel() for tensor in tensors):
            if id(tensors) not in packed:
                parts = [bytes_of(tensor) for tensor in tensors if tensor.numel()]
                packed[id(tensors)] = torch.cat(parts) if len(parts) > 1 else parts[0]
            messages[peer] = packed[id(tensors)]
    for peer, tensors in incoming.items():
        if len(tensors) == 1 and tensors[0].numel() and tensors[0].is_contiguous():
            in_place[peer] = bytes_of(tensors[0])
        elif size := sum(tensor.nbytes for tensor in tensors):
            arriving[peer] = tensors[0].new_empty(size, dtype=torch.uint8)
    transport.swap(messages, arriving | in_place)
    for peer, message in arriving.items():
        for tensor, part in zip(
            incoming[peer], message.split([tensor.nbytes for tensor in incoming[peer]]), strict=True
        ):
            if tensor.numel():  # The clone aligns the part for its type.
                tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))


def bytes_of(tensor: Tensor) -> Tensor:
    """A view where the tensor is contiguous. Back ends know few dtypes, and all of them know bytes."""
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
