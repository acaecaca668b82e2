"""A node of four virtual XLA devices."""

import re

import pytest
import torch
import torchvision
from helpers import points
from on_xla import assert_alike, open_device, run

import farflung
from farflung._util import xla

pytestmark = pytest.mark.xla

MODES = ["batch", "spatial", "conv", "linear"]


@pytest.fixture(scope="module", autouse=True)
def _device():
    open_device(sharded=True)


@pytest.mark.parametrize(
    ("modes", "splits"),
    [
        (["batch"], {"4,2,8,8": "4,1,1,1"}),
        (["spatial"], {"4,2,8,8": "1,1,2,2"}),
        (["conv"], {"4,2,3,3": "4,1,1,1"}),
        (["linear"], {"3,144": "4,1"}),
        (["weights"], {"4,2,8,8": "4,1,1,1", "4,2,3,3": "4,1,1,1", "3,144": "4,1"}),
        (MODES, {"4,2,8,8": "2,1,2,1", "4,2,3,3": "4,1,1,1", "3,144": "4,1"}),
    ],
    ids=[*MODES, "weights", "all"],
)
def test_each_mode_equals_the_cpu_and_splits_its_tensors(modes, splits):
    reported = {}

    def loss(model, batch):
        if batch[0].is_xla and model.training:
            for tensor in (batch[0], *model.parameters()):
                split = re.search(r"devices=\[([\d,]+)\]", xla.library()._XLAC._get_xla_sharding_spec(tensor))
                reported[",".join(map(str, tensor.shape))] = split and split[1]
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    options = {"strategy": farflung.DiLoCo(h=2), "max_steps": 8, "loss": loss}
    found, compiled = run("xla", devices_per_node=4, sharding=modes, **options)
    assert_alike(found, run("cpu", **options)[0])
    assert len(set(compiled[3:-1])) == 1
    assert {shape: reported.get(shape) for shape in splits} == splits


@pytest.mark.parametrize("reach", [lambda weight: weight, lambda weight: weight.data], ids=["itself", "its data"])
def test_a_split_weight_that_the_model_changes_and_a_batch_of_ids_that_does_not_divide(reach):
    class Clamping(torch.nn.Linear):
        def forward(self, inputs):
            with torch.no_grad():
                reach(self.weight).clamp_(-0.1, 0.1)
            return super().forward(inputs)

    ids = torch.utils.data.TensorDataset(torch.arange(42) % 8, torch.arange(1, 43) % 8)
    options = {"build": lambda: torch.nn.Sequential(torch.nn.Embedding(8, 4), Clamping(4, 8)), "data": ids}
    options |= {"strategy": "fedavg", "num_nodes": 1, "batch_size": 7, "max_steps": 2}
    assert_alike(run("xla", devices_per_node=4, sharding=["batch", "linear"], **options)[0], run("cpu", **options)[0])


def test_resnet18_with_all_four_modes():
    options = {"build": lambda: torchvision.models.resnet18(num_classes=3), "data": points(16, shape=(3, 32, 32))}
    options |= {"strategy": "ddp", "optimizer": "sgd", "num_nodes": 1, "batch_size": 16, "max_steps": 2}
    assert_alike(run("xla", devices_per_node=4, sharding=MODES, **options)[0], run("cpu", **options)[0], 1e-4)


def test_another_count_of_devices_is_refused():
    with pytest.raises(farflung.BadInputError, match="of which it has 4, not 2"):
        run("xla", devices_per_node=2)
