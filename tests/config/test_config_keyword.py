"""`config=` in Python: a recipe under the keywords, as `--config` is under the flags."""

from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.usefixtures("workdir")

RECIPE = {
    "model": "mlp",
    "strategy": {"name": "diloco", "h": 2, "outer_lr": 0.5},
    "optimizer": "sgd",
    "lr": 0.05,
    "clip_norm": 1,
    "num_nodes": 2,
    "batch_size": 64,
    "epochs": 9,
    "val_size": 4,
    "skip_test": True,
    "progress": False,
}


def stored(folder):
    """The run's resolved options and its model file."""
    return yaml.safe_load(Path(folder, "config.yaml").read_text()), Path(folder, "model.safetensors").read_bytes()


def own_model():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2)


def own_data():
    inputs = torch.linspace(-1, 1, 120).reshape(40, 3)
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def test_a_path_and_a_mapping_give_the_commands_run():
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    flags = "--strategy fedavg --max-steps 4 --micro-batch-size 48 --clip-norm none --dtype float64"
    assert main(f"train --config recipe.yaml {flags} --out command".split()) == 0
    keywords = {"strategy": "fedavg", "max_steps": 4, "micro_batch_size": 48, "clip_norm": "none"}
    farflung.train(config=Path("recipe.yaml"), dtype=torch.float64, out="path", **keywords)
    farflung.train(config=RECIPE | {"dtype": torch.float64}, out="mapping", **keywords)
    assert stored("path") == stored("mapping") == stored("command")
    config, _ = stored("command")
    assert (config["strategy.h"], config["epochs"], config["clip_norm"]) == (2, None, None)


def test_a_shipped_name_gives_the_commands_run():
    flags = "--data fashion-mnist-sample --num-nodes 2 --max-steps 2 --warmup-steps 1 --val-size 4 --skip-test"
    assert main(f"train --config lenet5-muon-200x {flags} --strategy.h 2 --out command".split()) == 0
    keywords = {"data": "fashion-mnist-sample", "num_nodes": 2, "max_steps": 2, "warmup_steps": 1, "val_size": 4}
    farflung.train(config="lenet5-muon-200x", strategy={"h": 2}, skip_test=True, out="python", **keywords)
    assert stored("python") == stored("command")


def test_python_objects_replace_the_recipes_choices_and_the_run_resumes():
    recipe = {
        "model": {"name": "resnet20", "norm": "evonorm"},
        "data": "cifar10",
        "augment": "crop-flip",
        "strategy": {"name": "diloco", "h": 50, "compress": "int4"},
        "optimizer": {"name": "sgd", "momentum": 0.9},
        "lr": 0.05,
        "batch_size": 4,
    }
    shared = {"strategy": farflung.DiLoCo(h=2), "schedule_steps": 6, "progress": False}
    for steps in (3, 6):
        farflung.train(own_model(), own_data(), config=recipe, max_steps=steps, out="parts", resume=True, **shared)
    spelt_out = {name: recipe[name] for name in ("optimizer", "lr", "batch_size")}
    whole = farflung.train(own_model(), own_data(), max_steps=6, **spelt_out, **shared)
    torch.testing.assert_close(load_file("parts/model.safetensors"), whole.model.state_dict(), rtol=0, atol=0)


def test_on_a_resume_the_recipe_lies_between_the_stored_run_and_the_keywords():
    farflung.train(config=RECIPE, max_steps=2, out="run")
    later = {"out": "run", "resume": True, "max_steps": 3, "log_interval": 7, "progress": False}
    farflung.train(config=later, max_steps=4, micro_batch_size=48)
    config, _ = stored("run")
    assert [config[name] for name in ("lr", "log_interval", "max_steps")] == [0.05, 7, 4]
    with pytest.raises(farflung.BadInputError, match="lr"):
        farflung.train(config=later | {"lr": 0.1}, max_steps=5)


def test_plan_takes_a_mapping_as_it_takes_a_file():
    recipe = {"model": "mlp", "strategies": ["ddp", "fedavg"], "strategy": {"h": 10}}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    ddp, fedavg = farflung.plan(config=recipe)
    assert [ddp, fedavg] == farflung.plan(config="recipe.yaml")
    assert ddp["bytes_sent_per_node_per_step"] == pytest.approx(10 * fedavg["bytes_sent_per_node_per_step"])


def test_a_stored_strategy_that_an_instance_replaces_is_not_imported(workdir, monkeypatch):
    farflung.train(own_model(), own_data(), max_steps=1, out="run", progress=False)
    monkeypatch.syspath_prepend(workdir)
    Path("stranger.py").write_text("open('imported', 'w').close()")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("strategy: diloco", "strategy: stranger.Strategy"))
    with pytest.raises(farflung.BadInputError, match="strategy"):
        farflung.train(own_model(), own_data(), strategy=farflung.DiLoCo(), max_steps=2, out="run", resume=True)
    assert not Path("imported").exists()
