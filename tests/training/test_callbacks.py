"""What a callback can do to a run, and what it is told that it cannot."""

import functools
import types

import pytest
import torch
from helpers import assert_same, cross_entropy, perceptron, points, read_metrics, read_summary, train
from torch import nn
from torch.nn.utils import prune
from torch.optim.optimizer import register_optimizer_step_pre_hook

import farflung
from farflung.launch.torch_settings import apply_torch_settings, torch_settings
from farflung.launch.workers import Workers
from farflung.testing import problem

DATA = points(96)
WAYS = {
    "ddp": {"strategy": farflung.DDP()},
    "delayed diloco": {"strategy": farflung.DiLoCo(h=3, delay=1)},
    "sampled": {"strategy": farflung.DiLoCo(h=2, participation=0.5)},
    "asynchronous": {"strategy": farflung.AsyncDiLoCo(h=3), **problem.at_uneven_speeds(farflung.AsyncDiLoCo())},
}


@pytest.fixture(scope="module")
def workers():
    with Workers(2) as started:
        yield started


def run(model=perceptron, **options):
    defaults = {"strategy": farflung.FedAvg(h=3), "optimizer": "sgd", "max_steps": 12}
    return train(model, DATA, DATA, **defaults | options)


def at(step, act):
    return lambda info: act(info) if info.step == step else None


def weights(result):
    return dict(result.model.state_dict())


def in_workers(workers, callback, **options):
    """Gives the finished run of the conformance checks' problem."""
    settings = {"model": problem.stateful_model, "train_data": problem.samples(150), "val_data": problem.samples(30)}
    settings |= {"strategy": farflung.DiLoCo(h=3), "num_nodes": 4, "batch_size": 8, "max_steps": 8, "dtype": "float64"}
    settings |= {"device": "cpu", "progress": False, "processes": workers.count if workers else 1}
    return problem.run_to_end(problem.Options(callback=callback, **settings | options), 0.0, workers)


@pytest.mark.parametrize("way", WAYS)
def test_a_stopped_run_is_the_shorter_run_and_can_go_on(way, tmp_path):
    options = WAYS[way] | {"schedule": "cosine", "schedule_steps": 12}
    stopped = run(callback=at(7, farflung.StepInfo.stop), out=tmp_path, **options)
    shorter = run(max_steps=7, **options)
    assert_same(weights(stopped), weights(shorter))
    assert read_summary(tmp_path)["steps"] == 7
    assert stopped.summary["val_loss"] == pytest.approx(shorter.summary["val_loss"], abs=1e-10)
    assert read_metrics(tmp_path)[-1]["val_loss"] == stopped.summary["val_loss"]
    assert_same(weights(run(out=tmp_path, resume=True, **options)), weights(run(**options)))
    assert read_summary(tmp_path)["steps"] == 12


@pytest.mark.parametrize("way", WAYS)
def test_the_consensus_is_the_model_that_is_validated_and_looking_changes_nothing(way):
    seen = []

    def look(info):
        model = info.consensus()
        seen.append((cross_entropy(model, DATA.tensors).item(), info.validation["val_loss"]))
        nn.init.zeros_(model[0].weight)
        cross_entropy(info.modules[0], DATA.tensors).backward()

    result = run(callback=look, val_interval=1, **WAYS[way])
    assert [own for own, _ in seen] == pytest.approx([validated for _, validated in seen], abs=1e-10)
    assert len(seen) == 12
    assert_same(weights(result), weights(run(**WAYS[way])), 0)


def test_a_logged_number_is_in_the_row_of_its_step(tmp_path):
    def log(info):
        if info.step in (3, 10):
            info.log("val_bleu", torch.tensor(info.step / 2))

    run(callback=log, log_interval=5, out=tmp_path)
    assert {row["step"]: row.get("val_bleu") for row in read_metrics(tmp_path)} == {3: 1.5, 5: None, 10: 5, 12: None}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("val_loss", 1, "a name of farflung's own"),
        (1.0, "mine", "a name and then a number"),
        ("mine", torch.ones(2), "one number"),
        ("aux", 1, "the loss gives to a metric too"),
    ],
)
def test_what_cannot_be_logged(name, value, message):
    with pytest.raises(farflung.BadInputError, match=message):
        run(callback=lambda info: info.log(name, value), loss=lambda *both: (cross_entropy(*both), {"aux": 1}))


def test_an_info_that_was_kept_cannot_act():
    kept = []
    with pytest.raises(farflung.BadInputError, match=r"of step 1\. Use its stop\(\) before"):
        run(callback=lambda info: kept[0].stop() if kept else kept.append(info))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = perceptron()
        self.scale = 1.0

    def forward(self, inputs):
        return self.body(inputs) * self.scale


def sloped():
    model = perceptron()
    model[1] = nn.LeakyReLU()
    return model


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (Scaled, lambda module: setattr(module, "scale", 3.0)),
        (sloped, lambda module: setattr(module[1], "negative_slope", 0.9)),
        (sloped, lambda module: module[0].register_forward_hook(lambda *call: call[-1] * 2)),
        (sloped, lambda module: module.add_module("1", nn.Tanh())),
        (sloped, lambda module: module[0].weight.data.mul_(0.5)),
    ],
    ids=["attribute", "layer's setting", "hook", "layer", "weights"],
)
def test_a_change_to_one_nodes_module_reaches_that_node_alone(model, change):
    def last_weights(acts, **options):
        kept = []
        nodes = []

        def callback(info):
            if info.step == 2:
                kept.extend(info.modules)
            if info.step == 5 and acts:
                change(kept[2])
            if info.step == 8:
                nodes.extend(map(info.weights, info.losses))

        run(model, callback=callback, strategy=farflung.FedAvg(h=100), max_steps=8, **options)
        return nodes

    changed = last_weights(True)
    plain = last_weights(False)
    assert_same(changed, last_weights(True, engine="loop"))
    gaps = [
        max((ours[name] - theirs[name]).abs().max() for name in ours)
        for ours, theirs in zip(changed, plain, strict=True)
    ]
    assert [bool(gap > 1e-9) for gap in gaps] == [False, False, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module: module[0].weight.data.mul_(0.5), r"0\.weight, of which all nodes share one copy"),
        (lambda module: module[0].requires_grad_(False), r"requires_grad of 0\.weight"),
        (lambda module: prune.l1_unstructured(module[0], "weight", 0.5), "which parameters the model has"),
        (lambda module: module.float(), r"the storage of 0\.weight"),
    ],
)
def test_a_change_that_the_rows_cannot_follow_is_refused_and_spoils_nothing(change, message, tmp_path):
    with pytest.raises(farflung.BadInputError, match=message):
        run(strategy="ddp", callback=at(4, lambda info: list(map(change, info.modules))), out=tmp_path)
    assert_same(weights(run(strategy="ddp", out=tmp_path, resume=True)), weights(run(strategy="ddp")))


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1], "negative_slope", 0.9),
        lambda model: model[0].requires_grad_(False),
        lambda model: model[0].weight.data.mul_(0.5),
        lambda model: model[1].eval(),
        lambda model: model.add_module("1", nn.Tanh()),
        lambda model: model[1].register_forward_hook(print),
    ],
)
def test_a_change_to_the_model_that_was_passed_is_refused(change, is_built):
    model = sloped()
    with pytest.raises(farflung.BadInputError, match=r"the model that you passed.*info\.modules"):
        run((lambda: model) if is_built else model, callback=at(4, lambda info: change(model)))


def with_plateaus(kind):
    """Gives a function that makes optimizers, and a callback that cuts their rates to a tenth after step 5."""
    schedulers = []

    def make(parameters):
        optimizer = kind(parameters, lr=0.1)
        schedulers.append(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3))
        return optimizer

    def callback(info):
        for scheduler in schedulers if info.step <= 5 else ():
            scheduler.step(1.0)

    return make, callback


def keeping(kind):
    """Gives a function that makes optimizers, and the list of those that it has made."""
    made = []

    def make(parameters):
        made.append(kind(parameters, lr=0.1))
        return made[-1]

    return make, made


def by_hand(kind):
    """Does what `with_plateaus` does, without a scheduler."""
    make, made = keeping(kind)
    return make, at(5, lambda info: [optimizer.param_groups[0].update(lr=0.01) for optimizer in made])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_a_rate_from_a_callback_takes_effect_and_outlasts_a_resume(kind, way, tmp_path):
    options = WAYS[way] | {"schedule_steps": 12, "warmup_steps": 0}
    make, callback = (by_hand if way == "sampled" else with_plateaus)(kind)
    run(optimizer=make, callback=callback, out=tmp_path, max_steps=7, **options)
    actual = run(optimizer=make, out=tmp_path, resume=True, **options)
    by_schedule = {"optimizer": functools.partial(kind, lr=0.1), "schedule": lambda done: 1 if done < 5 else 0.1}
    assert_same(weights(actual), weights(run(**options | by_schedule)))
    assert read_metrics(tmp_path)[-1]["lr"] == pytest.approx(0.01)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_a_scheduler_that_warms_up_from_zero_sets_every_rate(schedule):
    def multiplier(done):
        return min(done / 4, 1)

    schedulers = []
    rates = []

    def make(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        schedulers.append(torch.optim.lr_scheduler.LambdaLR(optimizer, multiplier))
        return optimizer

    def callback(info):
        rates.append(info.lr)
        for scheduler in schedulers:
            scheduler.step()

    actual = run(optimizer=make, callback=callback, schedule=schedule)
    assert rates == pytest.approx([0.1 * multiplier(done) for done in range(12)])
    assert_same(weights(actual), weights(run(lr=0.1, schedule=multiplier, warmup_steps=0)))


def test_a_rate_on_a_trials_optimizer_alone_is_refused():
    make, made = keeping(torch.optim.SGD)
    with pytest.raises(farflung.BadInputError, match="an optimizer that steps no node"):
        run(optimizer=make, callback=at(3, lambda info: made[0].param_groups[0].update(lr=0.01)))


@pytest.mark.slow
def test_a_repeated_comparison_leaves_a_stopped_run_stopped(tmp_path):
    options = {"model": perceptron, "train_data": DATA, "val_data": DATA, "max_steps": 12, "progress": False}
    for _ in range(3):
        farflung.compare("ddp", callback=at(5, farflung.StepInfo.stop), out=tmp_path, **options)
        (summary,) = tmp_path.glob("*/summary.json")
        assert read_summary(summary.parent)["steps"] == 5


def test_a_scheduler_of_an_earlier_rounds_optimizer_is_refused():
    make, callback = with_plateaus(torch.optim.SGD)
    with pytest.raises(farflung.BadInputError, match="an optimizer that steps no node"):
        run(optimizer=make, callback=callback, **WAYS["sampled"])


@pytest.mark.usefixtures("two_threads")
def test_a_rate_that_reaches_only_some_shared_optimizers_is_refused():
    make, made = keeping(torch.optim.SGD)
    with pytest.raises(farflung.BadInputError, match="only some optimizers"):
        run(Scaled, optimizer=make, callback=at(3, lambda info: made[-1].param_groups[0].update(lr=0.01)))


def clip(optimizer, *_):
    nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], 0.2)


def clipping(parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def test_a_global_optimizer_hook_sees_one_node_at_a_time():
    expected = weights(run(optimizer=clipping))
    with register_optimizer_step_pre_hook(clip):
        assert_same(weights(run(optimizer="sgd", lr=0.1)), expected)


def test_a_patched_step_sees_one_node_at_a_time(monkeypatch):
    expected = weights(run(optimizer=clipping))
    stock = torch.optim.SGD.step

    @functools.wraps(stock)
    def step(optimizer):
        clip(optimizer)
        return stock(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", step)
    assert_same(weights(run(optimizer="sgd", lr=0.1)), expected)


def test_a_hook_that_comes_too_late_for_shared_optimizers_is_refused():
    handles = []
    try:
        with pytest.raises(farflung.BadInputError, match="Add the hook before the run"):
            run(callback=at(3, lambda info: handles.append(register_optimizer_step_pre_hook(clip))))
    finally:
        handles[0].remove()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"devices_per_node": 2, "sharding": "weights", "model": problem.plain_model}])
def test_a_callback_acts_on_worker_processes_as_on_its_own(workers, layout):
    def acted(workers, **options):
        models = []

        def callback(info):
            models.append(dict(info.consensus().state_dict()))
            info.log("twice", 2 * info.step)
            if info.step == 5:
                info.stop()

        finished = in_workers(workers, callback, **options)
        assert [(row["step"], row["twice"]) for row in finished.rows] == [(step, 2 * step) for step in range(1, 6)]
        assert_same(models[-1], dict(finished.model.state_dict()))
        return models

    assert_same(acted(workers, **layout), acted(None, model=layout.get("model", problem.stateful_model)))


@pytest.mark.slow
def test_what_cannot_reach_worker_processes_is_refused_and_the_run_is_saved(workers, tmp_path):
    settings = types.SimpleNamespace(weight=1.0)
    make, on_plateau = with_plateaus(torch.optim.SGD)
    options = {"loss": lambda *both: settings.weight * cross_entropy(*both), "optimizer": make}
    callbacks = {
        "has changed settings": at(5, lambda info: setattr(settings, "weight", 2.0)),
        "has changed the optimizer": on_plateau,
        "info.modules has the nodes of your own process": at(5, lambda info: info.modules),
    }
    for number, (message, callback) in enumerate(callbacks.items()):
        with pytest.raises(farflung.BadInputError, match=message):
            in_workers(workers, callback, out=tmp_path / str(number), max_steps=500, **options)
        assert any((tmp_path / str(number) / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_change_to_data_that_loader_workers_read_is_refused():
    class Growing(torch.utils.data.Dataset):
        noise = 0.0

        def __len__(self):
            return len(DATA)

        def __getitem__(self, index):
            return DATA[index][0] + self.noise, DATA[index][1]

    data = Growing()
    with pytest.raises(farflung.BadInputError, match="the loader workers read their own copies"):
        train(perceptron, data, loader_workers=1, max_steps=4, callback=at(2, lambda info: setattr(data, "noise", 1)))


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["older", "newer"])
def test_workers_get_torchs_settings(workers, interface):
    def settings_seen(*both):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            loss = cross_entropy(*both)
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return loss, {"tf32": float(is_tf32), "benchmark": float(torch.backends.cudnn.benchmark)}

    def seen():
        summary = in_workers(workers, None, loss=settings_seen, max_steps=1).summary
        return summary["val_tf32"], summary["val_benchmark"]

    before = torch_settings()
    try:
        torch.backends.cudnn.benchmark = True
        if interface == "older":
            torch.set_float32_matmul_precision("high")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert seen() == (1, 1)
    finally:
        apply_torch_settings(before)
    assert torch_settings() == before
    assert seen() == (0, 0)
