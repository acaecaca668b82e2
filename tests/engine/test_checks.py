"""Only proved code takes a fast path, a check compares it with the loop, and the guards hold at every step."""

import itertools
import threading
import types
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import (
    assert_same,
    batched_as_on_a_gpu,
    cross_entropy,
    perceptron,
    points,
    seeded,
    shards_of,
    train,
    train_nodes,
)
from torch import nn
from torch.nn import functional

import farflung
from farflung.engine import passes
from farflung.engine.traced import TracedExecutor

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


def with_own_operator():
    calls = itertools.count(1)

    @torch.library.custom_op("farflung_tests::counted", mutates_args=())
    def counted(values: torch.Tensor) -> torch.Tensor:
        return values / next(calls)

    counted.register_fake(torch.empty_like)
    return perceptron(), lambda model, batch: cross_entropy(model, [counted(batch[0]), batch[1]])


def with_a_function_that_is_not_read():
    calls = itertools.count(1)
    unread = torch.compiler.allow_in_graph(lambda values: values / (next(calls) if type(values) is torch.Tensor else 1))
    return perceptron(), lambda model, batch: unread(cross_entropy(model, batch))


def run_both(make, shape=(6,), **options):
    """Gives the engine's record, once its weights have proved to be the loop's."""
    runs = []
    for engine in ("auto", "loop"):
        model, loss = make()
        runs.append(train_nodes(model, shards_of(4, shape), loss=loss, engine=engine, optimizer="sgd", **options))
    assert_same(runs[0][1], runs[1][1])
    return runs[0][0].summary["engine"]


NOT_CAPTURED = {
    "an outer dict": (features_in_a_dict, "it changes a dict with the keys ['hidden']"),
    "a global": (counting_in_a_global, "it changes CALLS"),
    "a loss with a buffer": (lambda: (perceptron(), Centred()), "it writes to a tensor that is neither a buffer"),
    "an operator of the user's": (with_own_operator, "it calls farflung_tests.counted"),
    "a function that Dynamo does not read": (with_a_function_that_is_not_read, "it calls <lambda>"),
    "a branch on a value": (
        lambda: (perceptron(), lambda model, batch: cross_entropy(model, batch) * (2 if batch[0].sum() > 0 else 1)),
        "Dynamo stopped at test_checks.py:",
    ),
}


@pytest.mark.parametrize(("make", "reason"), NOT_CAPTURED.values(), ids=NOT_CAPTURED)
def test_code_that_is_no_function_runs_in_the_loop_and_the_run_says_why(make, reason, capfd):
    with warnings.catch_warnings(action="error"):
        engine = run_both(make, progress=True)
    assert reason in engine["not_captured"]
    assert (engine["traced"], engine["threaded"], engine["fallbacks"]) == (False, False, [])
    assert "".join(capfd.readouterr()).count("The nodes run one by one") == 1


def test_code_that_is_not_captured_is_called_once_per_node_in_order_and_on_one_thread():
    calls = []

    def loss(model, batch):
        calls.append((float(batch[0][0, 0]), threading.get_ident()))
        return cross_entropy(model, batch)

    shards = shards_of()
    train_nodes(perceptron(), shards, loss=loss, memory_check=False)
    assert calls == [(float(shard[4 * step][0][0]), threading.get_ident()) for step in range(6) for shard in shards]


def test_without_dynamo_the_loop_runs():
    with torch.compiler.set_stance("force_eager"):
        assert run_both(counting_with_an_iterator)["not_captured"] == "torch.compile is turned off"


def test_a_capture_leaves_distributions_validating():
    train(perceptron(), points(64))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)


def test_a_loss_that_reads_a_parameters_tag_is_traced():
    assert run_both(untagged_decay)["traced"]


def test_an_option_that_vmap_loses_ends_the_batching():
    with batched_as_on_a_gpu(), pytest.warns(UserWarning, match="gave up batching, .* the loss differs"):
        assert not run_both(weighted_distances)["batched"]


def test_a_write_through_a_view_keeps_the_memory_format():
    engine = run_both(lambda: (seeded(Masking), None), IMAGE)
    assert (engine["traced"], engine["channels_last"], engine["fallbacks"]) == (True, False, [])


def test_a_path_that_differs_is_given_up_with_one_warning_and_a_record(monkeypatch):
    monkeypatch.setattr(passes, "in_channels_last", lambda images: images * 1.1)
    model = seeded(lambda: nn.Sequential(nn.Conv2d(2, 16, 3), nn.Flatten(), nn.Linear(144, 3)))
    with pytest.warns(UserWarning, match="At step 2 the engine gave up channels-last, .* the loss differs") as said:
        engine = run_both(lambda: (model, None), IMAGE)
    assert len(said) == 1
    assert (engine["traced"], engine["channels_last"]) == (True, False)
    assert [(each["path"], each["step"]) for each in engine["fallbacks"]] == [("channels_last", 2)]


def test_a_value_that_keeps_changing_ends_the_captures_at_the_same_step_after_a_resume(tmp_path):
    weight = types.SimpleNamespace()

    def run(out, first, last):
        weight.value = 1 / first
        return train(
            perceptron(),
            points(64),
            loss=lambda model, batch: cross_entropy(model, batch) * weight.value,
            callback=lambda info: setattr(weight, "value", 1 / (info.step + 1)),
            out=tmp_path / out,
            resume=True,
            strategy=farflung.DiLoCo(h=100),
            max_steps=last,
        )

    with pytest.warns(UserWarning, match="At step 10 the engine gave up tracing, .* changed its graph 8 times"):
        whole = run("whole", 1, 12)
    run("broken", 1, 5)
    with pytest.warns(UserWarning, match="At step 10"):
        resumed = run("broken", 6, 12)
    assert resumed.summary["engine"] == whole.summary["engine"]
    assert_same(resumed.model.state_dict(), whole.model.state_dict(), 0)


class Averaging(nn.Sequential):
    def __init__(self):
        super().__init__(*perceptron())
        self.register_buffer("mean", torch.zeros(6, dtype=torch.float64))

    def forward(self, inputs):
        self.mean.data = 0.9 * self.mean + 0.1 * inputs.mean(0)
        return super().forward(inputs - self.mean)


def test_a_buffer_whose_data_is_assigned_keeps_the_loops_values():
    assert not run_both(lambda: (Averaging(), None))["traced"]


def test_one_hot_labels_are_traced():
    def loss(model, batch):
        return functional.mse_loss(model(batch[0]), functional.one_hot(batch[1], 3).double())

    assert run_both(lambda: (perceptron(), loss))["traced"]


def test_an_attribute_that_only_one_node_gets_is_followed():
    def loss(model, batch):
        return cross_entropy(model, batch) * vars(model).get("weight", 1)

    def run(engine):
        callback = lambda info: info.step == 4 and setattr(info.modules[2], "weight", 0.5)  # noqa: E731
        return train(perceptron(), points(64), loss=loss, callback=callback, engine=engine, optimizer="sgd").model

    with pytest.warns(UserWarning, match="changed only some nodes' modules"):
        assert_same(run("auto").state_dict(), run("loop").state_dict())


def test_a_schedule_that_sets_what_the_loss_reads_is_called_in_step():
    weight = torch.ones(())

    def schedule(done):
        weight.fill_(1 / (1 + done))
        return 1.0

    def run(engine):
        options = {"strategy": farflung.FedAvg(h=8), "max_steps": 8, "optimizer": "sgd", "schedule": schedule}
        loss = lambda model, batch: cross_entropy(model, batch) * weight  # noqa: E731
        return train(perceptron(), points(64), loss=loss, engine=engine, **options).model.state_dict()

    assert_same(run("auto"), run("loop"))


class Lazy(nn.Sequential):
    """Sets itself up in its first call."""

    table = None

    def forward(self, inputs):
        if self.table is None:
            self.table = torch.linspace(0, 1, 6, dtype=torch.float64)
        return super().forward(inputs + self.table)


def test_a_module_that_sets_itself_up_is_captured_also_after_a_resume(tmp_path):
    run = partial(train, Lazy(*perceptron()), points(64), strategy=farflung.DiLoCo(h=2))
    whole = run()
    run(max_steps=3, out=tmp_path)
    resumed = run(out=tmp_path, resume=True)
    assert resumed.summary["engine"]["traced"]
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
def test_running_out_of_memory_on_a_fast_path_is_not_swallowed(error, monkeypatch):
    monkeypatch.setattr(TracedExecutor, "replay", mock.Mock(side_effect=error))
    with pytest.raises(type(error)):
        train(perceptron(), points(64))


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
