"""Watches a model's first step, to learn which fast paths are safe and to catch what would go silently wrong."""

import collections
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from farflung.errors import BadInputError
from farflung.nodes.losses import backward_steps
from farflung.nodes.nodes import Nodes
from farflung.nodes.randomness import GlobalState

Draws = Literal["never", "forward", "throughout"]
_DEEPEST_STATE = 3


class Watcher:
    """With `measure`, `largest_feature_map` becomes the most numbers that a convolution gives for one node."""

    def __init__(self, nodes: Nodes, measure: bool) -> None:
        self._nodes, self._model, self._device = nodes, nodes.modules[0], nodes.params.device
        self._attributes = self._plain_attributes()
        self._buffer_names = {name for name, _ in self._model.named_buffers()}
        self._shared_sums = self._sums_of_shared_weights()
        self._draws = self._busy_in_backward = False
        self._measured = [module for module in self._model.modules() if measure and isinstance(module, nn.Conv2d)]
        self.largest_feature_map = 0

    @property
    def draws(self) -> Draws:
        return "never" if not self._draws else "throughout" if self._busy_in_backward else "forward"

    @property
    def is_plain_function(self) -> bool:
        """Whether the loss depends on the weights and the batch alone, so that nodes can share one call."""
        hooked = any(parameter._backward_hooks for parameter in self._model.parameters())
        stateful = next(self._model.buffers(), None) is not None or self._changed_attributes()
        return not (self._draws or hooked or stateful)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        def note_size(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                self.largest_feature_map = max(self.largest_feature_map, output.numel())

        generators = GlobalState(self._device)
        with contextlib.ExitStack() as hooks:
            for module in self._measured:
                hooks.enter_context(module.register_forward_hook(note_size))
            yield
        self._draws |= generators.has_moved()

    @contextlib.contextmanager
    def backward(self, loss: Tensor, row: int) -> Iterator[None]:
        def note_recomputation(*call: object) -> None:
            self._busy_in_backward = True

        if row == 0:
            self._require_own_parameters(loss)
        generators = GlobalState(self._device)
        with nn.modules.module.register_module_forward_pre_hook(note_recomputation):
            yield
        if generators.has_moved():
            self._draws = self._busy_in_backward = True

    def finish(self) -> None:
        self._nodes.check_attached()
        sums = self._sums_of_shared_weights()
        changes = self._nodes.placement.total(torch.tensor([float(sums[n] != self._shared_sums[n]) for n in sums]))
        for name, changed in zip(sums, changes, strict=True):
            if changed:
                raise BadInputError(
                    f"The model changes its parameter {name} in the forward pass, but all nodes share one copy of "
                    "it. Make it a buffer, of which each node has its own."
                )
        lost = [name for name, value in self._changed_attributes().items() if isinstance(value, int | float)]
        lost += [name for name, _ in self._model.named_buffers() if name not in self._buffer_names]
        if lost:
            warnings.warn(
                f"The model changes or creates {', '.join(lost[:3])} while it trains. Evaluation and the result will "
                "not see that. Keep such state in a buffer that is registered with a value in __init__.",
                stacklevel=2,
            )

    def _require_own_parameters(self, loss: Tensor) -> None:
        own = set(map(id, [*self._model.parameters(), *self._nodes.parameters[0]]))
        for step in backward_steps(loss):
            if isinstance(leaf := getattr(step, "variable", None), nn.Parameter) and id(leaf) not in own:
                raise BadInputError(
                    f"The loss uses a trainable parameter of shape {list(leaf.shape)} that is not in the node's copy "
                    "of the model, so it would never learn. Reach layers through the model that the loss is given, "
                    "not through a lambda or an outer variable. If it should not learn, freeze it."
                )

    def _sums_of_shared_weights(self) -> dict[str, str]:
        parameters = self._model.named_parameters()
        shared = [(name, tensor) for name, tensor in parameters if self._nodes.identical or not tensor.requires_grad]
        return {name: repr(torch.sum(tensor.detach()).item()) for name, tensor in shared}  # As text, NaN equals NaN.

    def _changed_attributes(self) -> dict[str, object]:
        before = {name: _marks(parts) for name, parts in self._attributes.items()}
        return {
            name: parts[0][0] for name, parts in self._plain_attributes().items() if _marks(parts) != before.get(name)
        }

    def _plain_attributes(self) -> dict[str, list[tuple[object, int]]]:
        return {
            f"{path}.{name}".lstrip("."): list(_contents(value, _DEEPEST_STATE))
            for path, module in self._model.named_modules()
            for name, value in vars(module).items()
        }


def _contents(value: Any, depth: int) -> Iterator[tuple[object, int]]:
    """`value` and what it holds, each with a count of its changes in place. Keeping them keeps their ids apart."""
    yield value, value._version if type(value) is Tensor and not value.is_inference() else 0
    if depth and not (callable(value) or isinstance(value, Tensor)):
        if isinstance(value, list | tuple | set | collections.deque):
            items = list(value)
        else:
            items = list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())
        for item in items:
            yield from _contents(item, depth - 1)


def _marks(contents: list[tuple[object, int]]) -> list[tuple[int, int]]:
    return [(id(value), version) for value, version in contents]
