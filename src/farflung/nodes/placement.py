"""Where a node's weights lie. This base has each node on one device; `sharding` spreads one over several."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from farflung.comm.transport import LocalTransport, Transport
from farflung.nodes.layout import FlatLayout


class Placement:
    """All of a node's devices must make the same calls in the same order.

    Attributes:
        whole_layout: the layout of the whole model, of which this device's rows may hold only a part.
        inside: joins the devices of this node. The one of rank 0 leads, and writes the node's files.
    """

    def __init__(self, model: nn.Module, names: Collection[str] = ()) -> None:
        self.whole_layout = FlatLayout(model, names)
        self.inside: Transport = LocalTransport()

    def part_of(self, model: nn.Module) -> nn.Module:
        """The model with only the weights that this device holds."""
        return model

    def towards_other_nodes(self, between: Transport) -> Transport:
        """Gives the transport for the stages, from one that joins this device to the same one of the other nodes."""
        return between

    def computing(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside it, forward and backward passes of such a part act as those of the whole model."""
        return contextlib.nullcontext()

    def adapted(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """`loss` for such a part."""
        return loss

    def total(self, partial: Tensor) -> Tensor:
        """Completes a sum over the weights that this device holds."""
        return partial

    def norms(self, partial: Tensor) -> Tensor:
        """The same for Euclidean norms."""
        return partial

    def total_bytes(self, partial: int) -> int:
        return partial

    def own_positions(self, positions: Tensor) -> Tensor:
        """Those positions of a whole row that this device holds, as positions in its own row."""
        return positions

    def whole_weights(self, named: Mapping[str, Any], wanted: bool = True) -> dict[str, Any]:
        """Tensors under their `state_dict` names, joined from their parts on each device that has `wanted` set."""
        return dict(named)

    def own_weight(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def whole_state(self, tree: Any, wanted: bool) -> Any:
        """The same for a tree of stages' and optimizers' state."""
        return tree

    def own_state(self, tree: Any) -> Any:
        return tree

    def after_sync(self, params: Tensor) -> None:
        """Called after a step in which the nodes have communicated."""

    def take_bytes_sent(self) -> int:
        """What this device has sent to the node's others since the last call."""
        return 0

    @contextlib.contextmanager
    def lending(self, state_of: Callable[[int], dict[str, Tensor]]) -> Iterator[Callable[[int], dict[str, Tensor]]]:
        """Gives a function from a node's id to its whole weights, which any one device may call by itself."""
        yield state_of
