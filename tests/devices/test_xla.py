"""Strategies, resume, precision and profiles on one XLA device."""

import features
import pytest
import torch
from helpers import perceptron, points
from on_xla import assert_alike, open_device, run
from torch import nn

import farflung
from farflung.models.gpt import GPT
from farflung.strategies.catalog import STRATEGIES

pytestmark = pytest.mark.xla

SHORT_ROUNDS = {"qsr": {"alpha": 0}, "streaming-diloco": {"fragments": 2, "delay": 1}, "dgc": {"warmup": 0}}
# A server's reply belongs to the step after the round, and a fragment's turn may come one later still.
SECOND_ROUND_ENDS = {"async-diloco": 5, "fedbuff": 5, "decoupled-diloco": 6, "streaming-diloco": 6}


@pytest.fixture(scope="module", autouse=True)
def _device():
    open_device(sharded=False)


@pytest.mark.parametrize("name", STRATEGIES.entries)
def test_each_strategy_equals_the_cpu_and_compiles_only_in_its_first_two_rounds(name, tmp_path):
    rounds = {"h": 2} if "h" in STRATEGIES.parameters(STRATEGIES.entries[name]) else {}
    options = {"strategy": {"name": name, **rounds, **SHORT_ROUNDS.get(name, {})}, "max_steps": 10}
    options |= {"optimizer": "sgd"} if name == "powersgd" else {}  # Adam would blow the rounding of its QR up.
    expected, _ = run("cpu", out=tmp_path, checkpoint_steps=[7], **options)
    found, compiled = run("xla", **options)
    assert_alike(found, expected)
    assert len(set(compiled[SECOND_ROUND_ENDS.get(name, 4) - 1 : -1])) == 1  # The last step evaluates.
    assert_alike(run("xla", out=tmp_path, resume=True, from_step=7, **options)[0], expected)


def test_a_run_with_dropout_resumes_to_the_same_bits_and_writes_its_profile(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))

    options = {"build": build, "data": points(64), "strategy": farflung.DiLoCo(h=2), "out": tmp_path}
    whole, _ = run("xla", profile=True, checkpoint_steps=[3], **options)
    assert "ExecuteTime" in (tmp_path / "xla-profile" / "metrics.txt").read_text()
    assert list(tmp_path.glob("xla-profile/**/*.xplane.pb"))
    assert_alike(run("xla", resume=True, from_step=3, **options)[0], whole, 0)


def run_gpt(dropout, **options):
    text = [{"input_ids": each, "labels": each} for each in torch.arange(256).view(-1, 8).square() % 11]
    options |= {"num_nodes": 1, "strategy": "ddp", "optimizer": "sgd", "lr": 0.1, "max_steps": 2}
    return run("xla", lambda: GPT(11, 8, width=8, depth=2, heads=2, dropout=dropout), text, **options)[0]


def test_activation_checkpointing_repeats_the_dropout_masks():
    assert_alike(run_gpt(0.1, activation_checkpointing=True), run_gpt(0.1))


def test_bf16():
    mixed, plain = run_gpt(0, autocast="bf16"), run_gpt(0)  # XLA draws other dropout masks in another type.
    assert_alike(mixed, plain, 1e-3)
    assert mixed.summary["train_loss"] != plain.summary["train_loss"]


def test_a_model_that_replaces_its_weights_is_stopped():
    class Clamping(nn.Linear):
        def forward(self, inputs):
            self.weight.data = self.weight.data.clamp(-0.1, 0.1)
            return super().forward(inputs)

    with pytest.raises(farflung.RunFailedError, match="replaced the storage"):
        run("xla", lambda: Clamping(6, 3), points(16))


@pytest.mark.parametrize("options", [{"processes": 2}, {"compile": True}], ids=str)
def test_what_xla_does_by_itself_is_refused(options):
    with pytest.raises(farflung.BadInputError, match="Leave out"):
        run("xla", perceptron, points(16), **options)


def test_tied_weights_and_instance_norm_are_as_on_the_cpu():
    def build():
        norm, tied = nn.InstanceNorm2d(2, track_running_stats=True), [nn.Linear(3, 3), nn.Linear(3, 3)]
        tied[1].weight = tied[0].weight
        return nn.Sequential(norm, nn.Flatten(), nn.Linear(128, 3), *tied)

    assert_alike(*(run(device, build, strategy="ddp", max_steps=3)[0] for device in ("xla", "cpu")))


def test_sharding_is_refused_once_the_device_is_open():
    with pytest.raises(farflung.BadInputError, match="use_spmd"):
        run("xla", devices_per_node=4)


def test_each_feature_that_the_docs_allow():
    def on(device):
        return lambda feature: features.trained(feature, features.model().float(), device=device)

    features.assert_as_the_docs_say("XLA", features.each_feature(on("xla")), on("cpu"), 1e-5)
