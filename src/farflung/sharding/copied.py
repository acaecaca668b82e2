"""A node whose devices split the inputs, and each hold all of the weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from farflung.comm.packing import bytes_of
from farflung.comm.transport import Transport
from farflung.errors import BadInputError
from farflung.nodes.losses import Loss
from farflung.nodes.placement import Placement
from farflung.sharding import layers, pointwise, shapes, statistics, windows  # noqa: F401 - they register the rules
from farflung.sharding.boxes import Grid, grid_along
from farflung.sharding.devices import NUMBERS_SENT_ALONE, Devices
from farflung.sharding.mesh import Mesh
from farflung.sharding.own_backward import HookWatch, prepare_own_functions
from farflung.sharding.relay import Relay
from farflung.sharding.tile import Tile, split, whole

Convolution = nn.modules.conv._ConvNd


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks:
            raise BadInputError(
                f"The parameter {name} has a gradient hook, which under sharding would see only a part of the "
                "gradient. Remove it, or use one device per node."
            )


def input_grid(mesh: Mesh, layer: nn.Module, ndim: int | None = None) -> Grid | None:
    """How this layer's input is split, if it is. Every device reads the whole batch, so that takes no message."""
    if isinstance(layer, nn.Conv2d) and ndim in (4, None) and mesh.splits_inputs:
        return mesh.batch, 1, mesh.height, mesh.width
    dense = isinstance(layer, nn.Linear) and "linear" not in mesh.modes
    if mesh.batch > 1 and (dense or isinstance(layer, nn.Embedding | Convolution)) and ndim not in (0, 1):
        return grid_along(0, ndim or 2, mesh.devices)
    return None


class CopiedWeights(Placement):
    """Every device runs the optimizer and the strategy on whole tensors, so any of them works."""

    def __init__(self, model: nn.Module, mesh: Mesh, inside: Transport) -> None:
        super().__init__(model)
        self.inside, self._mesh, self._devices = inside, mesh, Devices(inside)
        self._computing = False

    def towards_other_nodes(self, between: Transport) -> Transport:
        """`between` joins this device to those in the same place of the other nodes."""
        return Relay(between, self._devices) if between.size > 1 else between

    @contextlib.contextmanager
    def computing(self, module: nn.Module) -> Iterator[None]:
        if self._computing:
            yield
            return
        with contextlib.ExitStack() as exits:
            self._computing = True
            exits.callback(setattr, self, "_computing", False)
            for layer in module.modules():
                if input_grid(self._mesh, layer):
                    exits.enter_context(layer.register_forward_pre_hook(self._split_input))
            with self._weights_of(module):
                yield
        for layer in module.modules():
            layer._buffers.update({name: whole(buffer) for name, buffer in layer._buffers.items()})

    def adapted(self, loss: Loss) -> Loss:
        @functools.wraps(loss)
        def on_devices(module: nn.Module, batch: Any) -> Any:
            self._require_same(batch)
            with self.computing(module), HookWatch(self._devices):
                self._devices.in_forward_pass = True
                try:
                    result = tree_map_only(Tile, whole, loss(module, batch))
                finally:
                    self._devices.in_forward_pass = False
            if isinstance(mean := result[0] if isinstance(result, tuple) and result else result, Tensor):
                prepare_own_functions(mean, self._devices)
            return result

        return on_devices

    def after_sync(self, params: Tensor) -> None:
        self._devices.broadcast(params)  # On a GPU, a strategy's scatters may round differently on each device.

    def take_bytes_sent(self) -> int:
        sent, self._devices.bytes_sent = round(self._devices.bytes_sent), 0
        return sent

    @contextlib.contextmanager
    def _weights_of(self, module: nn.Module) -> Iterator[None]:
        yield
        # Each device has sent the whole loss backwards, so the true gradient is the mean of theirs.
        grads = {p: p.grad.to_dense().reshape(-1) for p in module.parameters() if p.grad is not None}
        small = [parameter for parameter in grads if parameter.numel() < NUMBERS_SENT_ALONE]
        for group in filter(None, [small, *([p] for p in grads if p.numel() >= NUMBERS_SENT_ALONE)]):
            flat = torch.cat([grads[parameter] for parameter in group]) if group is small else grads[group[0]]
            means = self._devices.sum(flat).div_(self._devices.count).split([p.numel() for p in group])
            for parameter, mean in zip(group, means, strict=True):
                parameter.grad = mean.view_as(parameter)

    def _require_same(self, batch: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.numel() and leaf.ndim]
        sums = [bytes_of(tensor.to_dense()).view(len(tensor), -1).sum(1).tolist() for tensor in tensors]
        if any(theirs != sums for theirs in self.inside.share(sums)):
            raise BadInputError(
                "A sharded node's devices must each read the same batch, and they did not. Let the data draw from the "
                "global generators of torch, NumPy or Python, which are seeded alike, and not from one of its own."
            )

    def _split_input(self, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (arguments and isinstance(inputs := arguments[0], Tensor)):
            return None
        grid = input_grid(self._mesh, layer, inputs.ndim)
        if grid is None or not (isinstance(layer, Convolution) or len(inputs) >= self._mesh.devices):
            return None
        return split(inputs, grid, self._devices), *arguments[1:]
