"""The engine's fast paths, against its own loop and against plain modules."""

import copy
import threading
from functools import partial

import pytest
import torch
from helpers import (
    EXECUTORS,
    assert_same,
    cross_entropy,
    on_all,
    perceptron,
    plain_nodes,
    points,
    seeded,
    shards_of,
    train,
    train_nodes,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from farflung import DDP, FedAvg
from farflung.engine.traced import TracedExecutor

pytestmark = pytest.mark.usefixtures("two_threads")

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
IMAGE, GREY, FLAT = (2, 5, 5), (1, 5, 5), (6,)
CHANNELS_LAST = {"channels_last": True}


def convolutional(channels=2):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))


def pooled(middle, channels=2):
    head = nn.Conv2d(4, 5, 1), nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.Linear(10, 3)
    return nn.Sequential(nn.Conv2d(channels, 4, 3, padding=1), nn.ReLU(inplace=True), copy.deepcopy(middle), *head)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(16, 3)

    def forward(self, images):
        images = self.mix(images).tanh() + images
        images += functional.conv2d(images.tanh(), self.mix.weight, bias=self.mix.bias, padding=1)
        pools = functional.max_pool2d(images, 2), functional.avg_pool2d(input=images, kernel_size=2)
        return self.head(torch.cat(pools, 1).flatten(1))


class Choosing(Skipping):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


class Viewing(nn.Module):
    """Its view would fail in channels-last."""

    def __init__(self):
        super().__init__()
        self.features, self.head = convolutional()[:3], nn.Linear(36, 3)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


class Dense(nn.Module):
    """Two linear layers, joined by `middle(self, inputs)`."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.head, self.middle, self.dropout = nn.Linear(6, 8), nn.Linear(8, 3), middle, nn.Dropout()

    def forward(self, inputs):
        return self.head(self.middle(self, inputs))


def branching(model, inputs):
    return model.first(inputs).tanh() if inputs.sum() > 0 else model.first(inputs).sin()


def counting(model, inputs):
    model.calls = getattr(model, "calls", 0) + 1
    return model.first(inputs) / model.calls


def clamping_gradients(model, inputs):
    hidden = model.first(inputs)
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return hidden


def with_backward_hook():
    model = perceptron()
    model[2].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] / 2,))
    return model


class Keeping(Dense):
    """Has a list of its own with a weight, and a dict for its state."""

    def __init__(self, middle):
        super().__init__(middle)
        self.listed, self.state = [self.first.weight], {"mean": 0}


def through_the_list(model, inputs):
    return model.first(inputs) + functional.linear(inputs.tanh(), model.listed[0])


def remembering(model, inputs):
    hidden = model.first(inputs) - model.state["mean"]
    model.state["mean"] = hidden.detach().mean(0)
    return hidden


def recomputed(model, inputs):
    return checkpoint(lambda inputs: model.first(inputs).tanh(), inputs, use_reentrant=False)


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def with_literals(model, inputs):
    shift = torch.tensor([1.0, 2.0]).repeat(4).add_(1)
    return model.first(inputs)[:, torch.tensor([7, 6, 5, 4, 3, 2, 1, 0])] + shift


TRACED = {"traced": True, "threaded": True, "not_captured": None}
LOOP = {"traced": False, "batched": False, "threaded": False, "lanes": 1}
REPEATABLE = {
    "dense": (perceptron, FLAT, TRACED),
    "a function with its own gradient": (partial(Dense, lambda model, x: Halving.apply(model.first(x))), FLAT, TRACED),
    "literal tensors": (partial(Dense, with_literals), FLAT, TRACED),
    "pooled convolutions": (partial(pooled, nn.MaxPool2d(2)), IMAGE, CHANNELS_LAST),
    "pooled, one channel": (partial(pooled, nn.MaxPool2d(3, 2, 1, ceil_mode=True), 1), GREY, CHANNELS_LAST),
    "average pooling": (partial(pooled, nn.AvgPool2d(2, padding=1, count_include_pad=False)), IMAGE, CHANNELS_LAST),
    "groups and strides": (partial(pooled, nn.Conv2d(4, 4, (1, 2), 2, groups=2, bias=False)), IMAGE, CHANNELS_LAST),
    "reflected padding": (
        partial(pooled, nn.Conv2d(4, 4, 2, 1, "same", 2, padding_mode="reflect")),
        IMAGE,
        CHANNELS_LAST,
    ),
    "a frozen convolution": (partial(pooled, nn.Conv2d(4, 4, 1).requires_grad_(False)), IMAGE, CHANNELS_LAST),
    "skips and keywords": (Skipping, IMAGE, CHANNELS_LAST),
    "control flow on images": (Choosing, IMAGE, LOOP),
    "convolution": (convolutional, IMAGE, CHANNELS_LAST),
    "one channel": (partial(convolutional, 1), GREY, CHANNELS_LAST),
    "view after a convolution": (Viewing, IMAGE, CHANNELS_LAST),
    "control flow": (partial(Dense, branching), FLAT, LOOP),
    "state in Python": (partial(Dense, counting), FLAT, LOOP),
    "state in a dict": (partial(Keeping, remembering), FLAT, LOOP),
    "a weight in a list": (partial(Keeping, through_the_list), FLAT, TRACED),
    "a hook on a tensor": (partial(Dense, clamping_gradients), FLAT, {}),
    "a hook on a module": (with_backward_hook, FLAT, {}),
    "checkpointing": (partial(Dense, recomputed), FLAT, LOOP),
}


@pytest.mark.parametrize(("strategy", "h"), [(DDP(), None), (FedAvg(h=4), 4)], ids=["ddp", "fedavg"])
@pytest.mark.parametrize(("build", "shape", "paths"), REPEATABLE.values(), ids=REPEATABLE)
def test_both_engines_equal_plain_modules(build, shape, paths, strategy, h):
    model, shards = seeded(build), shards_of(5, shape)
    expected = plain_nodes(model, shards, on_all(SGD), h=h)
    _, slow = train_nodes(model, shards, strategy=strategy, optimizer=SGD, engine="loop")
    assert_same(slow, expected)
    result, fast = train_nodes(model, shards, strategy=strategy, optimizer=SGD)
    assert_same(fast, expected)
    assert result.summary["engine"].items() >= {"fallbacks": [], **paths}.items()


BATCHED = {name: case for name, case in REPEATABLE.items() if case[2] in (TRACED, CHANNELS_LAST)}
del BATCHED["a function with its own gradient"]


@pytest.mark.parametrize(("build", "shape", "paths"), BATCHED.values(), ids=BATCHED)
def test_batched_nodes_equal_plain_modules(build, shape, paths):
    model, shards = seeded(build), shards_of(5, shape)
    with EXECUTORS["batched"]():
        result, fast = train_nodes(model, shards, strategy=FedAvg(h=4), optimizer=SGD)
    assert_same(fast, plain_nodes(model, shards, on_all(SGD), h=4))
    assert (result.summary["engine"]["batched"], result.summary["engine"]["fallbacks"]) == (True, [])


def dropping(model, inputs):
    return model.dropout(model.first(inputs))


def dropping_on_marked_steps(model, inputs):
    return functional.dropout(model.first(inputs), training=bool(inputs[0, 0] == 1))


def recomputed_dropout(model, inputs):
    return checkpoint(partial(dropping, model), inputs, use_reentrant=False)


class DropsOnMarkedSteps(nn.Sequential):
    def forward(self, images):
        return functional.dropout(super().forward(images), training=bool(images.flatten()[0] == 1))


RANDOM = {
    "dropout": (partial(Dense, dropping), FLAT, {"draws": "forward", **TRACED}),
    "on some steps": (partial(Dense, dropping_on_marked_steps), FLAT, LOOP),
    "on some steps, with BatchNorm": (lambda: DropsOnMarkedSteps(*convolutional()), IMAGE, LOOP),
    "checkpointed dropout": (partial(Dense, recomputed_dropout), FLAT, {"draws": "throughout", **LOOP}),
    "dropout on feature maps": (lambda: convolutional().insert(3, nn.Dropout()), IMAGE, CHANNELS_LAST),
}


@pytest.mark.parametrize("micro_batch_size", [4, 2])
@pytest.mark.parametrize(("build", "shape", "record"), RANDOM.values(), ids=RANDOM)
def test_random_models_get_the_loops_numbers(build, shape, record, micro_batch_size):
    model, shards = seeded(build), shards_of(4, shape)
    for node, step in [(1, 3), (2, 3), (3, 5)]:
        shards[node].tensors[0][4 * step] = 1
    run = partial(train_nodes, model, shards, optimizer=SGD, micro_batch_size=micro_batch_size)
    result, fast = run()
    assert_same(fast, run(engine="loop")[1])
    assert result.summary["engine"].items() >= {"fallbacks": [], **record}.items()


def test_checkpointing_recomputes_with_the_same_dropout_mask():
    with_it, without = (
        train_nodes(seeded(partial(Dense, middle)), shards_of(), optimizer=SGD)[1]
        for middle in (recomputed_dropout, dropping)
    )
    assert_same(with_it, without)


@pytest.mark.parametrize("path", EXECUTORS)
def test_nodes_with_batches_of_different_lengths(path):
    shards = [points(count, seed=count) for count in (3, 8, 7, 5, 9)]
    with EXECUTORS[path]():
        result, fast = train_nodes(perceptron(), shards)
    assert result.summary["engine"][path]
    assert_same(fast, train_nodes(perceptron(), shards, engine="loop")[1])


def halving_in_place(model, batch):
    return functional.cross_entropy(model(batch["images"].div_(2)), batch["labels"])


def popping_labels(model, batch):
    labels = batch.pop("labels")
    return functional.cross_entropy(model(**batch), labels)


@pytest.mark.parametrize("loss", [halving_in_place, popping_labels])
def test_a_repeated_step_gets_its_batch_unchanged(loss):
    shards = [[{"images": image, "labels": label} for image, label in shard] for shard in shards_of(2, IMAGE)]
    _, slow = train_nodes(seeded(Viewing), shards, loss=loss, optimizer=SGD, engine="loop")
    assert_same(train_nodes(seeded(Viewing), shards, loss=loss, optimizer=SGD)[1], slow)


def test_two_nodes_run_at_the_same_time(monkeypatch):
    meeting, threads, replay = threading.Barrier(2, timeout=60), set(), TracedExecutor.replay

    def after_meeting(*call):
        threads.add(threading.get_ident())
        meeting.wait()
        return replay(*call)

    monkeypatch.setattr(TracedExecutor, "replay", after_meeting)
    train_nodes(seeded(partial(Dense, dropping)), shards_of(2), loss=cross_entropy)
    assert len(threads) == 2


def test_the_models_own_error_reaches_the_caller_from_a_fast_path():
    shards = shards_of()
    shards[3].tensors[1][13] = 7
    with pytest.raises(IndexError, match="7"):
        train_nodes(perceptron(), shards)


def test_pooling_before_relu_changes_no_bit_and_spares_a_result_that_is_used_twice():
    class Pooling(nn.Module):
        def __init__(self, uses_twice):
            super().__init__()
            self.conv, self.head, self.uses_twice = nn.Conv2d(1, 16, 3), nn.Linear(144, 3), uses_twice

        def forward(self, images):
            features = functional.relu(self.conv(images), inplace=True)
            scores = self.head(functional.max_pool2d(features, 3, 2, 1).flatten(1))
            return scores + 0 * features.sum() if self.uses_twice else scores

    data = points(40, shape=(1, 8, 8))
    swapped, kept = (train(seeded(partial(Pooling, uses_twice)), data) for uses_twice in (False, True))
    assert [result.summary["engine"]["pools_first"] for result in (swapped, kept)] == [True, False]
    assert_same(swapped.model.state_dict(), kept.model.state_dict(), 0)


@pytest.mark.parametrize("path", EXECUTORS)
def test_ignored_labels_count_for_nothing_in_fast_paths_and_micro_batches(path):
    shards = shards_of()
    shards[0].tensors[1][:6] = shards[1].tensors[1][1::3] = -100  # A whole batch, a whole micro-batch, and single ones.
    shards[2].tensors[1][4:8] = -100
    run = partial(train_nodes, perceptron(), shards, strategy=FedAvg(h=3), optimizer=SGD)
    expected = run(engine="loop")[1]
    with EXECUTORS[path]():
        result, fast = run()
    assert result.summary["engine"][path]
    assert_same(fast, expected)
    assert_same(run(micro_batch_size=2)[1], expected)


def test_the_checks_keep_a_buffer_that_views_another():
    class Drifting(nn.Linear):
        def __init__(self):
            super().__init__(6, 3, dtype=torch.float64)
            self.register_buffer("shift", torch.zeros(6, dtype=torch.float64))
            self.register_buffer("moving", self.shift[:3])

        def forward(self, inputs):
            self.moving.add_(inputs.mean(0)[:3])
            return super().forward(inputs - self.shift)

    model, options = Drifting(), {"strategy": {"name": "fedavg", "h": 5}, "max_steps": 9}
    fast, plain = (train(model, points(64), engine=engine, **options).model for engine in ("auto", "loop"))
    assert_same(fast.state_dict(), plain.state_dict())
