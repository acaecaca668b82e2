"""Gives all processes the same first weights."""

from torch import nn

from farflung._util.scratch import release_pages
from farflung._util.trees import tensor_bytes
from farflung.comm.transport import Transport
from farflung.nodes.modules import tensors_of
from farflung.runfolder.checksums import checksum


def take_first_weights(model: nn.Module, transport: Transport) -> int:
    """Sends the weights of process 0 to the others if a script has built other ones there. Gives the bytes sent."""
    weights = tensors_of(model)
    if len(set(transport.share(checksum(weights)))) == 1:
        return 0
    for tensor in weights.values():
        transport.broadcast(tensor)
        release_pages()
    return tensor_bytes(weights)
