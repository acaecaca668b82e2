"""Options that change how a gradient is computed."""

import pytest
import torch
from helpers import cross_entropy, perceptron, points, train
from torch.nn import functional

import farflung

FP16 = {"dtype": "float32", "autocast": "fp16", "optimizer": "sgd", "strategy": "ddp"}


def scales_seen(**options):
    """The factor on one node's loss in each backward pass."""
    seen = []

    def loss(model, batch):
        value = cross_entropy(model, batch)
        value.register_hook(lambda gradient: seen.append(gradient.item()))
        return value

    train(perceptron(), points(32), loss=loss, num_nodes=1, **FP16 | options)
    return seen


def test_the_scale_grows_by_its_factor_and_interval():
    assert scales_seen(loss_scale=2, loss_scale_growth=4, loss_scale_interval=2) == [2, 2, 8, 8, 32, 32]


def test_an_overflow_is_run_again_at_a_lower_scale():
    assert scales_seen(loss_scale=2**30, loss_scale_backoff=2**-10) == [2**30, 2**20] + [2**10] * 6


def test_scaling_can_be_off():
    assert scales_seen(loss_scale="off") == [1] * 6


def test_retries_are_bounded():
    with pytest.raises(farflung.RunFailedError, match="node 0 at step 1, even after 3 retries"):
        scales_seen(loss_scale=2**60, loss_scale_retries=3)


def test_retries_leave_the_nodes_in_step():
    retried = train(perceptron(), points(64), loss_scale=2**30, loss_scale_backoff=2**-20, **FP16)
    direct = train(perceptron(), points(64), loss_scale=2**10, **FP16)
    torch.testing.assert_close(retried.model.state_dict(), direct.model.state_dict(), rtol=0, atol=0)
    assert retried.summary["syncs"] == 6


def test_labels_are_smoothed_in_training_only():
    def smoothed(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.2)

    result = train(perceptron(), points(32), points(8), label_smoothing=0.2)
    torch.testing.assert_close(
        result.model.state_dict(), train(perceptron(), points(32), loss=smoothed).model.state_dict()
    )
    assert result.summary["val_loss"] == pytest.approx(cross_entropy(result.model, points(8).tensors).item())


def test_deterministic_holds_during_the_run_only():
    seen = set()
    train(
        perceptron(),
        points(32),
        deterministic=True,
        callback=lambda _: seen.add(torch.are_deterministic_algorithms_enabled()),
    )
    assert seen == {True}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_all_nodes_share_one_compiled_graph_and_get_the_same_weights():
    from torch._dynamo.utils import counters

    class Model(torch.nn.Sequential):
        def forward(self, inputs):
            return self[2](self[0](inputs).tanh())

    graphs = counters["stats"]["unique_graphs"]
    compiled = train(Model(*perceptron()), points(96), compile=True, num_nodes=12).model
    assert counters["stats"]["unique_graphs"] == graphs + 1
    torch.testing.assert_close(compiled.state_dict(), train(perceptron(), points(96), num_nodes=12).model.state_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss_scale": 8}, "applies to autocast fp16"),
        ({**FP16, "loss_scale": "off", "loss_scale_interval": 5}, "is off"),
        ({"label_smoothing": 0.1, "loss": cross_entropy}, "default loss"),
    ],
)
def test_refused(options, cause):
    with pytest.raises(farflung.BadInputError, match=cause):
        train(perceptron(), points(32), **options)
