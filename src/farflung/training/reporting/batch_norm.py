"""Estimates BatchNorm's statistics anew for the consensus model, whose weights no node ever ran with."""

from collections.abc import Sequence

import torch
from torch import nn

from farflung.comm.comm import Comm
from farflung.data.batching import Batcher
from farflung.data.shard import Shard
from farflung.errors import BadInputError
from farflung.nodes.losses import Loss
from farflung.nodes.randomness import generator, seed_globals

BatchNorm = nn.modules.batchnorm._BatchNorm


class BatchNormRefresh:
    """Batch j comes from node j mod N, and each statistic becomes the mean over the batches."""

    def __init__(
        self,
        model: nn.Module,
        shards: Sequence[Shard] | None,
        batches: int,
        batch_size: int,
        batcher: Batcher,
        loss: Loss,
        comm: Comm,
    ) -> None:
        # Layers that were frozen in evaluation mode keep their statistics.
        self._names = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, BatchNorm) and layer.training and layer.track_running_stats
        ]
        if not self._names:
            raise BadInputError("bn_batches applies to a model with BatchNorm, and this one has none. Leave it out.")
        if shards is None:
            raise BadInputError("bn_batches needs training data that can be indexed. Leave it out for iterables.")
        self._shards, self._batches, self._batch_size = shards, batches, batch_size
        self._batcher, self._loss, self._comm = batcher, loss, comm

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> None:
        comm = self._comm
        layers = [layer for name in self._names if isinstance(layer := model.get_submodule(name), BatchNorm)]
        statistics = [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]
        total = torch.zeros_like(torch.cat(statistics))
        before = [(layer.momentum, layer.get_buffer("num_batches_tracked").clone()) for layer in layers]
        for layer in layers:
            layer.train().momentum = 1.0  # Each pass then leaves just its own batch's statistics.
        for number in range(self._batches):
            if (node := number % comm.num_nodes) in comm.ids:
                shard = self._shards[node - comm.ids.start]
                chosen = torch.randperm(len(shard), generator=generator("batch norm", number))[: self._batch_size]
                seed_globals("batch norm", number, device=total.device)
                self._loss(model, self._batcher.read(shard, shard.indices[chosen]))
                total += torch.cat(statistics)
        means = comm.total(total).div_(self._batches).split([len(statistic) for statistic in statistics])
        torch._foreach_copy_(statistics, means)
        for layer, (momentum, count) in zip(layers, before, strict=True):
            layer.eval().momentum = momentum
            layer.get_buffer("num_batches_tracked").copy_(count)
