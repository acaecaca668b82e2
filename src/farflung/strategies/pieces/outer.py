"""A torch optimizer for the anchor that all nodes share."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from farflung.nodes.layout import Layout
from farflung.nodes.optimizer_state import export_state, import_state
from farflung.optim.recipe import OptimizerRecipe


class OuterOptimizer:
    """Updates `anchor` [D] in place. The optimizer sees its tensors in their true shapes."""

    def __init__(self, recipe: OptimizerRecipe, anchor: Tensor, layout: Layout) -> None:
        self._layout = layout
        self._tensors = [nn.Parameter(view) for view in layout.views(anchor)]
        self._named = dict(zip(layout.names, self._tensors, strict=True))
        self._optimizer = recipe.build(self._tensors, layout.names)

    def step(self, gradient: Tensor, only: Container[int] | None = None) -> None:
        """One step with `gradient` [D], on all tensors or on those whose index is in `only`."""
        for index, (tensor, view) in enumerate(zip(self._tensors, self._layout.views(gradient), strict=True)):
            tensor.grad = view if only is None or index in only else None
        self._optimizer.step()
        self._optimizer.zero_grad()

    def tensors(self) -> list[Tensor]:
        """The optimizer's state, such as its momentum."""
        states = self._optimizer.state.values()
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def state_dict(self) -> dict[str, Any]:
        return export_state(self._optimizer, self._named)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        import_state(self._optimizer, self._named, saved)
