"""Models, losses and data that would train wrongly without a word: each works, or is refused with the cause."""

import pytest
import torch
from helpers import CLASSES, FEATURES, cross_entropy, perceptron, points, train
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import farflung


class MovingTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = perceptron()
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, inputs):
        self.teacher.data.add_(1)
        return self.inner(inputs)


class Counting(nn.Sequential):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)


OUTSIDE = perceptron()
INPUTS = points(32).tensors[0]
TOKENS = torch.arange(32 * 16).view(32, 16) % 16


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"loss": lambda model, batch: cross_entropy(OUTSIDE, batch) + cross_entropy(model, batch)},
            "would never learn",
        ),
        ({"model": MovingTeacher()}, "teacher .* Make it a buffer"),
        ({"model": nn.Embedding(16, 16), "train_data": TensorDataset(TOKENS, TOKENS)}, "no single axis"),
        ({"train_data": TensorDataset(INPUTS, INPUTS[:, :CLASSES])}, "not class probabilities"),
        ({"train_data": (INPUTS.numpy(), INPUTS.numpy())}, "TensorDataset"),
        ({"train_data": lambda: points(32)}, r"\(node, num_nodes\)"),
        ({"loss": lambda model, batch: cross_entropy(model, batch).detach()}, "does not depend"),
        ({"loss": lambda model, batch: (cross_entropy(model, batch), 0.75)}, "not a metric"),
        ({"loss": lambda model, batch: (cross_entropy(model, batch), [])}, "second value"),
        ({"loss": nn.CrossEntropyLoss()}, "lambda model, batch"),
        ({"schedule": torch.optim.lr_scheduler.StepLR}, "LambdaLR"),
        ({"strategy": farflung.DiLoCo}, r"DiLoCo\(\)"),
        ({"optimizer": torch.optim.SGD(perceptron().parameters())}, "functools.partial"),
        ({"param_groups": {"*.bias": {"lr": -1}}}, "lr in param_groups"),
        ({"param_groups": {"*": {"weight_decay": "abc"}}}, "weight_decay in param_groups"),
        ({"out": ""}, "out is empty"),
    ],
)
def test_refused(changes, cause):
    with pytest.raises(farflung.BadInputError, match=cause):
        train(**{"model": perceptron(), "train_data": points(32)} | changes)


def test_state_in_python_attributes_is_warned_of():
    with pytest.warns(UserWarning, match="calls"):
        train(Counting(*perceptron()), points(32))


def test_gradient_hooks_act_on_every_node():
    model = perceptron()
    model[0].weight.register_hook(torch.zeros_like)
    result = train(model, points(64), optimizer="sgd", num_nodes=8).model
    assert torch.equal(result[0].weight, model[0].weight)
    assert not torch.equal(result[2].weight, model[2].weight)


def test_a_pruned_model_learns_and_stays_pruned():
    model = perceptron()
    prune.l1_unstructured(model[0], "weight", amount=0.5)
    result = train(model, points(64)).model
    result(INPUTS)
    assert (result[0].weight == 0).sum() == 8 * FEATURES // 2
    assert not torch.equal(result[0].weight, model[0].weight)


def test_a_loss_that_takes_derivatives_is_evaluated():
    def slope(model, batch):
        inputs = batch[0].requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    result = train(perceptron(), points(32), points(8), loss=slope)
    assert result.summary["val_loss"] == pytest.approx(slope(result.model, points(8).tensors).item())


def test_batch_norm_that_would_only_ever_get_one_value_is_refused():
    with pytest.raises(ValueError, match="Raise the batch or micro-batch size"):
        train(nn.Sequential(nn.BatchNorm1d(FEATURES), perceptron()).double(), points(8), batch_size=1)
