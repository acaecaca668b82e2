"""Quantized means, and the strategies that send the largest entries."""

import math

import pytest
import torch
from by_hand import first_weights, gradients, trained
from helpers import assert_same, perceptron, points, train
from torch import nn

import farflung
from farflung.strategies.parts.codecs import make_codec
from farflung.strategies.parts.sparsity import narrow, widen

BITS = {"bf16": 16, "int8": 8, "int4": 4}


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("length", [1, 7, 129, 4096])
@pytest.mark.parametrize(("name", "precision"), [("bf16", 2**-8), ("int8", 1 / 127), ("int4", 0.51 / 7)])
def test_codes_are_packed_and_close(name, precision, length):
    codec, values = make_codec(name), noise(3, length) * torch.tensor([[1e-12], [0], [1e12]])
    message = codec.encode(values)
    assert sum(part[0].nbytes for part in message) <= 1.04 * length * BITS[name] / 8 + 3
    lost = codec.decode(message, values.shape[1:]) - values
    assert (lost.abs().amax(1) <= precision * values.abs().amax(1)).all()


@pytest.mark.parametrize(("nodes", "size"), [(1, 50), (3, 1000), (7, 5)])
@pytest.mark.parametrize("name", BITS)
def test_error_feedback_loses_nothing(name, nodes, size):
    rounds, (*_, sync) = noise(30, nodes, size), farflung.FedAvg(h=1, compress=name).stages()

    class Pushed(farflung.Strategy):
        own_update = True

        def stages(self):
            return [lambda ctx: ctx.params.sub_(rounds[ctx.step - 1]), sync]

    arrived, _ = after_one_step(Pushed(), torch.zeros(size).double(), num_nodes=nodes, max_steps=30)
    assert_same(sync.per_node.error.mean(0) - arrived, rounds.sum(0).mean(0))
    assert 0 < sync.per_node.error.mean(0).abs().max() < 0.5


@pytest.mark.parametrize("name", BITS)
def test_the_cost_of_a_compressed_mean_is_flat_in_the_node_count(name):
    for nodes in (2, 8, 32):
        strategy = farflung.DiLoCo(h=1, compress=name)
        summary = train(nn.Linear(6, 4096), points(64), strategy=strategy, num_nodes=nodes, max_steps=1).summary
        ring = 2 * (nodes - 1) / nodes * 7 * 4096 * BITS[name] / 8
        assert ring <= summary["bytes_sent_per_node"] <= 1.04 * ring


def test_dgc_clips_each_node_before_the_mean():
    grads = gradients(first_weights().repeat(4, 1), 1)
    norms = grads.norm(dim=1, keepdim=True)
    limit = float(norms.median())
    history, _ = trained(farflung.DGC(density=1), steps=1, lr=0.1, clip_norm=limit * math.sqrt(4))
    assert_same(history[0, 0], first_weights() - 0.1 * (grads * (limit / (norms + 1e-6)).clamp(max=1)).mean(0))


class Given(nn.Module):
    """One tensor of zeros, whose gradient is `gradient` in every step."""

    def __init__(self, gradient):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(gradient))
        self.gradient = gradient


def after_one_step(strategy, gradient, **options):
    result = train(
        Given(gradient),
        points(32),
        strategy=strategy,
        loss=lambda model, _: (model.weight * model.gradient).sum(),
        **{"lr": 1, "max_steps": 1} | options,
    )
    return result.model.weight.detach(), result.summary["bytes_sent_per_node"]


def cosines(n):
    rows = [[math.cos(math.pi * k * (j + 0.5) / n) for j in range(n)] for k in range(n)]
    return nn.functional.normalize(torch.tensor(rows, dtype=torch.float64))


@pytest.mark.parametrize(
    ("shape", "height", "width"),
    [((), 1, 1), ((12,), 1, 6), ((11, 8), 1, 4), ((8, 3, 4), 4, 6), ((6, 2, 3, 3), 6, 6), ((4, 2, 1, 5, 2), 4, 5)],
)
def test_demo_takes_tensors_of_any_rank(shape, height, width):
    gradient = noise(*shape)
    matrix = gradient.reshape(shape[0] if len(shape) > 1 else 1, -1).clone()
    for band in matrix.split(height):
        for tile in band.split(width, 1):
            spectrum = cosines(height) @ tile @ cosines(width).T
            weakest = spectrum.abs().flatten().sort(descending=True).values[:3][-1]
            tile.copy_(cosines(height).T @ (spectrum * (spectrum.abs() >= weakest)) @ cosines(width))
    assert torch.equal(after_one_step(farflung.DeMo(chunk=6, topk=3), gradient)[0], -matrix.sign().view(shape))


@pytest.mark.parametrize(("side", "index_bytes"), [(16, 1), (17, 2), (256, 2), (257, 4)])
def test_demo_indices_travel_in_the_narrowest_type(side, index_bytes):
    last = cosines(side)[-1]  # The highest frequency has the largest index.
    weights, sent = after_one_step(farflung.DeMo(chunk=side, topk=1), last.outer(last))
    assert torch.equal(weights, -last.outer(last).sign())
    assert sent == 3 * (8 + index_bytes)


@pytest.mark.parametrize(("size", "itemsize"), [(2**32, 4), (2**32 + 1, 8)])
def test_indices_of_huge_tensors_survive(size, itemsize):
    indices = torch.tensor([0, size // 2, size - 1])
    assert narrow(indices, size).itemsize == itemsize
    assert torch.equal(widen(narrow(indices, size), size), indices)


def test_top_k_on_many_nodes_costs_more_than_a_dense_mean():
    sparse, dense = (
        train(perceptron(), points(128), strategy=strategy, num_nodes=32, max_steps=1).summary["bytes_sent_per_node"]
        for strategy in (farflung.DGC(density=0.25, warmup=0), farflung.DDP())
    )
    assert sparse > 3 * dense


@pytest.mark.parametrize(("value", "moved"), [(0.0, 0), (1.0, 16)])
def test_top_k_of_equal_entries_takes_only_k(value, moved):
    weights, sent = after_one_step(farflung.DGC(density=0.25, warmup=0), torch.full((8, 8), value))
    assert weights.count_nonzero() == moved
    assert sent == 3 * 16 * (4 + 1)


@pytest.mark.parametrize("name", ["dgc", "powersgd", "sparseloco", "sparta", "streaming-diloco"])
@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_model_without_matrices_trains(name, shape):
    assert (after_one_step(name, torch.ones(shape), max_steps=49, lr=0.01)[0] < 0).all()
