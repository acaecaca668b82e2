"""The fast paths prove themselves against the loop, and the guards hold at every step."""

import itertools
import types
import warnings
from functools import partial

import pytest
import torch
from helpers import assert_same, cross_entropy, perceptron, points, seeded, shards_of, train, train_nodes
from torch import nn
from torch.nn import functional

import farflung

pytestmark = pytest.mark.usefixtures("two_threads")

IMAGE = (2, 5, 5)
CALLS = 0


def untagged_decay():
    def loss(model, batch):
        decay = sum(each.square().sum() for each in model.parameters() if not hasattr(each, "no_decay"))
        return cross_entropy(model, batch) + 1e-3 * decay

    model = perceptron()
    model[0].weight.no_decay = True
    return model, loss


def weighted_distances():
    def loss(model, batch):
        return functional.l1_loss(model(batch[0]), batch[0][:, :3], weight=batch[0][:, 3:].abs())

    return perceptron(), loss


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3), nn.Linear(4, 3)

    def forward(self, images):
        features = self.conv(images)
        features.reshape(len(features), -1)[:, ::3] = 0
        return self.head(features.tanh().mean((2, 3)))


def features_in_a_dict():
    model, kept = perceptron(), {}
    model[0].register_forward_hook(lambda layer, inputs, output: kept.update(hidden=output))
    return model, lambda model, batch: cross_entropy(model, batch) + kept["hidden"].square().mean()


def counting_in_a_global():
    global CALLS
    CALLS = 0

    def loss(model, batch):
        global CALLS
        CALLS += 1
        return cross_entropy(model, batch) / CALLS

    return perceptron(), loss


def counting_with_an_iterator():
    calls = itertools.count(1)
    return perceptron(), lambda model, batch: cross_entropy(model, batch) / next(calls)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def forward(self, model, batch):
        logits = model(batch[0]) - self.centre.clone()
        self.centre.data.lerp_(logits.detach().mean(0), 0.1)
        return functional.cross_entropy(logits, batch[1])


DIFFERING = {
    "a tag": (untagged_decay, "batched", "the loss differs"),
    "a lost option": (weighted_distances, "batched", "the loss differs"),
    "a write to a copy": (lambda: (seeded(Masking), None), "channels_last", "the loss differs"),
    "an outer dict": (features_in_a_dict, "threaded", "share, in kept"),
    "a global": (counting_in_a_global, "threaded", "share, in CALLS"),
    "an iterator": (counting_with_an_iterator, "threaded", "share, in calls"),
    "a loss with a buffer": (lambda: (perceptron(), Centred()), "threaded", "state that all nodes share"),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("make", "path", "reason"), DIFFERING.values(), ids=DIFFERING)
def test_a_path_that_differs_is_given_up_with_one_warning_and_a_record(make, path, reason, dtype):
    def run(engine):
        model, loss = make()
        loss = loss.to(getattr(torch, dtype)) if isinstance(loss, nn.Module) else loss
        shards = shards_of(4, IMAGE if isinstance(model, Masking) else (6,))
        return train_nodes(model, shards, loss=loss, engine=engine, optimizer="sgd", dtype=dtype)

    with pytest.warns(UserWarning, match=f"the engine gave up .*{reason}") as said:
        result, fast = run("auto")
    assert len(said) == 1
    assert_same(fast, run("loop")[1], 1e-10 if dtype == "float64" else 1e-6)
    engine = result.summary["engine"]
    assert not engine[path]
    assert any(each["path"] == path and reason in each["reason"] for each in engine["fallbacks"])


def test_a_difference_that_begins_later_is_found_at_the_next_power_of_two_and_survives_a_resume(tmp_path):
    phase, (model, decaying) = types.SimpleNamespace(late=False), untagged_decay()

    def run(out, steps):
        return train(
            model,
            points(64),
            loss=lambda model, batch: (decaying if phase.late else cross_entropy)(model, batch),
            callback=lambda info: setattr(phase, "late", info.step >= 7),
            out=tmp_path / out,
            resume=True,
            strategy=farflung.DiLoCo(h=100),
            max_steps=steps,
        )

    with pytest.warns(UserWarning, match="At step 8 the engine gave up batching"):
        whole = run("whole", 12)
    phase.late = False
    run("broken", 5)
    with pytest.warns(UserWarning, match="At step 8"):
        run("broken", 9)
    resumed = run("broken", 12)
    assert resumed.summary["engine"] == whole.summary["engine"]
    assert_same(resumed.model.state_dict(), whole.model.state_dict(), 0)


def test_soft_labels_keep_their_fast_path_after_a_resume(tmp_path):
    run = partial(farflung.train, "mlp", mixup=0.2, schedule_steps=8, val_size=4, resume=True, progress=False)
    whole = run(max_steps=8, out=tmp_path / "whole")
    run(max_steps=4, out=tmp_path / "broken")
    resumed = run(max_steps=8, out=tmp_path / "broken")
    assert resumed.summary["engine"]["traced"]
    assert_same(resumed.model.state_dict(), whole.model.state_dict(), 0)


@pytest.mark.parametrize("options", [{"model": "cnn"}, {"model": "resnet20", "batch_size": 4}, {"autocast": "bf16"}])
def test_rounding_trips_no_check(options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "At step")
        summary = farflung.train(max_steps=17, val_size=4, progress=False, **options).summary
    assert summary["engine"]["channels_last"]


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError(), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_on_a_fast_path_is_not_swallowed(error):
    def loss(model, batch):
        if not isinstance(model[0].weight, nn.Parameter):  # Only when it is batched.
            raise error
        return cross_entropy(model, batch)

    with pytest.raises(type(error)):
        train(perceptron(), points(64), loss=loss)


class Late(nn.Sequential):
    """Does `deed` from its fifth step on, which is not checked."""

    def __init__(self, deed):
        super().__init__(*perceptron())
        self.deed, self.teacher = deed, nn.Parameter(torch.ones(3), requires_grad=False)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, inputs):
        if self.steps.add_(1) >= 5:
            self.deed(self)
        return super().forward(inputs)


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize(
    ("deed", "strategy", "cause"),
    [
        (lambda model: setattr(model[0].bias, "data", model[0].bias.data * 1), "fedavg", "storage of .* 0.bias"),
        (lambda model: setattr(model[0], "bias", nn.Parameter(model[0].bias.data)), "fedavg", "storage of .* 0.bias"),
        (lambda model: setattr(model.teacher, "data", model.teacher + 1), "fedavg", "storage of .* teacher"),
        (lambda model: model.teacher.data.mul_(1 + 1e-7), "fedavg", "teacher .* Make it a buffer"),
        (lambda model: model[2].bias.data.mul_(0.5), "ddp", "2.bias .* Make it a buffer"),
        (lambda model: model.teacher.requires_grad_(), "fedavg", "requires_grad of .* teacher"),
        (lambda model: model[0].bias.requires_grad_(False), "ddp", "requires_grad of .* 0.bias"),
    ],
)
def test_the_guards_hold_at_every_step(deed, strategy, cause, engine):
    steps = []
    with pytest.raises(farflung.FarflungError, match=cause):
        train(Late(deed), points(64), strategy=strategy, engine=engine, callback=lambda info: steps.append(info.step))
    assert steps == [1, 2, 3, 4]
