"""The consensus model: the plain mean of the nodes."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from farflung.comm.comm import Comm
from farflung.comm.ledger import Purpose
from farflung.nodes.copies import replicate
from farflung.nodes.layout import trainable
from farflung.nodes.nodes import Nodes

_NUMBERS_AT_ONCE = 2**21  # Bounds the scratch memory, whatever the model's size.


class Consensus:
    """A module apart from the nodes' own, so that nothing done with it can change the training.

    With `borrow` its weights take no memory of their own, and are valid only until the next step.
    `refresh` gets each new mean, to adjust its buffers.
    """

    def __init__(
        self, nodes: Nodes, comm: Comm, borrow: bool = False, refresh: Callable[[nn.Module], None] | None = None
    ) -> None:
        self._nodes, self._comm, self._refresh = nodes, comm, refresh
        self.model = replicate(nodes.modules[0]).eval()
        self._weights = nodes.grads[0] if borrow else torch.empty_like(nodes.params[0])
        for parameter, view in zip(trainable(self.model).values(), nodes.layout.views(self._weights), strict=True):
            parameter.data = view

    @torch.no_grad()
    def load_mean(self, purpose: Purpose = "evaluation") -> None:
        """The mean of the nodes' weights and floating-point buffers, with node 0's other buffers."""
        nodes, comm = self._nodes, self._comm
        pieces = -(-nodes.placement.whole_layout.size // _NUMBERS_AT_ONCE)
        for ours, rows in zip(self._weights.tensor_split(pieces), nodes.params.tensor_split(pieces, 1), strict=True):
            ours.copy_(rows[0] if nodes.identical else comm.exact_mean(rows.unbind(), purpose))
        for name, buffer in self.model.named_buffers():
            copies = [module.get_buffer(name) for module in nodes.modules]
            buffer.data = (
                comm.exact_mean(copies, purpose) if buffer.is_floating_point() else comm.first(copies[0], purpose)
            )
        for name, part in nodes.modules[0].named_modules():
            if has_extra_state(part):
                self.model.get_submodule(name).set_extra_state(copy.deepcopy(part.get_extra_state()))
        if self._refresh:
            self._refresh(self.model)

    @torch.no_grad()
    def load_node(self, row: int) -> bool:
        """Loads one node's own model, and says whether that changed anything."""
        pairs = [(self._weights, self._nodes.weights(row))]
        pairs += [(ours, self._nodes.modules[row].get_buffer(name)) for name, ours in self.model.named_buffers()]
        changed = not all(torch.equal(ours, theirs) for ours, theirs in pairs)
        for ours, theirs in pairs:
            ours.copy_(theirs)
        return bool(self._nodes.placement.total(torch.tensor(float(changed))))

    def tensors(self, wanted: bool = True) -> dict[str, Tensor]:
        """The tensors of the model's `state_dict`. Where a node is sharded, they are whole only if `wanted`."""
        return self._nodes.placement.whole_weights(tensors_of(self.model), wanted)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
