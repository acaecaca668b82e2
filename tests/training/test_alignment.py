"""Where weights lie on a CPU. The tests of devices have the GPU's part."""

import pytest
import safetensors.torch
import torch
from helpers import Scaled, assert_same, cross_entropy, misaligned, perceptron, points

import farflung
from farflung.nodes.nodes import Nodes
from farflung.strategies.core import Stage


def take_steps(model, optimizer):
    for _ in range(4):
        optimizer.zero_grad()
        cross_entropy(model, points(8).tensors).backward()
        optimizer.step()


def test_gaps_align_every_row_and_are_no_part_of_it():
    model = perceptron().float()
    size = sum(each.numel() for each in model.parameters())
    assert size % 4
    nodes = Nodes(model, range(3), identical=False)
    assert nodes.params.shape == nodes.grads.shape == (3, size)
    assert not any(map(misaligned, nodes.modules))


def test_simulated_nodes_keep_no_second_copy_of_their_weights():
    assert not Nodes(Scaled(), range(3), identical=False).narrow


def test_wrap_copies_only_the_weights_that_it_must_align():
    assert not Nodes(perceptron(), range(1), identical=False, adopt=True).narrow
    nodes = Nodes(Scaled(), range(1), identical=False, adopt=True)
    assert list(nodes.narrow) == [1, 2, 3, 4]


def test_weights_that_wrap_has_aligned_train_and_are_saved_as_plain_ones(tmp_path):
    plain = Scaled()
    take_steps(plain, torch.optim.AdamW(plain.parameters()))
    model = Scaled()
    take_steps(model, farflung.wrap(model, torch.optim.AdamW(model.parameters()), "ddp"))
    assert not misaligned(model)
    assert_same([each.grad for each in model.parameters()], [each.grad for each in plain.parameters()])
    safetensors.torch.save_model(model, tmp_path / "model")
    assert_same(safetensors.torch.load_file(tmp_path / "model"), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copied_weights_follow_what_a_stage_does_as_it_starts(dtype):
    class Filling(Stage):
        def start(self, ctx):
            ctx.params.fill_(0.5)

        def __call__(self, ctx):
            pass

    class Filled(farflung.FedAvg):
        def stages(self):
            return [*super().stages(), Filling()]

    model = Scaled().to(dtype)
    farflung.wrap(model, torch.optim.SGD(model.parameters()), Filled(h=2))
    assert all((each == 0.5).all() for each in model.parameters())
