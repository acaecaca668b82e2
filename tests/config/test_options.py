"""What options declare about themselves, and what follows from that."""

import inspect
import os
import pydoc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import farflung
from farflung.config.keyword_types import TrainKeywords
from farflung.config.options import OPTIONS, Options
from farflung.data.config import BatchConfig
from farflung.runfolder.stored_options import make_options

pytestmark = pytest.mark.usefixtures("workdir")


def test_train_takes_every_option_and_can_tell_that_it_was_left_out():
    defaults = {name: parameter.default for name, parameter in inspect.signature(farflung.train).parameters.items()}
    assert defaults == dict.fromkeys(OPTIONS) | {"model": ..., "config": None, "trust": False}


def test_help_and_type_checkers_see_each_keyword_with_its_type():
    text = pydoc.render_doc(farflung.train, renderer=pydoc.plaintext)
    assert "batch_size: int | None = None" in text
    assert "init_from: str | os.PathLike[str] | None = None" in text
    assert TrainKeywords.__optional_keys__ == OPTIONS.keys() - {"model", "train_data", "val_data"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_node": 2}, "There is no option num_node. Did you mean num_nodes?"),
        ({"calback": print}, "Did you mean callback?"),
        ({"h": 2}, "Did you mean strategy.h?"),
        ({"seeds": [1, 2]}, "Use farflung compare"),
        ({"strategy": farflung.DiLoCo}, "Write DiLoCo()"),
        ({"batch_size": 0, "config": {"seed": 1}}, "^batch_size cannot be 0"),
        ({"config": {"batch_sise": 3}}, "In the recipe given as config: There is no option batch_sise"),
        ({"config": 3}, "config must be a recipe's name, a path or a mapping"),
        ({"config": "gpt-dilico"}, "Did you mean gpt-diloco?"),
    ],
)
def test_a_bad_keyword_is_named_as_python_spells_it(keywords, message):
    with pytest.raises(farflung.BadInputError, match=message):
        farflung.train("mlp", **keywords)


def test_a_component_gets_only_its_own_options():
    options = Options(batch_size="32", seed=3, lr=0.1)
    batches = options.config(BatchConfig)
    assert (batches.batch_size, batches.seed, batches.num_nodes) == (32, 3, 4)
    assert batches.model_fields_set == {"batch_size", "seed"}
    assert not hasattr(batches, "lr")
    assert options.is_given("batch_size")
    assert not options.is_given("num_nodes")
    with pytest.raises(farflung.BadInputError, match="micro_batch_size 8 is more than batch_size 4"):
        BatchConfig(batch_size=4, micro_batch_size=8)


UNMET = {
    "--loss-scale 8": "loss_scale applies to autocast fp16",
    "--autocast fp16 --loss-scale off --loss-scale-growth 3": "loss_scale_growth does not apply when loss_scale is off",
    "--wandb-project trials": "wandb_project applies to Weights & Biases",
    "--run-name first": "run_name needs tensorboard or wandb",
    "--latency 5ms": "Give bandwidth or network too",
    "--prefetch 2": "Set loader_workers too",
    "--diagnostics-per-layer": "needs diagnostics_interval",
    "--from-step 3": "Set resume too",
    "--mesh 1x2x1": "Raise devices_per_node",
    "--sharding conv": "Raise devices_per_node",
    "--randaugment-magnitude 5": "Set randaugment_depth too",
    "--skip-bad-images": "has no image files",
    "--data text.txt --model gpt --mixup 0.2": "mixup is for images",
    "--data text.txt --model gpt --label-smoothing 0.1": "label_smoothing does not apply to text",
    "--data text.txt --model gpt --data.held-out 0 --val-at-start": "val_at_start needs validation data",
    "--strategy demo --optimizer sgd": "demo has an update rule of its own",
    "--strategy ddp --outage-probability 0.1": "cannot be combined with simulated outages",
    "--batch-size 32 --total-batch-size 64": "batch_size and total_batch_size both set the same thing",
}


@pytest.mark.parametrize(("options", "message"), UNMET.items(), ids=list(UNMET))
def test_an_option_without_what_it_needs_is_refused(refusal, options, message):
    Path("text.txt").write_text("some words " * 300)
    assert message in refusal("train", *options.split())


SHARDED = {"devices_per_node": 2, "sharding": "spatial", "mesh": "1x2x1", "processes": 4}
OVERRIDES = [
    ({"autocast": "fp16", "loss_scale": 8, "loss_scale_growth": 3}, {"autocast": "bf16"}, set()),
    ({"autocast": "fp16", "loss_scale_growth": 3}, {"loss_scale": "4"}, {"autocast", "loss_scale_growth"}),
    ({"loader_workers": 2, "prefetch": 3}, {"loader_workers": "0"}, set()),
    ({"wandb": "offline", "tensorboard": True, "run_name": "a"}, {"wandb": "none"}, {"tensorboard", "run_name"}),
    ({"strategy": "diloco", "optimizer": "sgd", "lr": 0.1, "seed": 1}, {"strategy": "demo"}, {"seed"}),
    ({"strategy": "diloco", "lr": 0.1, "outage_probability": 0.1}, {"strategy": "ddp"}, {"lr"}),
    ({"total_batch_size": 64, "val_epochs": 2}, {"batch_size": "8"}, {"val_epochs"}),
    ({"warmup_steps": 5}, {"warmup_epochs": "1"}, set()),
    ({"augment": "crop-flip", "mixup": 0.2, "image_size": 32}, {"augment": "none"}, {"image_size"}),
    ({"data": "mnist", "data_dir": "files"}, {"data": "cifar10"}, set()),
    ({"data": "mnist", "data_dir": "files"}, {"data": "mnist"}, {"data_dir"}),
    ({"data_dir": "files"}, {"data": "mnist"}, {"data_dir"}),
    (SHARDED, {"devices_per_node": "1"}, set()),
    (SHARDED, {"sharding": "none"}, set()),
    (SHARDED, {"devices_per_node": "4"}, {"sharding"}),
    ({"bandwidth": "1Gbit", "latency": "5ms", "step_time": "1s"}, {"network": "data-centre"}, {"step_time"}),
    ({"network": "data-centre"}, {"bandwidth": "1Gbit"}, {"network"}),
    ({"network": {"sites": {}}}, {"bandwidth": "1Gbit"}, set()),
    ({"epochs": 2, "max_steps": 9}, {"epochs": "2"}, set()),
    ({"augment": "none", "mixup": 0.2}, {"augment": "none"}, set()),
    ({"augment": "none", "mixup": 0.2}, {"augment": "crop-flip"}, {"mixup"}),
    ({"data_dir": "files"}, {"data": "recipe.yaml"}, set()),
    ({"data": "mnist", "data_dir": "files"}, {"data": "none"}, set()),
    ({"strategy": "demo", "lr": 0.1}, {"strategy": "diloco"}, set()),
    ({"lr": 0.1}, {"strategy": "demo"}, {"lr"}),
    ({"checkpoint_interval": 5, "out": "a"}, {"out": "none"}, {"checkpoint_interval"}),
]


@pytest.mark.parametrize(("recipe", "typed", "kept"), OVERRIDES)
def test_the_command_line_drops_only_what_has_lost_its_sense(recipe, typed, kept):
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert vars(make_options(typed, Path("recipe.yaml"))).keys() - typed.keys() == kept


@pytest.mark.parametrize(
    ("before", "typed", "is_kept"),
    [
        ("null", "adam", False),
        ("adam", "sgd", False),
        ("adam", "rmsprop", True),
        ("null", "sgd", True),
        ("null", "none", True),
    ],
)
def test_the_outer_rate_belongs_to_the_default_sgd_or_to_the_others(before, typed, is_kept):
    recipe = {"strategy.outer_optimizer": before, "strategy.outer_lr": 0.5}
    options = make_options({"strategy.outer_optimizer": typed}, recipe)
    assert ("outer_lr" in options.strategy) == is_kept


NEW_OPTION = {
    "config/monitoring.py": (
        "    log_nodes: bool =",
        '    greeting: Path | None = resumable(None, "a file to write", needs=[WANDB])\n',
    ),
    "training/trainer.py": (
        "        self.monitors.traffic.start(",
        "        self.options.greeting.write_text(str(self.steps_done))\n",
    ),
}
USING_IT = """
import os
import farflung
from farflung.cli.main import main

os.environ["NAME"] = "first"
open("recipe.yaml", "w").write("{model: mlp, max_steps: 1, greeting: $NAME.txt}")
assert main("train --config recipe.yaml".split()) == 2
assert main("train --config recipe.yaml --wandb disabled --out run".split()) == 0
assert main("resume run --max-steps 2 --greeting second.txt".split()) == 0
farflung.train("mlp", max_steps=1, greeting="third.txt", wandb="disabled")
main(["resume", "--help"])
"""


@pytest.mark.slow
def test_a_new_option_takes_only_its_declaration_and_its_use(workdir):
    package = shutil.copytree(Path(farflung.__file__).parent, workdir / "src" / "farflung")
    for name, (place, line) in NEW_OPTION.items():
        assert place in (package / name).read_text()
        (package / name).write_text((package / name).read_text().replace(place, line + place, 1))
    declarations = package / "config" / "monitoring.py"
    declarations.write_text("from pathlib import Path\n" + declarations.read_text())
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run([sys.executable, "-c", USING_IT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "greeting applies to Weights & Biases" in done.stderr
    assert "--greeting PATH" in done.stdout
    assert [Path(f"{name}.txt").read_text() for name in ("first", "second", "third")] == ["0", "1", "0"]


def test_a_flag_that_repeats_the_recipe_hides_no_contradiction_in_it(refusal):
    Path("recipe.yaml").write_text("{autocast: bf16, loss_scale: 128}")
    assert "loss_scale applies to autocast fp16" in refusal("train", "--config", "recipe.yaml", "--autocast", "bf16")


def test_a_keyword_at_its_default_counts_as_given_and_a_model_of_none_is_refused():
    with pytest.raises(farflung.BadInputError, match="both set the same thing"):
        farflung.train("mlp", batch_size=32, total_batch_size=64)
    with pytest.raises(farflung.BadInputError, match="model cannot be None"):
        farflung.train(None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{format-version: 4, sites: {a: {nodes: 4, bandwidth: 1Gbit}}}", "format_version is 4"),
        ("{sites: {a: {nodes: 1}}, links: [{sites: [a, b]}, {sites: [a, b], latency: x}]}", "link 2.latency"),
        ("sites: {}", "sites must name from 1 to 256 sites"),
        ("sites: [a, b]", "sites must hold lines"),
    ],
)
def test_a_network_file_is_refused_in_its_own_terms(refusal, text, message):
    Path("network.yaml").write_text(text)
    assert message in refusal("train", "--network", "network.yaml")
