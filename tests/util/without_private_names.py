"""Runs all that uses a private name of torch. With the argument `without`, farflung finds none of them."""

import contextlib
import io
import json
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

mode = sys.argv[1]
sys.path.append(str(Path(__file__).parents[1] / "support"))
with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError) if mode == "without" else mock.MagicMock():
    from helpers import batched_as_on_a_gpu

    import farflung
    from farflung._util import _compat
    from farflung.cli.main import main
    from farflung.comm.transport import LocalTransport
    from farflung.placement.spatial.devices import Devices
    from farflung.placement.spatial.tile import split, whole
    from farflung.testing.problem import run


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(3), nn.Flatten(), nn.Linear(4, 3))


def hooked():
    model = convolutional()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(max=0))
    return model


def trained(batched, **options):
    with batched_as_on_a_gpu() if batched is not None else contextlib.nullcontext():
        result = run(farflung.FedAvg(h=3, island_size=2), num_nodes=8, **options)
    assert result.summary["engine"]["batched"] == bool(batched and mode == "with")  # Else nothing is captured.
    return dict(result.consensus)


def planned():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["plan", "ddp", "diloco", "--model", "mlp", "--max-steps", "200", "--json"]) == 0
    return [
        [row["bytes_sent_per_node_per_step"], row["memory_bytes_per_node"]] for row in json.loads(output.getvalue())
    ]


def tiled():
    values = torch.arange(6.0).view(2, 3).requires_grad_()
    tile = split(values, (1, 1), Devices(LocalTransport())) * 2
    tile[[0]] = 5  # It has no rule, so it changes a gathered copy, whose version must give that away.
    result = whole(tile.relu())
    assert result[0].tolist() == [5] * 3
    return result.detach(), torch.autograd.grad(result.sum(), values)


torch.set_num_threads(2)
sums = [torch.ones(2), torch.ones(3)]
_compat.add_each_(sums, [torch.ones(2), torch.zeros(3)])
results = {
    "vmap's rules and fused AdamW": trained(True, model=convolutional),
    "gradient hooks": trained(False, model=hooked),
    "BatchNorm and the profiler": trained(None, bn_batches=2, profile=True, out=mode),
    "the dispatch mode": planned(),
    "tiles and versions": tiled(),
    "sums": sums,
    "convolutions": [isinstance(layer, _compat.Convolution) for layer in (nn.ConvTranspose1d(1, 1, 1), nn.ReLU())],
}
torch.save(results, f"{mode}.pt")
