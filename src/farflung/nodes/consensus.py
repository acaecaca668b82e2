"""The consensus model: the plain mean of the nodes."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from farflung._util.threads import Threads
from farflung.comm.comm import Comm
from farflung.comm.ledger import Purpose
from farflung.comm.transport import LocalTransport
from farflung.nodes.buffers import combined, fit_spectral_norms
from farflung.nodes.modules import has_extra_state, replicate, tensors_of
from farflung.nodes.nodes import Nodes

_NUMBERS_AT_ONCE = 2**21  # Bounds the scratch memory, whatever the model's size.

Refresh = Callable[[nn.Module, list[str], Purpose], None]
Evaluating = Callable[[], contextlib.AbstractContextManager[None]]


class Consensus:
    """A module apart from the nodes' own, so that nothing done with it can change the training.

    Args:
        borrow: its weights take no memory of their own, and are valid only until the next step.
        refresh: adjusts the buffers of each new mean. It also gets the names of the directions that still need it.
        evaluating: inside this, the nodes have the weights that are to be evaluated.

    Attributes:
        agreed: if it is set, the `state_dict` of a mean over more nodes than these, which stands in for theirs.
        server_weights: if they are set, they stand in for the mean of the nodes' weights.
        counted: if they are set, the ids of the only nodes whose buffers count.
        node_buffers: if they are set, they stand in for the buffers of these nodes.
    """

    def __init__(
        self,
        nodes: Nodes,
        comm: Comm,
        borrow: bool = False,
        refresh: Refresh | None = None,
        evaluating: Evaluating = contextlib.nullcontext,
    ) -> None:
        self._nodes, self._comm, self._refresh, self.evaluating = nodes, comm, refresh, evaluating
        self.model = replicate(nodes.modules[0], keep_names=True).eval()
        self._weights = nodes.grads[0] if borrow else torch.empty_like(nodes.params[0])
        self.agreed: dict[str, Any] | None = None
        self.server_weights: Tensor | None = None
        self.counted: list[int] | None = None
        self.node_buffers: list[dict[str, Tensor]] | None = None
        self._show_weights()

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights, "buffers": dict(self.model.named_buffers())}

    @torch.no_grad()
    def load_weights(self, purpose: Purpose = "evaluation") -> None:
        nodes, comm = self._nodes, self._comm
        if self.server_weights is not None:
            self._weights.copy_(self.server_weights)
            self._show_weights()
            return
        pieces = -(-nodes.placement.whole_layout.size // _NUMBERS_AT_ONCE)
        with self.evaluating():
            for ours, rows in zip(
                self._weights.tensor_split(pieces), nodes.params.tensor_split(pieces, 1), strict=True
            ):
                ours.copy_(rows[0] if nodes.identical else comm.exact_mean(rows, purpose))
        self._show_weights()

    @torch.no_grad()
    def load_mean(self, purpose: Purpose = "evaluation") -> None:
        """The mean of the nodes' weights, with buffers that suit it."""
        nodes, directions = self._nodes, []
        for name, part in nodes.modules[0].named_modules():
            if has_extra_state(part):
                self.model.get_submodule(name).set_extra_state(copy.deepcopy(part.get_extra_state()))
        if self.agreed:
            self._weights.copy_(self.agreed["weights"])
            self._show_weights()
            for name, buffer in self.model.named_buffers():
                buffer.data = self.agreed["buffers"][name].clone()
            return
        self.load_weights(purpose)
        for name, (mean, is_direction) in self.mean_buffers(purpose).items():
            self.model.get_buffer(name).data = mean
            directions += [name] * is_direction
        if directions:
            with nodes.placement.computing(self.model):
                directions = fit_spectral_norms(self.model, directions)
        if self._refresh:
            self._refresh(self.model, directions, purpose)

    def mean_buffers(self, purpose: Purpose) -> dict[str, tuple[Tensor, bool]]:
        """Each with whether it is a direction on which the nodes disagree."""
        modules, given, names = self._nodes.modules, self.node_buffers, dict(self.model.named_buffers())
        if self.counted and len(self.counted) < self._comm.num_nodes:
            given = [{name: self._buffer_of(node, name) for name in names} for node in self.counted]
        if given:
            alone = Comm(len(given), LocalTransport(), Threads())
            return {name: combined([each[name] for each in given], alone, purpose) for name in names}
        return {name: combined([module.get_buffer(name) for module in modules], self._comm, purpose) for name in names}

    @torch.no_grad()
    def load_node(self, row: int) -> bool:
        """Loads one node's own model, and says whether that changed anything."""
        pairs = [(self._weights, self._nodes.weights(row))]
        pairs += [(ours, self._nodes.modules[row].get_buffer(name)) for name, ours in self.model.named_buffers()]
        changed = not all(torch.equal(ours, theirs) for ours, theirs in pairs)
        for ours, theirs in pairs:
            ours.data = ours.copy_(theirs) if ours.shape == theirs.shape else theirs.clone()
        self._show_weights()
        return bool(self._nodes.placement.total(torch.tensor(float(changed))))

    def tensors(self, wanted: bool = True) -> dict[str, Tensor]:
        """The tensors of the model's `state_dict`. Where a node is sharded, they are whole only if `wanted`."""
        return self._nodes.placement.whole_weights(tensors_of(self.model), wanted)

    def _buffer_of(self, node: int, name: str) -> Tensor:
        ids = self._comm.ids
        buffer = self._nodes.modules[node - ids.start if node in ids else 0].get_buffer(name)
        self._comm.copy_from(node, buffer := buffer.clone(memory_format=torch.contiguous_format))
        return buffer

    def _show_weights(self) -> None:
        """A parameter of the rows' type views them, and a narrower one gets a copy."""
        layout = self._nodes.layout
        for parameter, view in zip(layout.parameters_of(self.model).values(), layout.views(self._weights), strict=True):
            parameter.data = view.to(parameter.dtype)
