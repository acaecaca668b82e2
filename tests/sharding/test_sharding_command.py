"""Sharding as it is asked for: options, refusals, the overview, and torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from children import on_ranks
from helpers import assert_same, perceptron, points, read_summary, train

import farflung
from farflung.cli.main import main
from farflung.config.options import Options
from farflung.placement.mesh import choose_mesh

SCRIPT = """
import os, sys
import safetensors.torch, farflung
from farflung.cli.main import main

assert main(sys.argv[1:]) == 0

def look(info):
    if os.environ["RANK"] == "1":  # The node's other device does not ask.
        assert info.weights(0)["1.weight"].shape == (128, 784)

options = dict(devices_per_node=2, sharding="linear", max_steps=2, dtype="float64", progress=False)
result = farflung.train("mlp", callback=look, **options)
safetensors.torch.save_model(result.model, f"result-{os.environ['RANK']}.safetensors")
"""


@pytest.mark.parametrize(
    ("devices", "modes", "shape"),
    [
        (4, None, (4, 1, 1)),
        (4, ["spatial"], (1, 2, 2)),
        (6, ["spatial", "conv"], (1, 3, 2)),
        (7, ["spatial"], (1, 7, 1)),
        (8, ["spatial", "batch"], (2, 2, 2)),
        (3, ["conv"], (1, 1, 1)),
    ],
)
def test_the_mesh_follows_from_the_device_count(devices, modes, shape):
    mesh = choose_mesh(devices, Options(sharding=modes).sharding, None)
    assert (mesh.batch, mesh.height, mesh.width) == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sharding batch", "Raise devices_per_node"),
        ("--mesh 1x2x1", "Raise devices_per_node"),
        ("--devices-per-node 2 --sharding batch tensor", "'batch', 'spatial', 'conv', 'linear' or 'weights'"),
        ("--devices-per-node 2 --mesh 2x2", "batch x height x width"),
        ("--devices-per-node 2 --mesh 2x2x1", "has 4 devices"),
        ("--devices-per-node 2 --mesh 1x2x1", "needs the sharding spatial"),
        ("--devices-per-node 2 --processes 3", "a multiple of 2 processes"),
        ("--devices-per-node 2 --processes 4 --num-nodes 1", "cannot share 1 nodes"),
        ("--devices-per-node 2 --num-nodes 200", "Set processes to 2"),
        ("--devices-per-node 2 --compile", "cannot trace"),
        ("--devices-per-node 5 --sharding weights --model mlp --strategy demo", "too small to give 5 devices"),
    ],
)
def test_a_sharding_that_cannot_work_is_refused(arguments, message, refusal):
    assert message in refusal("train", *arguments.split())


def test_a_changed_stage_does_not_inherit_its_parents_promise():
    class Normalised(farflung.strategies.Step):
        def __call__(self, ctx):
            ctx.grads.div_(ctx.grads.norm(dim=1, keepdim=True))
            super().__call__(ctx)

    class Own(farflung.Strategy):
        def stages(self):
            return [Normalised()]

    with pytest.raises(farflung.BadInputError, match="stage Normalised"):
        train(perceptron(), points(40), strategy=Own(), devices_per_node=2, sharding="linear")


class Scaled(torch.optim.SGD):
    def step(self):
        gradients = [weight.grad for weight in self.param_groups[0]["params"]]
        norm = torch.nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient /= norm
        super().step()


class ClippingServer(farflung.FedBuff):
    def on_arrival(self, server, update):
        server.step(update.delta / update.delta.norm())


@pytest.mark.parametrize(
    "options",
    [{"optimizer": Scaled}, {"strategy": farflung.DiLoCo(outer_optimizer=Scaled)}, {"strategy": ClippingServer()}],
    ids=["optimizer", "outer optimizer", "server"],
)
def test_a_rule_that_declares_nothing_is_refused(options):
    with pytest.raises(farflung.BadInputError, match="may look across tensors"):
        train(perceptron(), points(40), devices_per_node=2, sharding="weights", **options)


def test_a_gradient_hook_is_refused():
    model = perceptron()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with pytest.raises(farflung.BadInputError, match=r"0\.weight has a gradient hook"):
        train(model, points(40), devices_per_node=2)


@pytest.mark.slow
def test_torchrun_shards_and_the_run_resumes_unsharded(workdir):
    common = ["train", "--model", "mlp", "--dtype", "float64", "--schedule-steps", "4", "--strategy.h", "3"]
    common += ["--optimizer", "adamw"]
    sharded = [*common, "--max-steps", "2", "--devices-per-node", "2", "--sharding", "batch", "linear", "conv"]
    Path("script.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    finished = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "script.py", *sharded, "--out", "a"],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert finished.returncode == 0, finished.stderr
    for line in (
        "Mesh: 1 node x 2 devices (batch 2 x height 1 x width 1)",
        "batch    32 samples, up to 16 per device",
        "nothing, since the model has no conv layer",
        "2 weights of 813 kB, 407 kB per device",
    ):
        assert finished.stdout.count(line) == 1
    assert read_summary(workdir / "a")["sharding"]["modes"] == ["batch", "conv", "linear"]

    assert main(["resume", "a", "--max-steps", "4", "--sharding", "none"]) == 0
    assert main([*common, "--max-steps", "4", "--num-nodes", "1", "--out", "b"]) == 0
    assert "sharding" not in read_summary(workdir / "a")
    assert_same(*(safetensors.torch.load_file(f"{run}/model.safetensors") for run in "ab"), 1e-9)
    expected = farflung.train(
        "mlp", num_nodes=1, max_steps=2, dtype="float64", optimizer="adamw", progress=False
    ).model.state_dict()
    for rank in range(2):
        assert_same(safetensors.torch.load_file(f"result-{rank}.safetensors"), expected, 1e-9)


@pytest.mark.slow
def test_from_the_command_two_nodes_of_two_shards_are_two_plain_nodes(workdir):
    import transformers

    Path("text.txt").write_text(" ".join(map(str, range(900))))
    sizes = {"hidden_size": 66, "intermediate_size": 251, "num_hidden_layers": 2, "num_attention_heads": 3}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, tie_word_embeddings=True, **sizes))
    llama.bfloat16().save_pretrained("llama")
    common = "--data text.txt --data.context-length 7 --num-nodes 2 --batch-size 3 --max-steps 7 --val-size 5"
    common += " --dtype float64 --device cpu --progress false"
    gpt = "--model gpt --model.width 69 --model.heads 3 --model.depth 2"
    jobs = {
        "muloco": f"{gpt} --strategy muloco --strategy.h 3 --strategy.fragments 2 --strategy.delay 1",
        "demo": "--model mlp --data fake --num-nodes 2 --batch-size 3 --max-steps 3 --val-size 5 --strategy demo",
        "init": f"{gpt} --strategy ddp --optimizer sgd --init-from plain-muloco --max-steps 1",
        "lora": "--model ./llama --lora 3 --strategy.h 2 --optimizer sgd --activation-checkpointing --max-steps 3",
    }

    def train_all(prefix, *layout):
        def arguments(name):
            shared = "--dtype float64 --device cpu --progress false" if name == "demo" else common
            return ["train", *shared.split(), *jobs[name].split(), *layout, "--out", f"{prefix}-{name}"]

        return [main(arguments(name)) for name in jobs]

    def on_a_rank(rank):
        os.chdir(workdir)
        return train_all("sharded", "--devices-per-node", "2", "--sharding", "weights")

    assert train_all("plain") == [0] * len(jobs)
    assert on_ranks(on_a_rank, 4) == [[0] * len(jobs)] * 4
    for name in jobs:
        folders = [workdir / f"{prefix}-{name}" for prefix in ("sharded", "plain")]
        files = ["model.safetensors", *(["adapter_model.safetensors"] if name == "lora" else [])]
        for file in files:
            # Llama's norms and loss are in float32, whatever the type of its weights.
            assert_same(
                *(safetensors.torch.load_file(folder / file) for folder in folders), 1e-7 if name == "lora" else 1e-10
            )
        actual, expected = map(read_summary, folders)
        for key in ("val_loss", "tokens", "bytes_sent_per_node"):
            assert actual.get(key) == pytest.approx(expected.get(key))
