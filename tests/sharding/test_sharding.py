"""A sharded node against an unsharded one, on four real processes that all the cases share."""

import functools
import os
import shutil
import time

import pytest
import safetensors.torch
import sharded_models
import torch
import torchvision
from helpers import assert_same, read_metrics, seeded
from sharded_models import Cases, convolutional, operations, random_windows, with_odd_weights
from torch import nn
from torch.utils.data import TensorDataset

import farflung
from farflung.config.options import Options
from farflung.launch.launcher import run_to_end
from farflung.models.gpt import GPT
from farflung.models.vit import ViT
from farflung.strategies.catalog import STRATEGIES
from farflung.testing.problem import run, samples, stateful_model

ALL = ["batch", "spatial", "conv", "linear"]
EACH_AND_ALL = [*([mode] for mode in ALL), ALL]
TOLERANCE = 1e-9

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using padding='same'")]


def one_step(model, data, workers=None, **options):
    """After one step of SGD at rate 1, the weights differ as the gradients do."""
    settings = {"strategy": "ddp", "optimizer": "sgd", "lr": 1.0, "schedule": "constant", "num_nodes": 1}
    settings |= {"max_steps": 1, "batch_size": len(data), "engine": "loop", "progress": False, "device": "cpu"}
    result = run_to_end(Options(model=model, train_data=data, **settings | options), time.time(), workers)
    return {"loss": torch.tensor(result.summary["train_loss"], dtype=torch.float64), **result.model.state_dict()}


def assert_same_step(model, data, workers, shardings, **options):
    expected = one_step(model, data, **options)
    assert any(not torch.equal(expected[name], value) for name, value in model.named_parameters())
    for sharding in shardings:
        assert_same(one_step(model, data, workers, devices_per_node=4, **sharding, **options), expected, TOLERANCE)


def assert_same_cases(cases, workers, shardings):
    model = seeded(lambda: Cases(cases()))
    assert_same_step(model, [0], workers, shardings, loss=lambda model, batch: model())


def images(count, side):
    pixels = torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    return TensorDataset(pixels, torch.arange(count) % 10)


def by_modes(*choices):
    return [{"sharding": modes} for modes in choices]


@pytest.mark.parametrize(
    ("name", "side", "choices"), [("squeezenet1_1", 45, EACH_AND_ALL), ("resnet18", 40, [["spatial"], ALL])]
)
def test_torchvision_models_get_the_unsharded_loss_gradients_and_statistics(name, side, choices, workers):
    model = seeded(lambda: torchvision.models.get_model(name, num_classes=10))
    assert_same_step(model, images(5, side), workers, by_modes(*choices))


@pytest.mark.parametrize("mesh", ["4x1x1", "1x4x1", "1x1x4", "1x2x2", "2x1x2"])
def test_windows_of_any_geometry_are_exact(mesh, workers):
    seed = int(mesh.replace("x", ""))
    modes = ["batch", "spatial", "conv"][: 2 + seed % 2]
    assert_same_cases(lambda: random_windows(seed, 60), workers, [{"sharding": modes, "mesh": mesh}])


def test_mixed_operands_views_and_changes_in_place_are_exact(workers):
    lines = [{"sharding": ["spatial"], "mesh": mesh} for mesh in ("1x4x1", "1x1x4")]
    assert_same_cases(operations, workers, [*by_modes(*EACH_AND_ALL), *lines])


def test_transformers_are_exact(workers):
    choices = by_modes(["batch"], ["linear"], ALL)
    vit = seeded(lambda: ViT((3, 8, 8), width=8, depth=1, heads=2, dropout=0.2))
    assert_same_step(vit, images(6, 8), workers, choices)
    tokens = torch.randint(11, (6, 5), generator=torch.Generator().manual_seed(0))
    gpt = seeded(lambda: GPT(11, 5, width=8, depth=2, heads=2, dropout=0.2))
    text = [{"input_ids": row, "labels": row} for row in tokens]
    assert_same_step(gpt, text, workers, choices, activation_checkpointing=True)


def test_a_split_batch_stays_split_through_a_transformer(workers):
    def loss(model, batch):
        tokens = model.blocks(model.embedding(batch))
        assert len(tokens.local) == 2
        return tokens.square().mean()

    def inside(depth):
        settings = {"strategy": "ddp", "num_nodes": 1, "devices_per_node": 4, "max_steps": 1, "progress": False}
        model, data = GPT(11, 400, width=4, depth=depth, heads=2), torch.zeros(8, 400, dtype=torch.int64).unbind()
        result = run_to_end(Options(model=model, train_data=list(data), loss=loss, **settings), time.time(), workers)
        return result.summary["other_bytes_per_node"]["inside_node"]

    # Another block adds only its gradients' traffic, which is less than one gather of its activations.
    assert 0 < inside(2) - inside(1) < 8 * 400 * 4 * 4


def test_checkpointed_blocks_update_their_statistics_once(workers):
    blocks = torchvision.models.resnet.BasicBlock
    model = seeded(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), blocks(4, 4), blocks(4, 4), nn.Flatten(), nn.Linear(36, 10))
    )
    expected = one_step(model, images(3, 5))
    assert expected["1.bn1.num_batches_tracked"] == 1
    for sharding in ("spatial", ALL):
        options = {"devices_per_node": 4, "sharding": sharding, "activation_checkpointing": True}
        assert_same(one_step(model, images(3, 5), workers, **options), expected, TOLERANCE)


def test_spatial_sharding_cuts_what_backward_keeps_threefold(workers):
    def kept_bytes(model, batch):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model(batch[0])
        for weight in model.parameters():
            storages.pop(weight.untyped_storage().data_ptr(), None)
        return output.sum() * 0 + sum(storages.values())

    measure = functools.partial(one_step, torchvision.models.resnet18(), images(2, 224), loss=kept_bytes)
    assert measure()["loss"] > 3 * measure(workers, devices_per_node=4, sharding="spatial")["loss"]


SHORT_ROUNDS = {"fedavg": {"h": 3, "island_size": 2}, "sparta": {"p": 0.2}, "diloco-sparta": {"h": 3, "p": 0.2}}


def strategy(name):
    kind = STRATEGIES.entries[name]
    return kind(**SHORT_ROUNDS.get(name, {"h": 3} if hasattr(kind, "h") else {}))


def train(name, workers=None, **options):
    # Adam would blow up the rounding noise in the gradient of a bias before BatchNorm, which is truly zero.
    optimizer = (
        {} if STRATEGIES.entries[name].own_update or name == "muloco" else {"optimizer": {"name": "adamw", "eps": 1e-3}}
    )
    settings = {"model": convolutional, "num_nodes": 2, "clip_norm": 0.5, "max_steps": 7, "batch_size": 5}
    return run(strategy(name), workers, **settings | optimizer | options)


def assert_same_run(actual, expected):
    assert_same([actual.consensus, *actual.nodes], [expected.consensus, *expected.nodes], TOLERANCE)
    assert actual.traffic == expected.traffic
    for key in ("val_loss", "val_accuracy", "node_val_loss", "val_samples", "parameters", "trainable_parameters"):
        assert actual.summary[key] == pytest.approx(expected.summary[key], abs=TOLERANCE)


@pytest.mark.parametrize("name", ["ddp", "diloco", "sparta", "dpsgd", "fedavg"])
def test_two_nodes_of_two_devices_equal_two_unsharded_nodes(name, workers):
    expected = train(name)
    assert expected.summary["other_bytes_per_node"]["inside_node"] == 0
    for sharding in (["batch"], ["spatial", "conv", "linear"]):
        sharded = train(name, workers, devices_per_node=2, sharding=sharding)
        assert_same_run(sharded, expected)
        assert sharded.summary["other_bytes_per_node"]["inside_node"] > 0


@pytest.mark.parametrize("name", ["demo", "powersgd", "muloco", "async-diloco"])
def test_strategies_that_need_whole_tensors_get_them(name, workers):
    model = stateful_model  # No gradient of it is zero, where DeMo would take the sign of rounding noise.
    expected = train(name, model=model)
    for sharding in ("spatial", ["spatial", "weights"] if name == "demo" else ["batch", "linear"]):
        assert_same_run(train(name, workers, model=model, devices_per_node=2, sharding=sharding), expected)


def test_shampoo_gets_whole_tensors(workers):
    options = {"optimizer": {"name": "shampoo", "epsilon": 1e-3, "grafting": "sgd", "precondition_frequency": 2}}
    assert_same_run(train("ddp", workers, devices_per_node=2, **options), train("ddp", **options))


def test_a_layer_may_change_its_sharded_weight(workers):
    class Clamped(nn.Linear):
        def forward(self, inputs):
            self.weight.data.clamp_(-0.05, 0.05)
            return super().forward(inputs)

    options = {"model": lambda: nn.Sequential(nn.Flatten(), Clamped(50, 3)), "max_steps": 2, "val_data": None}
    assert_same(
        train("diloco", workers, devices_per_node=2, sharding="linear", **options).nodes,
        train("diloco", **options).nodes,
    )


def test_devices_that_hold_several_nodes_with_every_kind_of_output(workers, tmp_path):
    options = {"model": with_odd_weights, "num_nodes": 3, "micro_batch_size": 3, "bn_batches": 2, "export_nodes": True}
    options |= {"diagnostics_interval": 2, "snapshot_interval": 4, "outages": {1: [1]}, "val_interval": 3}
    expected = train("diloco", out=tmp_path / "a", **options)
    assert_same_run(train("diloco", workers, out=tmp_path / "b", devices_per_node=2, sharding=ALL, **options), expected)
    files = ["model", "nodes/node-00002", "snapshots/step-00000004", "checkpoints/step-00000007/model"]
    assert_same(*([safetensors.torch.load_file(tmp_path / run / f"{f}.safetensors") for f in files] for run in "ba"))
    keys = ("consensus_distance", "grad_norm", "weight_norm", "weight_correlation")
    ours, theirs = ([row[key] for row in read_metrics(tmp_path / run) for key in keys if key in row] for run in "ba")
    assert len(ours) == 12
    assert ours == pytest.approx(theirs, abs=TOLERANCE)


@pytest.mark.parametrize("name", ["ddp", "diloco", "qg-dsgdm"])
def test_a_checkpoint_resumes_with_any_sharding(name, workers, tmp_path):
    dealt, tiled = {"devices_per_node": 4, "sharding": ALL}, {"devices_per_node": 2, "sharding": "spatial"}
    options = {"model": with_odd_weights, "schedule_steps": 8, "resume": True, "out": tmp_path / "a"}
    train(name, max_steps=2, **options)
    train(name, workers, max_steps=4, **dealt, **options)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(name, workers, max_steps=5, **tiled, **options)
    expected = train(name, model=with_odd_weights, max_steps=8)
    assert_same_run(train(name, workers, max_steps=8, **tiled | {"sharding": "linear"}, **options), expected)
    unsharded = train(name, max_steps=8, **options | {"out": tmp_path / "b"})
    assert_same_run(unsharded, expected)
    assert unsharded.summary["engine"] == expected.summary["engine"]


def test_weight_modes_leave_each_device_its_share_of_weights_and_optimizer_state(workers):
    class Weighing(farflung.strategies.Stage):
        elementwise = True

        def __call__(self, ctx):
            state = [value for state in ctx.optimizers.state(0) for value in state.values()]
            ctx.findings["held"] = sum(t.untyped_storage().nbytes() for t in (ctx.params, ctx.grads, *state))

    class Weighed(farflung.FedAvg):
        def stages(self):
            return [*super().stages(), Weighing()]

    options = {"model": "lenet5", "train_data": images(8, 28), "val_data": None, "num_nodes": 1, "max_steps": 1}
    options["optimizer"] = "adamw"
    sharded = run(Weighed(), workers, devices_per_node=4, sharding=["conv", "linear"], **options).summary
    assert run(Weighed(), **options).summary["held"] > 3.9 * sharded["held"]
    assert sharded["sharding"]["weight_bytes_per_device"] < 8 * sharded["parameters"] / 3.9


def test_mixed_precision_agrees_on_overflows(workers):
    options = {"dtype": "float32", "autocast": "fp16", "loss_scale": 2.0**24, "optimizer": "sgd", "max_steps": 2}
    sharded = train("ddp", workers, devices_per_node=2, sharding=ALL, **options)
    assert_same(sharded.consensus, train("ddp", **options).consensus, 5e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sharded_models.Doubled.apply, r"its own autograd.Function \(Doubled\)"),
        (sharded_models.penalised, "grad on a tensor that is split"),
    ],
)
def test_what_cannot_be_exact_is_refused(function, message, workers):
    def loss(model, batch):
        with pytest.raises(farflung.BadInputError, match=message):  # A failed run would cost new processes.
            model()
        return model.inputs[0].sum() * 0 + 7

    model = seeded(lambda: Cases([((4, 2, 4, 4), function)]))
    assert one_step(model, [0], workers, devices_per_node=4, loss=loss)["loss"] == 7


def test_a_loss_that_differentiates_the_model_is_refused(workers):
    def penalty(model, batch):
        inputs = batch[0].requires_grad_()
        with pytest.raises(farflung.BadInputError, match="takes derivatives of the model itself"):
            torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return model(inputs).sum() * 0 + 7

    assert one_step(seeded(convolutional), samples(4), workers, devices_per_node=4, loss=penalty)["loss"] == 7


def test_devices_that_read_different_batches_end_the_run(workers):
    def collate(samples):
        return torch.full((4, 2, 5, 5), float(os.getpid())), torch.arange(4) % 3

    with pytest.raises(farflung.BadInputError, match="must each read the same batch"):
        one_step(seeded(convolutional), samples(4), workers, devices_per_node=4, collate=collate)


def test_a_split_weight_that_is_kept_in_a_list_ends_the_run():
    def penalised(model, batch):
        return model(batch[0]).sum() + model.decayed[0].square().sum()

    model = seeded(convolutional)
    model.decayed = [model[0].weight]
    with pytest.raises(farflung.BadInputError, match=r"reaches 0\.weight through a list"):
        one_step(model, samples(4), devices_per_node=2, sharding="conv", loss=penalised)
