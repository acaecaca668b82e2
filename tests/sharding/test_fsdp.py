"""`wrap` on a model that `fully_shard` has sharded: 2 nodes of 2 ranks, in one launch for all cases."""

import contextlib
import io
import runpy
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from children import on_ranks
from helpers import assert_same, cross_entropy, points, seeded, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import farflung
from farflung.optim.muon import MuonWithAdamW

pytestmark = pytest.mark.slow

STEPS = 9
ADAMW, SGD = partial(torch.optim.AdamW, lr=0.02), partial(torch.optim.SGD, lr=0.1, momentum=0.9)


class NormalizedSGD(torch.optim.Optimizer):
    """It needs whole tensors, and keeps state that is not sharded as they are."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["norm"] = (state.get("norm", 1) ** 2 + weight.grad.square().sum()).sqrt()
            weight -= self.param_groups[0]["lr"] * weight.grad / state["norm"]


EXACT = {
    "ddp": (farflung.DDP(), ADAMW),
    "streaming with a delay": (farflung.StreamingDiLoCo(h=3, fragments=2, delay=1), ADAMW),
    "fedavg": (farflung.FedAvg(h=2, proximal=0.1), SGD),
    "sparta": (farflung.SPARTA(p=0.3, delay=1), SGD),
    "eager": (farflung.DiLoCo(h=2, eager=True), SGD),
    "median": (farflung.DiLoCo(h=2, aggregate="median", outer_optimizer="adam"), SGD),
    "an optimizer of whole tensors": (farflung.DiLoCo(h=2), partial(NormalizedSGD, lr=0.02)),
    "noloco": (farflung.NoLoCo(h=2), SGD),
    "scaffold": (farflung.SCAFFOLD(h=2), SGD),
    "qsr": (farflung.QSR(h=2, average_m=True), ADAMW),
    "muloco": (farflung.MuLoCo(h=2), partial(MuonWithAdamW, lr=0.02, use_muon=True)),
    "demo": (farflung.DeMo(topk=3), SGD),
    "dgc": (farflung.DGC(density=0.3, warmup=0), SGD),
    "powersgd": (farflung.PowerSGD(rank=1), ADAMW),
    "direction": (farflung.DiLoCo(h=4, fragments=4, delay=1, aggregate="direction", compress="int2"), ADAMW),
    "shampoo": (
        farflung.DDP(),
        partial(farflung.Shampoo, lr=0.02, epsilon=1e-3, grafting="sgd", precondition_frequency=2),
    ),
    "a fragment that one rank has nothing of": (farflung.DiLoCo(h=4, fragments=4, aggregate="median"), SGD),
}
CODED = {
    name: (farflung.DiLoCo(h=3, fragments=2, delay=2, compress=name), ADAMW)
    for name in ("bf16", "int4", "int2", "topk")
}
CODED["sampled"] = farflung.DiLoCo(h=2, participation=0.5, aggregate="direction"), ADAMW
CODED["sparseloco"] = farflung.SparseLoCo(h=2, density=0.3), ADAMW


def build(seed=0):
    """No size divides by two but the first layer's inputs, and one rank has nothing of the layer of one output."""
    layers = lambda: nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1), nn.Linear(1, 4), nn.Linear(4, 3))  # noqa: E731
    return seeded(layers, seed)


def sharded(mesh, seed):
    model = build(seed)
    fully_shard(model[0], mesh=mesh, shard_placement_fn=lambda weight: Shard(1) if weight.ndim == 2 else None)
    return fully_shard(model, mesh=mesh)


def run(mesh, rank, strategy, make, steps, state=None):
    model = sharded(mesh, seed=rank // 2)  # The first node's weights count.
    optimizer = farflung.wrap(model, make(model.parameters()), strategy, clip_norm=0.5, schedule_steps=STEPS)
    if state:
        optimizer.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
    file = io.BytesIO()
    for done in steps:
        batch = points(4 * STEPS, seed=optimizer.node)[4 * done + 2 * (rank % 2) :]
        cross_entropy(model, [each[:2] for each in batch]).backward()
        with torch.no_grad():
            model(batch[0])  # As in an evaluation, this leaves the weights gathered.
        optimizer.step()
        if done == 6:  # A message is in flight.
            torch.save(optimizer.state_dict(), file)
    return optimizer.consensus(), optimizer.bytes_sent_per_node, file.getvalue()


def refusal(model, strategy="diloco", make=SGD):
    with pytest.raises(farflung.BadInputError) as caught:
        farflung.wrap(model, make(model.parameters()), strategy)
    return str(caught.value)


def odd_habits(mesh, rank):
    """A frozen weight that FSDP ignores, and gradients that are zeroed and not removed."""
    (model := build(rank))[4].bias.requires_grad_(False)
    fully_shard(model, mesh=mesh, ignored_params={model[4].bias})
    optimizer = farflung.wrap(model, ADAMW(model.parameters()), "ddp")
    cross_entropy(model, points(2)[:]).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    lies_in_the_row = model[3].bias.to_local().data_ptr() - model[3].weight.to_local().data_ptr() == 2 * 8
    return lies_in_the_row, model[4].bias.data, float(model[0].weight.grad.to_local().abs().sum())


def scenario(rank):
    meshes, found = init_device_mesh("cpu", (2, 2), mesh_dim_names=("node", "shard")), {}
    threads = []
    for name, case in (EXACT | CODED).items():
        weights, sent, state = run(meshes["shard"], rank, *case, range(STEPS))
        found[name] = weights, sent, run(meshes["shard"], rank, *case, range(7, STEPS), state)[0]
        threads.append(psutil.Process().num_threads())
    found["threads"] = threads
    found["odd habits"] = odd_habits(meshes["shard"], rank)
    found["mesh['shard']"] = refusal(fully_shard(build(), mesh=meshes))
    found["may look across tensors"] = refusal(
        sharded(meshes["shard"], 0), farflung.DiLoCo(outer_optimizer=partial(NormalizedSGD, lr=1))
    )
    fully_shard((partly := build())[0], mesh=meshes["shard"])
    found["is not sharded"] = refusal(partly)
    found["they are one node"] = refusal(fully_shard(build()))
    return found


@pytest.fixture(scope="module")
def ranks():
    outcomes = on_ranks(scenario, 4)
    for error in [each for each in outcomes if isinstance(each, BaseException)]:
        raise error
    return outcomes


@pytest.mark.parametrize("name", EXACT)
def test_two_nodes_of_two_shards_are_two_plain_nodes(ranks, name):
    strategy, make = EXACT[name]
    options = {"lr": 0.1} if strategy.own_update else {"optimizer": make}
    options |= {"num_nodes": 2, "max_steps": STEPS, "shuffle": False, "clip_norm": 0.5}
    plain = train(build(), lambda node, _: points(4 * STEPS, seed=node), strategy=strategy, **options)
    for weights, sent, _ in (each[name] for each in ranks):
        assert_same(weights, dict(plain.model.state_dict()))
        assert sent == plain.summary["bytes_sent_per_node"]


@pytest.mark.parametrize("name", EXACT | CODED)
def test_a_resumed_run_has_the_same_bits(ranks, name):
    for weights, _, resumed in (each[name] for each in ranks):
        assert_same(resumed, weights, 0)
        assert_same(weights, ranks[0][name][0], 0)


def test_unsharded_weights_are_the_first_ranks_and_gradients_can_be_zeros(ranks):
    for lies_in_the_row, bias, gradient in (each["odd habits"] for each in ranks):
        assert_same(bias, build()[4].bias.data, 0)
        assert gradient == 0
        assert lies_in_the_row  # Or each rank would hold its weights twice.


def test_optimizers_that_were_dropped_leave_no_threads_behind(ranks):
    for threads in (each["threads"] for each in ranks):
        assert threads[-1] < 2 * threads[0]


def test_what_cannot_work_is_named_at_the_call(ranks):
    for found in ranks:
        for words in found.keys() - EXACT.keys() - CODED.keys() - {"odd habits", "threads"}:
            assert words in found[words]


def test_the_example_learns_and_resumes(tmp_path):
    def example(folder, steps):
        (tmp_path / folder).mkdir(exist_ok=True)
        with (
            contextlib.chdir(tmp_path / folder),
            mock.patch("sys.argv", ["", str(steps)]),
            mock.patch("torch.distributed.destroy_process_group"),  # The runs share one launch.
        ):
            return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "llama_fsdp.py"))["loss"].item()

    for losses in on_ranks(lambda _: [example("stopped", 4), example("stopped", 10), example("whole", 10)], 4):
        if isinstance(losses, BaseException):
            raise losses
        assert losses[0] > losses[1] == losses[2]
    assert_same(*(torch.load(tmp_path / name / "runs/llama/model.pt") for name in ("stopped", "whole")), 0)
