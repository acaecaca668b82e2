"""A run folder imports no code unless the caller agrees, or made the run on this machine."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import transformers
import yaml

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.usefixtures("workdir")

CODE = """
import torch
import farflung.strategies.parts.aggregators as aggregators

def build(width: int = 4):
    return torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.Linear(width, 10))

class Mean(aggregators.AGGREGATORS.entries["mean"]):
    pass
"""
SMALL = "--data fake --data.shape 6 --data.samples 64 --max-steps 2 --strategy diloco --strategy.h 1 --progress false"
OWN = "--model guest.build --strategy.aggregate guest:Mean"


@pytest.fixture(autouse=True)
def _guest(workdir, monkeypatch):
    (workdir / "guest.py").write_text(CODE)
    monkeypatch.syspath_prepend(workdir)
    monkeypatch.setenv("XDG_STATE_HOME", str(workdir / "state"))
    yield
    sys.modules.pop("guest", None)


def train(options):
    assert main(f"train {SMALL} {options} --out run".split()) == 0
    sys.modules.pop("guest", None)


def as_another_user():
    shutil.rmtree("state")


def edit(changes):
    path = Path("run/config.yaml")
    kept = {key: value for key, value in yaml.safe_load(path.read_text()).items() if key.split(".")[0] not in changes}
    path.write_text(yaml.safe_dump(kept | changes))


def test_ones_own_run_needs_no_flag_even_after_a_move():
    train(OWN)
    Path("run").rename("moved")
    assert farflung.load("moved").model[0].out_features == 4
    assert main(["resume", "moved"]) == 0


def test_a_strangers_run_is_read_but_imports_nothing(refusal):
    train(OWN)
    as_another_user()
    assert "strategy.aggregate guest:Mean, model guest.build" in refusal("resume", "run")
    assert "(strategy.aggregate guest:Mean)" in refusal("resume", "run", "--model", "guest.build")
    assert "--trust" in refusal("resume", "run", "--strategy", "fedavg", "--model", "mlp")
    result = farflung.load("run")
    assert result.summary["steps"] == 2
    with pytest.raises(farflung.BadInputError, match="trust=True"):
        _ = result.model
    assert len(farflung.report("run").rows) == 1
    assert "does not fit" in refusal("train", *SMALL.split(), "--model", "mlp", "--init-from", "run")
    assert "guest" not in sys.modules


@pytest.mark.parametrize("consent", ["--trust", "--model guest:build --strategy.aggregate guest:Mean"])
def test_a_strangers_run_goes_on_with_consent(consent):
    train("--model guest:build --strategy.aggregate guest:Mean")
    as_another_user()
    assert farflung.load("run", trust=True).model[0].out_features == 4
    assert farflung.load("run", "guest.build").model[0].out_features == 4
    assert main(["resume", "run", *consent.split()]) == 0


def test_every_place_and_spelling_of_an_import_path_is_refused(refusal, monkeypatch):
    train("--model mlp")
    original = Path("run/config.yaml").read_text()
    monkeypatch.setattr("farflung.cli.commands.read_actions", lambda run: True)  # As if the run had been live.
    for changes in [
        *({option: "guest.f"} for option in ("model", "data", "strategy", "optimizer", "schedule", "partition")),
        *({f"strategy.{part}": "guest:f"} for part in ("compress", "aggregate", "outer_optimizer", "outer_schedule")),
        {"strategy.compress": {"name": "topk", "values": "guest.f"}},
        {"strategy.compress": "{name: topk, values: {name: guest.f}}"},
        {"model": " guest:"},
        {"model": "{name: guest.f}"},
        {"model.name": "guest.f"},
        {"model.config": {"attn_implementation": "guest/kernel"}},
        {"data": ["guest.f"]},
        {"data": "${UNSET_VARIABLE:-guest.f}"},
    ]:
        Path("run/config.yaml").write_text(original)
        edit(changes)
        assert "--trust" in refusal("resume", "run"), changes
        assert "--trust" in refusal("replay", "run"), changes
    assert "guest" not in sys.modules


def test_load_does_not_import_the_data_of_an_unfinished_run():
    train("--model mlp")
    Path("run/summary.json").unlink()
    edit({"data": "guest.f"})
    with pytest.raises(farflung.BadInputError, match=r"data guest\.f"):
        _ = farflung.load("run").model
    assert "guest" not in sys.modules


def test_a_known_name_is_not_enough(refusal, workdir, monkeypatch):
    train(OWN)
    edit({"model.width": 5})
    assert "--trust" in refusal("resume", "run")
    edit({"model.width": 4})
    shutil.copy("guest.py", "run")
    monkeypatch.syspath_prepend(workdir / "run")
    assert "--trust" in refusal("resume", "run")


def test_an_unwritable_home_does_not_stop_training(refusal):
    Path("state").write_text("A file is in the way.")
    train(OWN)
    assert "--trust" in refusal("resume", "run")


def test_a_stored_configuration_fetches_no_kernel():
    train("--model mlp")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1).to_dict()
    Path("run/config.json").write_text(json.dumps(config | {"attn_implementation": "guest/kernel"}))
    with pytest.raises(farflung.BadInputError, match="names code on the hub"):
        _ = farflung.load("run").model
