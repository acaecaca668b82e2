"""A user's parameters, optimizers, batches and buffers behave as they do in plain PyTorch."""

import collections
import copy
import dataclasses
import types
from functools import partial

import pytest
import schedulefree
import torch
from helpers import (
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
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset, TensorDataset, default_collate

import farflung
from farflung import FedAvg

SGD = partial(torch.optim.SGD, lr=0.1)
IN_WORKERS = pytest.param(2, marks=pytest.mark.slow)


class Sturdy(nn.Parameter):
    pass


def odd_parameters():
    def halve(parameter):
        parameter.grad.mul_(0.5)

    model = perceptron()
    model[2].bias = Sturdy(model[2].bias.data)
    model[0].bias.no_decay = True
    model[0].bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[2].weight.register_post_accumulate_grad_hook(halve)
    nn.utils.parametrizations.weight_norm(model[0])
    return model


def by_tag(parameters):
    groups = collections.defaultdict(list)
    for parameter in parameters:
        groups[0 if hasattr(parameter, "no_decay") or isinstance(parameter, Sturdy) else 0.5].append(parameter)
    return torch.optim.AdamW([{"params": group, "weight_decay": decay} for decay, group in groups.items()], lr=0.05)


@pytest.mark.parametrize("processes", [1, IN_WORKERS])
def test_parameters_keep_their_class_attributes_hooks_and_parametrizations(processes, monkeypatch):
    _, found = train_nodes(odd_parameters(), shards_of(), optimizer=by_tag, strategy=FedAvg(h=4), processes=processes)
    with monkeypatch.context() as patch:
        patch.setattr(copy, "deepcopy", lambda model: odd_parameters())  # A copy would lose what is tested.
        expected = plain_nodes(None, shards_of(), on_all(by_tag), h=4)
    assert_same(found, expected)


def test_each_nodes_optimizer_has_its_own_hooks():
    def make(parameters):
        def normalize(optimizer, *call):
            tensors = optimizer.param_groups[0]["params"]
            norm = torch.cat([each.data.flatten() for each in tensors]).norm()
            for each in tensors:
                each.data.div_(norm)

        (optimizer := SGD(parameters)).register_step_post_hook(normalize)
        return optimizer

    _, found = train_nodes(perceptron(), shards_of(), optimizer=make, strategy=FedAvg(h=4))
    assert_same(found, plain_nodes(perceptron(), shards_of(), on_all(make), h=4))


def test_an_optimizer_with_modes_is_evaluated_and_exported_in_eval_mode_and_resumes(tmp_path):
    data, make, plain = points(16), partial(schedulefree.AdamWScheduleFree, lr=0.05), perceptron()
    (optimizer := make(plain.parameters())).train()
    for _ in range(9):
        optimizer.zero_grad()
        cross_entropy(plain, data.tensors).backward()
        optimizer.step()
    optimizer.eval()
    run = partial(
        train, perceptron(), data, data, optimizer=make, num_nodes=1, batch_size=16, strategy=farflung.FedAvg(h=100)
    )
    whole = run(max_steps=9)
    assert_same(whole.model.state_dict(), plain.state_dict())
    assert whole.summary["node_val_loss"] == pytest.approx(cross_entropy(plain, data.tensors).item())
    run(max_steps=4, val_interval=1, out=tmp_path)
    assert_same(run(max_steps=9, out=tmp_path, resume=True).model.state_dict(), whole.model.state_dict(), 0)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    y: torch.Tensor


class Fields(collections.UserDict):
    x, y = property(lambda self: self["x"]), property(lambda self: self["y"])


@pytest.mark.parametrize("kind", [Slotted, types.SimpleNamespace, Fields, collections.namedtuple("Pair", "x y")])
def test_batches_keep_their_type_and_are_cast(kind):
    def loss(model, batch):
        assert type(batch) is kind
        return cross_entropy(model, (batch.x, batch.y))

    def collate(samples):
        return kind(**dict(zip("xy", default_collate(samples), strict=True)))

    run = partial(train, perceptron(), points(32), points(8), dtype="float32")
    assert_same(run(collate=collate, loss=loss).model.state_dict(), run().model.state_dict(), 1e-6)


def compiled_method(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_layer(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


@pytest.mark.parametrize("compiled", [partial(torch.compile, backend="eager"), compiled_method, compiled_layer])
def test_a_compiled_module_trains_and_keeps_its_plain_names(compiled, tmp_path):
    with pytest.warns(UserWarning, match="compile=True"):
        train(compiled(perceptron()), points(32), out=tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), train(perceptron(), points(32)).model.state_dict())


def test_wrap_takes_the_mean_of_a_model_with_a_compiled_layer():
    model = compiled_layer(perceptron())
    optimizer = farflung.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert_same(optimizer.consensus(), dict(model.state_dict()), 0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = perceptron().float(), seeded(lambda: nn.Linear(3, 3))

    def forward(self, inputs):
        return self.wide(self.narrow(inputs.float()).double())


@pytest.mark.parametrize(("strategy", "h"), [("ddp", None), (FedAvg(h=4), 4)])
def test_weights_of_mixed_types_keep_them_and_resume(strategy, h, tmp_path):
    run = partial(train_nodes, Mixed(), shards_of(), optimizer=SGD, strategy=strategy)
    result, found = run()
    assert_same(found, plain_nodes(Mixed(), shards_of(), on_all(SGD), h=h), 1e-6)
    assert [each.dtype for each in result.model.parameters()] == [each.dtype for each in Mixed().parameters()]
    run(max_steps=3, out=tmp_path)
    assert_same(run(out=tmp_path, resume=True)[1], found, 0)


@pytest.mark.parametrize("weights", [[1.0, 3.0, 16.0], [0.01, 0.03, 0.16]])
@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_sum_of_class_weights_is_a_count(weights, micro_batch_size):
    weights, shards = torch.tensor(weights, dtype=torch.float64), shards_of(2)

    def mean(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], weight=weights)

    options = {"optimizer": SGD, "strategy": "ddp", "max_steps": 1, "micro_batch_size": micro_batch_size}
    result, _ = train_nodes(perceptron(), shards, loss=lambda m, b: (mean(m, b), weights[b[1]].sum()), **options)
    optimizer = SGD((plain := perceptron()).parameters())
    mean(plain, [torch.cat(pair) for pair in zip(shards[0][:4], shards[1][:4], strict=True)]).backward()
    optimizer.step()
    assert_same(result.model.state_dict(), plain.state_dict())


def test_a_stream_is_told_the_number_of_each_pass():
    class Stream(IterableDataset):
        def set_epoch(self, epoch):
            epochs.append(epoch)

        def __iter__(self):
            return iter(points(16))

    epochs = []
    train(perceptron(), Stream(), max_steps=3)
    assert epochs == [0, 1, 2]


def inverse(done, power=1.0):
    return (done + 1) ** -power


def test_a_schedule_by_import_path_takes_the_steps_completed():
    rates, schedule = [], {"name": f"{__name__}.inverse", "power": 2}
    train(perceptron(), points(32), schedule=schedule, lr=1, max_steps=3, callback=lambda info: rates.append(info.lr))
    assert rates == pytest.approx([1, 1 / 4, 1 / 9])


class Tabled(nn.Linear):
    def __init__(self, adds):
        super().__init__(6, 3)
        self.adds = adds
        self.register_buffer("table", torch.linspace(0.1, 1, 6), persistent=False)
        self.register_buffer("phases", torch.full((6,), 1j))

    def forward(self, inputs):
        return super().forward(inputs + (self.table if self.adds else self.table.cos().to(inputs.dtype)))


@pytest.mark.parametrize(("adds", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_dtype_spares_complex_numbers_and_the_computed_tables_that_it_can(adds, dtype):
    model = train(Tabled(adds), points(32), dtype="bfloat16").model
    assert (model.weight.dtype, model.table.dtype) == (torch.bfloat16, dtype)
    assert torch.equal(model.phases, torch.full((6,), 1j))


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_complex_weights_are_refused(dtype):
    with pytest.raises(farflung.BadInputError, match="weight is complex"):
        train(nn.Linear(6, 3, dtype=torch.complex64), points(32), dtype=dtype)


class OwnSpectralNorm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.register_buffer("left_u", torch.randn(layer.out_features))

    def forward(self, inputs):
        weight = self.layer.weight
        if self.training:
            self.left_u = functional.normalize(weight @ (weight.T @ self.left_u), dim=0).detach()
        return self.layer(inputs) / (weight.T @ self.left_u).norm()


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, OwnSpectralNorm])
def test_the_consensus_gets_the_singular_vectors_of_its_own_weights(norm):
    model = seeded(lambda: nn.Sequential(*(norm(nn.Linear(6, 6)) for _ in range(3)), nn.Linear(6, 3)))
    result = train(model, points(64), val := points(32, seed=1), strategy=farflung.DiLoCo(h=5), lr=0.1, max_steps=10)
    given = cross_entropy(result.model, val.tensors).item()
    for _ in range(300):
        result.model.train()(val.tensors[0])
    assert result.summary["val_loss"] == pytest.approx(given)
    assert given == pytest.approx(cross_entropy(result.model.eval(), val.tensors).item(), rel=0.01)


class Remembering(nn.Sequential):
    def __init__(self):
        super().__init__(*perceptron())
        for name, value in {"mask": torch.ones(6), "codes": torch.ones(2, 6), "mean": torch.zeros(6)}.items():
            self.register_buffer(name, value.double(), persistent=name != "mean")

    def forward(self, inputs):
        self.mask, self.mean = (inputs[0] > inputs[0].median()).double(), inputs[0].clone()
        self.codes = functional.normalize(inputs[:2])
        return super().forward(inputs)


def test_masks_stay_masks_unit_rows_stay_unit_and_unsaved_buffers_reach_the_result():
    model = train_nodes(Remembering(), shards := shards_of())[0].model
    assert sorted(model.mask.tolist()) == [0, 0, 0, 1, 1, 1]
    assert_same(model.codes.norm(dim=1), torch.ones(2, dtype=torch.float64))
    assert_same(model.mean, torch.stack([shard[20][0] for shard in shards]).mean(0))


def ignoring(label):
    return lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1], ignore_index=label)


def masking(label, counts):
    """By hand, so that no call of torch's cross-entropy shows which labels count."""

    def loss(model, batch):
        kept = batch[1] != label
        mean = -model(batch[0])[kept].log_softmax(1).gather(1, batch[1][kept, None]).mean()
        return (mean, kept.sum()) if counts else mean

    return loss


@pytest.mark.parametrize(
    ("label", "loss", "known"),
    [(0, ignoring(0), True), (255, ignoring(255), True), (-1, masking(-1, False), False), (0, masking(0, True), False)],
)
def test_accuracy_leaves_out_the_labels_that_the_loss_ignores_or_is_left_out(label, loss, known):
    inputs, labels = points(32).tensors
    labels = labels.where(labels != 0, label)
    data = TensorDataset(inputs, labels)
    result = train(perceptron(), data, data, loss=loss, num_nodes=1, batch_size=32)
    right = (result.model(inputs).argmax(1) == labels)[labels != label].double().mean().item()
    assert result.summary["val_accuracy"] == (pytest.approx(right) if known else None)


class Assigning(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad.clamp(-0.05, 0.05)
            parameter.data = parameter.data - self.param_groups[0]["lr"] * parameter.grad
        self.zero_grad()


@pytest.mark.parametrize("h", [None, 2])
def test_an_optimizer_may_assign_data_and_gradients(h):
    _, nodes = train_nodes(perceptron(), shards_of(), optimizer=Assigning, strategy=FedAvg(h=h) if h else "ddp")
    assert_same(nodes, plain_nodes(perceptron(), shards_of(), on_all(Assigning), h=h))


def test_a_wrapped_optimizer_that_assigns_data_still_takes_the_outer_step():
    model, outer = perceptron(), partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
    optimizer = farflung.wrap(
        model, inner := Assigning(model.parameters()), farflung.DiLoCo(h=2, outer_optimizer=outer)
    )
    for start in range(0, 24, 4):
        cross_entropy(model, shards_of(1)[0][start : start + 4]).backward()
        optimizer.step()
    assert_same([model.state_dict()], plain_nodes(perceptron(), shards_of(1), on_all(Assigning), h=2, outer=outer))
    cross_entropy(model, points(4)[:]).backward()
    with pytest.raises(farflung.BadInputError, match="run no strategy"):
        inner.step()


def test_an_optimizer_keeps_a_change_to_its_own_rate():
    class Halving(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["lr"] /= 2

    _, nodes = train_nodes(perceptron(), shards_of(), optimizer=partial(Halving, lr=0.1), strategy=FedAvg(h=2))
    assert_same(nodes, plain_nodes(perceptron(), shards_of(), on_all(SGD), h=2, schedule=lambda done: 0.5**done))


class Counting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= self.steps
        super().step()

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)


def looking_ahead(parameters):
    from timm.optim import Lookahead

    return Lookahead(torch.optim.Adam(parameters), k=2)


@pytest.mark.parametrize("optimizer", [Counting, looking_ahead])
def test_an_optimizer_resumes_with_state_that_it_keeps_elsewhere(optimizer, tmp_path):
    run = partial(train, perceptron(), points(32), optimizer=optimizer)
    run(max_steps=3, out=tmp_path)
    assert_same(run(out=tmp_path, resume=True).model.state_dict(), run().model.state_dict(), 0)


class Methodical(nn.Module):
    """Its buffer and its mode matter, a hook keeps its features, and a parameter carries a running mean."""

    def __init__(self):
        super().__init__()
        self.layers, self.features = perceptron(), {}
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64))
        self.layers[1].register_forward_hook(self.keep)

    def keep(self, layer, inputs, output):
        self.features["hidden"] = output.square().mean()

    def scale(self, outputs):
        return outputs * self.calls.clone() * (2 if self.training else 1)

    def forward(self, inputs):
        self.calls += 1
        return self.scale(self.layers(inputs)) * self.features.pop("hidden")


def with_lambdas():
    model = Methodical()
    model.scale = lambda outputs: Methodical.scale(model, outputs)
    model.layers[1] = nn.Tanh()
    model.layers[1].register_forward_hook(lambda *call: Methodical.keep(model, *call))
    return model


@pytest.mark.parametrize("processes", [1, IN_WORKERS])
def test_lambdas_refer_to_each_nodes_own_model(processes, two_threads):
    model = with_lambdas()
    result, nodes = train_nodes(model, shards_of(), optimizer=SGD, strategy=FedAvg(h=2), processes=processes)
    assert_same(nodes, plain_nodes(Methodical(), shards_of(), on_all(SGD), h=2))
    assert (model.calls, result.model.scale(1), result.summary["engine"]["fallbacks"]) == (0, 6, [])


def test_each_node_has_its_own_tensors_on_its_parameters(two_threads):
    def smoothed(model):
        model[0].bias.mean = torch.zeros(8, dtype=torch.float64)
        model[0].bias.register_post_accumulate_grad_hook(smooth)
        return SGD(model.parameters())

    def smooth(parameter):
        parameter.grad.copy_(parameter.mean.lerp_(parameter.grad, 0.1))

    smoothed(model := perceptron())
    _, nodes = train_nodes(model, shards_of(), optimizer=SGD, strategy=FedAvg(h=2))
    assert_same(nodes, plain_nodes(perceptron(), shards_of(), smoothed, h=2))


def test_tensors_that_only_share_memory_are_refused():
    model = perceptron()
    model.register_buffer("first", model[0].weight.data)
    with pytest.raises(farflung.BadInputError, match=r"first shares its memory with the parameter 0\.weight"):
        train(model, points(16))


@pytest.mark.parametrize("change", ["add", "replace", "roll"])
def test_a_model_that_rebuilds_itself_or_rolls_a_frozen_queue_is_stopped(change):
    def loss(model, batch):
        if change == "roll":
            model.queue.data.copy_(model.queue.roll(1))
        else:
            model.add_module(
                "2" if change == "replace" else "more", nn.Linear(*(8, 3) if change == "replace" else (3, 3)).double()
            )
        return cross_entropy(model, batch)

    model = perceptron()
    model.queue = nn.Parameter(torch.arange(3.0), requires_grad=False)
    with pytest.raises(farflung.FarflungError, match="parameter queue" if change == "roll" else "added or replaced"):
        train(model, points(16), loss=loss)


def test_accuracy_follows_the_labels_that_the_loss_goes_by():
    def loss(model, batch):
        return functional.cross_entropy(model(batch[0])[batch[1] > 0], 2 - batch[1][batch[1] > 0])

    inputs, labels = points(64).tensors
    result = train(perceptron(), points(64), points(64), loss=loss, engine="loop", batch_size=16)
    right = result.model(inputs).argmax(1) == 2 - labels
    assert result.summary["val_accuracy"] == pytest.approx(right[labels > 0].double().mean().item())
