"""The memory check: when it refuses, what it advises, and that it agrees with `plan`."""

import dataclasses
import random
import re
import types
from pathlib import Path

import psutil
import pytest
import torch
from helpers import train

import farflung
from farflung.errors import format_bytes
from farflung.launch import launcher
from farflung.placement.mesh import choose_mesh
from farflung.planning.account import Memory, on_one_device
from farflung.strategies import Step

MLP_BYTES = 4 * 101_770


@pytest.fixture
def free(monkeypatch):
    def set_to(size):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=size))

    return set_to


def refusal(*arguments, **options):
    with pytest.raises(farflung.BadInputError, match="set memory_check to false") as caught:
        farflung.train(*arguments, **{"device": "cpu", "progress": False, "max_steps": 4} | options)
    return str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "ddp", "optimizer": "shampoo"},
        {"strategy": {"name": "diloco", "h": 2, "compress": "int4"}, "optimizer": "muon"},
        {"strategy": {"name": "fedavg", "h": 2}, "dtype": "bfloat16"},
    ],
)
def test_a_refusal_lists_the_parts_of_the_plans_figure(options, free):
    (planned,) = farflung.plan(model="mlp", num_nodes=1, max_steps=4, **options)
    free(1000)
    message = refusal("mlp", num_nodes=1, **options)
    parts = re.findall(r"([\d.]+) ([kM])B of (?:weights|gradients|optimizer state|strategy state|scratch)", message)
    listed = sum(float(number) * {"k": 1e3, "M": 1e6}[unit] for number, unit in parts)
    assert listed == pytest.approx(planned["memory_bytes_per_node"], rel=0.005)  # Each is shown with three digits.


def test_a_large_corpus_is_not_read_for_a_run_that_cannot_fit(workdir, free):
    Path("corpus.jsonl").write_text("This is no JSON.\n" * 300_000)
    free(100_000_000)
    message = refusal("gpt", data="corpus.jsonl", num_nodes=100, strategy="diloco")
    assert re.search(r"has at least [\d,]+ parameters, so 100 nodes need at least .* At most \d nodes would", message)
    with pytest.raises(farflung.BadInputError, match="JSON"):
        farflung.train("gpt", data="corpus.jsonl", num_nodes=2, device="cpu")


@pytest.mark.parametrize("model", ["lenet5", "vit", torch.nn.Linear(300, 300)])
def test_many_images_are_not_decoded_for_a_run_that_cannot_fit(model, workdir, free):
    Path("images/train/cat").mkdir(parents=True)
    Path("images/train/cat/broken.png").write_bytes(bytes(5_000_000))
    free(10_000_000)
    assert "1,000 nodes need at least" in refusal(model, data="images", num_nodes=1000)


def test_a_large_model_is_not_built_if_its_nodes_would_not_fit(workdir, free, monkeypatch):
    monkeypatch.syspath_prepend(workdir)
    Path("large.py").write_text(
        "import torch\n"
        "def build():\n"
        "    layer = torch.nn.Linear(8000, 8000, bias=False)\n"
        "    assert layer.weight.is_meta\n"
        "    return layer\n"
    )
    free(5_000_000_000)
    message = refusal("large.build", strategy="fedavg", num_nodes=8)
    assert "has 64,000,000 parameters, so 8 nodes need" in message
    assert f"{format_bytes(8 * 2 * 4 * 64_000_000)} of optimizer state" in message


def test_no_worker_starts_for_a_run_that_cannot_fit(free, monkeypatch):
    monkeypatch.setattr(launcher, "Workers", lambda count: pytest.fail("The workers were started."))
    free(1_000_000_000)
    assert "About 2 processes would fit" in refusal("mlp", num_nodes=4, processes=4)


def test_the_state_of_clients_that_are_not_sampled_counts(free):
    free(30_000_000)
    strategy = {"name": "fedavg", "h": 2, "participation": 0.01}
    message = refusal("mlp", num_nodes=200, strategy=strategy | {"compress": "topk"})
    assert 30 < int(re.search(r"About (\d+) clients would fit", message)[1]) < 30_000_000 / MLP_BYTES
    farflung.train("mlp", num_nodes=200, strategy=strategy, max_steps=2, device="cpu", progress=False)


def test_the_advised_micro_batch_fits(free):
    model = torch.nn.Sequential(torch.nn.Linear(4, 20_000), torch.nn.ReLU(), torch.nn.Linear(20_000, 2))
    data = torch.utils.data.TensorDataset(torch.randn(800, 4), torch.zeros(800, dtype=torch.int64))
    free(60_000_000)
    size = int(re.search(r"micro_batch_size of about (\d+)", refusal(model, data, num_nodes=1, batch_size=800))[1])
    assert 60_000_000 / 5 < size * 20_000 * 4 < 60_000_000 / 2  # The layer's output, and its gradient.


class Noisy(farflung.Strategy):
    """It draws from the global generator, remembers its draws and reads values."""

    draws: list = dataclasses.field(default_factory=list)

    def stages(self):
        return [Step(), self.share]

    def share(self, ctx):
        self.draws.append(random.random())
        if ctx.params.sum().item():
            ctx.params = ctx.comm.mean(ctx.params) + sum(self.draws) / 100


def test_a_run_that_barely_fits_keeps_its_bits(free):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2000), torch.nn.Dropout(), torch.nn.Linear(2000, 2))
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.arange(64) % 2)
    options = {"num_nodes": 2, "engine": "loop"}  # On threads, either node may be the last to seed the generators.
    unchecked = train(model, data, strategy=Noisy(), memory_check=False, **options)
    free(30 * sum(each.nbytes for each in model.parameters()))
    checked = train(model, data, strategy=Noisy(), **options)
    torch.testing.assert_close(checked.model.state_dict(), unchecked.model.state_dict(), rtol=0, atol=0)


def test_each_kind_of_sharding_divides_its_own_parts():
    whole = Memory(weights=40, gradients=40, optimizer_state=80, activations=400, scratch=200, overhead=7)
    assert on_one_device(whole, None) == whole
    assert on_one_device(whole, choose_mesh(4, ["batch"], None)).peak == 167 + 200
    assert on_one_device(whole, choose_mesh(4, ["linear"], None)).peak == 47 + 400
    assert on_one_device(whole, choose_mesh(4, ["batch", "linear"], None)).peak == 47 + 100
