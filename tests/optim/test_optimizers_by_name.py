"""The optimizers that have a name, in runs and on the command line, and resnet20."""

import copy
import functools

import pytest
import torch
import yaml
from helpers import assert_same, cross_entropy, on_all, perceptron, plain_nodes, points, shards_of, train_nodes
from safetensors.torch import load_file

import farflung
from farflung.cli.main import main
from farflung.models.resnet import resnet20
from farflung.optim.muon import MuonWithAdamW

RUN = "train --model mlp --strategy ddp --num-nodes 2 --batch-size 4 --schedule-steps 4 --val-size 8 --device cpu"
SMALL = "--optimizer.precondition-frequency 2 --optimizer.max-preconditioner-dim 32"


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("choice", "recorded"),
    [
        (f"shampoo {SMALL}", {"method": "eigen", "grafting": None, "precondition_frequency": 2}),
        (f"shampoo {SMALL} --optimizer.grafting none --strategy.shampoo-gather parameters", {"grafting": "none"}),
        (
            f"soap {SMALL} --optimizer.grafting none --optimizer.preconditioner-dtype fp64",
            {"method": "qr_corrected", "grafting": "none", "preconditioner_dtype": "fp64"},
        ),
        ("adam --optimizer.betas 0.8,0.9", {"betas": [0.8, 0.9]}),
        ("adagrad", {}),
        ("muon --optimizer.ns-steps 1", {"ns_steps": 1}),
    ],
    ids=["shampoo", "shampoo-ungrafted", "soap", "adam", "adagrad", "muon"],
)
def test_a_run_by_name_is_repeated_by_its_config_and_resumes(choice, recorded, workdir):
    assert main(f"{RUN} --optimizer {choice} --max-steps 4 --out whole".split()) == 0
    config = yaml.safe_load((workdir / "whole/config.yaml").read_text())
    assert config["optimizer"] == choice.split()[0]
    assert {name: config[f"optimizer.{name}"] for name in recorded} == recorded
    assert main(["train", "--config", "whole/config.yaml", "--max-steps=2", "--schedule-steps=4", "--out=parts"]) == 0
    halfway = copy.deepcopy(weights(workdir / "parts"))
    assert main(["resume", "parts", "--max-steps", "4"]) == 0
    assert_same(weights(workdir / "parts"), weights(workdir / "whole"), 0)
    assert not any(torch.equal(halfway[name], tensor) for name, tensor in weights(workdir / "whole").items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer shampoo --optimizer.beta2 2", "optimizer.beta2 cannot be '2'"),
        ("--optimizer shampoo --optimizer.preconditioner-dtype int8", "'bf16', 'fp16', 'fp32' or 'fp64'"),
        ("--optimizer soap --optimizer.tolerance 0.1", "optimizer.tolerance applies when"),
        ("--optimizer adamw --optimizer.grafting sgd", "an option of shampoo, soap"),
        ("--optimizer adamw --strategy.shampoo-gather updates", "need the optimizer shampoo or soap"),
        ("--optimizer soap --strategy.shampoo-group-size 3", "2 nodes make no whole groups of 3"),
        ("--model resnet20 --optimizer muon --optimizer.ns-steps 0", "optimizer.ns_steps cannot be"),
    ],
)
def test_the_command_refuses_bad_options(options, message, refusal):
    assert message in refusal(*f"{RUN} --max-steps 2 {options}".split())


class MuonAndAdamW(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), {"lr": lr})
        matrices, others = parameters[:1], parameters[1:]  # The perceptron's other matrix is its head.
        muon = torch.optim.Muon(matrices, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        self.parts = muon, torch.optim.AdamW(others, lr)

    def step(self):
        for part in self.parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()


@pytest.mark.parametrize(
    ("name", "kind"), [("adam", torch.optim.Adam), ("adagrad", torch.optim.Adagrad), ("muon", MuonAndAdamW)]
)
def test_a_name_stands_for_torchs_optimizer(name, kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x.clone())  # So both iterate in float64.

    def schedule(done):
        return 1 / (1 + done)

    model, shards = perceptron(), shards_of(2)
    _, nodes = train_nodes(model, shards, strategy=farflung.FedAvg(h=4), optimizer=name, lr=0.01, schedule=schedule)
    assert_same(nodes, plain_nodes(model, shards, on_all(functools.partial(kind, lr=0.01)), h=4, schedule=schedule))


@pytest.mark.parametrize(
    ("kind", "options", "product"),
    [
        (MuonWithAdamW, {"momentum": 0}, "baddbmm"),
        (farflung.Shampoo, {"beta1": 0, "precondition_frequency": 2}, "matmul"),
    ],
)
def test_the_faded_momentum_of_a_dead_unit_gives_no_subnormal_products(kind, options, product):
    smallest = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == product:
                smallest.extend(each[each != 0].abs().min() for each in args)
            return function(*args, **kwargs or {})

    weight = torch.nn.Parameter(torch.zeros(40, 50))
    optimizer = kind([weight], **options)
    weight.grad = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    optimizer.step()
    optimizer.step()
    weight.grad *= torch.logspace(0, -39, 40)[:, None]
    with Watching():
        optimizer.step()
    assert min(smallest) >= torch.finfo().tiny


def test_muon_goes_on_after_a_deep_copy_and_after_loading_its_state():
    def step(model, optimizer):
        optimizer.zero_grad()
        with torch.no_grad():
            optimizer.step(lambda: cross_entropy(model, points(8).tensors).backward())
        return model.state_dict()

    model = perceptron()
    optimizer = MuonWithAdamW(model.parameters())
    step(model, optimizer)
    copied, other = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    loaded = MuonWithAdamW(other.parameters())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected = step(model, optimizer)
    assert_same(step(*copied), expected, 0)
    assert_same(step(other, loaded), expected, 0)


def test_param_groups_can_switch_grafting_off():
    model, shards, options = perceptron(), shards_of(2), {"strategy": "ddp", "lr": 0.01}
    _, grouped = train_nodes(model, shards, optimizer="shampoo", param_groups={"*": {"grafting": "none"}}, **options)
    _, expected = train_nodes(model, shards, optimizer={"name": "shampoo", "grafting": "none"}, **options)
    assert_same(grouped, expected, 0)


def test_resnet20_has_the_published_size_and_takes_other_images():
    assert sum(parameter.numel() for parameter in resnet20((3, 32, 32), 10).parameters()) == 269_722
    assert resnet20((1, 9, 7), 5)(torch.ones(2, 1, 9, 7)).shape == (2, 5)
    with pytest.raises(ValueError, match="resnet20 needs images"):
        resnet20((784,))
