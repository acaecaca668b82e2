"""Everything that changes while a run trains, as trees that a checkpoint can hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from farflung.nodes.consensus import Consensus, has_extra_state
from farflung.nodes.engine import Engine, Paths
from farflung.nodes.layout import trainable
from farflung.nodes.nodes import Nodes
from farflung.nodes.precision import LossScale
from farflung.strategies.pipeline import Pipeline
from farflung.training.reporting.journal import Journal


@dataclasses.dataclass
class RunState:
    """The position in the data and every random stream follow from `step`, so they need no saving."""

    nodes: Nodes
    engine: Engine
    pipeline: Pipeline
    journal: Journal
    consensus: Consensus
    step: int = 0

    def export_shared(self, wanted: bool) -> dict[str, Any]:
        """A checkpoint holds whole tensors. A sharded node's devices join them for those that have `wanted` set."""
        placement = self.nodes.placement
        tree = {"step": self.step, "journal": self.journal.state_dict()}
        tree |= placement.whole_state(self.pipeline.export_shared(), wanted)
        if self.nodes.identical:
            tree["weights"] = placement.whole_weights(trainable(self.nodes.modules[0]), wanted)
        return tree

    def export_node(self, node: int, wanted: bool) -> dict[str, Any]:
        row, placement = node - self.nodes.ids.start, self.nodes.placement
        module, scales = self.nodes.modules[row], self.engine.scales
        return {
            **({} if self.nodes.identical else {"weights": placement.whole_weights(trainable(module), wanted)}),
            "buffers": dict(module.named_buffers()),
            "extra": {name: part.get_extra_state() for name, part in module.named_modules() if has_extra_state(part)},
            "loss_scale": dataclasses.asdict(scales[row]) if scales else None,
            "engine": dataclasses.asdict(self.engine.paths),
            **placement.whole_state(self.pipeline.export_row(row), wanted),
        }

    def import_shared(self, tree: dict[str, Any]) -> None:
        self.step = tree["step"]
        self.journal.load_state_dict(tree["journal"])
        self.pipeline.import_shared(self._own_state(tree))
        self._import_weights(self.nodes.modules[0], tree)

    def import_node(self, node: int, tree: dict[str, Any]) -> None:
        row = node - self.nodes.ids.start
        module = self.nodes.modules[row]
        self._import_weights(module, tree)
        for name, saved in tree["buffers"].items():
            owner, _, attribute = name.rpartition(".")
            if (buffer := getattr(module.get_submodule(owner), attribute, None)) is not None:
                buffer.data = saved.clone()
            else:  # The model made this buffer while it trained.
                module.get_submodule(owner).register_buffer(attribute, saved.clone())
        for name, extra in tree["extra"].items():
            module.get_submodule(name).set_extra_state(extra)
        if self.engine.scales:
            self.engine.scales[row] = LossScale(**tree["loss_scale"])
        if row == 0:
            self.engine.resume(Paths(**tree["engine"]))
        self.pipeline.import_row(row, self._own_state(tree))

    @torch.no_grad()
    def import_frozen(self, read: Callable[[str], Tensor]) -> None:
        """Frozen weights are the same on all nodes, and the consensus model holds them."""
        for name, parameter in self.nodes.modules[0].state_dict(keep_vars=True).items():
            if isinstance(parameter, nn.Parameter) and not parameter.requires_grad:
                parameter.copy_(self.nodes.placement.own_weight(name, read(name)))

    def _own_state(self, tree: dict[str, Any]) -> dict[str, Any]:
        return tree | self.nodes.placement.own_state({key: tree[key] for key in ("stages", "optimizer")})

    @torch.no_grad()
    def _import_weights(self, module: nn.Module, tree: dict[str, Any]) -> None:
        for name, saved in tree.get("weights", {}).items():
            module.get_parameter(name).copy_(self.nodes.placement.own_weight(name, saved))
