"""What a run gets for the settings that its user leaves unset."""

import copy
from functools import partial

import pytest
import torch
import yaml
from helpers import assert_same, cross_entropy, perceptron, points, train
from torch import nn
from torch.utils.data import TensorDataset

import farflung
from farflung.cli.main import main
from farflung.models.gpt import GPT
from farflung.strategies.catalog import STRATEGIES

TINY_GPT = {"name": "gpt", "width": 8, "depth": 1, "heads": 1}
FAKE = {"name": "fake", "samples": 64}


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def tokens():
    rows = torch.randint(16, (32, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


@pytest.mark.parametrize("name", ["diloco", "muloco", "streaming-diloco", "async-diloco", "decoupled-diloco"])
@pytest.mark.parametrize(
    ("steps", "nodes", "h", "momentum"),
    [(200, 4, 14, 0.25), (1000, 4, 32, 0.49), (4000, 16, 63, 0.65), (10**6, 64, 100, 0.9), (10**6, 2, 100, 0.5)],
)
def test_the_rule_in_the_docs(name, steps, nodes, h, momentum):
    strategy = STRATEGIES.entries[name]().for_run(steps, nodes)
    assert (strategy.h, strategy.outer_lr, strategy.outer_momentum) == (h, 1, momentum)


def test_the_rule_goes_by_what_the_user_has_set():
    assert farflung.DiLoCo(h=5).for_run(160, 4).outer_momentum == 0.5
    assert farflung.DiLoCo(outer_momentum=0.9).for_run(100, 4).outer_momentum == 0.9
    assert farflung.DiLoCo(delay=30).for_run(100, 4).h == 60
    assert farflung.DiLoCo(delay=60).for_run(100, 4).h == 61
    assert farflung.DiLoCo(outer_optimizer="sgd", outer_momentum=0.5) == farflung.DiLoCo(outer_momentum=0.5)


@pytest.mark.parametrize("steps", [3, 12])
@pytest.mark.parametrize("name", STRATEGIES.entries)
def test_every_run_syncs(name, steps):
    result = farflung.train(perceptron(), points(64), strategy=name, max_steps=steps, progress=False)
    assert result.summary["syncs"] > 0


def test_a_length_in_epochs_of_the_nodes_own_data_counts(tmp_path):
    strategy = farflung.FedAvg(participation=0.5)
    train(
        perceptron(), lambda node, _: points(16, seed=node), strategy=strategy, epochs=4, max_steps=None, out=tmp_path
    )
    assert (stored(tmp_path)["max_steps"], stored(tmp_path)["strategy.h"]) == (16, 4)


def test_the_values_are_printed_stored_and_planned(workdir, capsys):
    options = "--model mlp --data fake --data.samples 64 --max-steps 25"
    assert main(f"train {options} --out run".split()) == 0
    chosen = "strategy.h 5, strategy.outer_lr 1.0, strategy.outer_momentum 0.0, strategy.outer_nesterov True"
    assert f"Chosen for this run: {chosen}, optimizer adamw, lr 0.003" in capsys.readouterr().out.splitlines()
    assert (stored(workdir / "run")["strategy.h"], stored(workdir / "run")["optimizer"]) == (5, "adamw")
    (planned,) = farflung.plan("diloco", model="mlp", data=FAKE, max_steps=25)
    sent = farflung.load("run").summary["bytes_sent_per_node"]
    assert planned["bytes_sent_per_node_per_step"] * 25 == pytest.approx(sent)


def frozen_gpt():
    model = GPT(16, 6, 8, 1, 1)
    model.embedding.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"model": "mlp", "data": FAKE}, "muon"),
        ({"model": "mlp", "data": FAKE, "schedule_steps": 199}, "adamw"),
        ({"model": TINY_GPT, "train_data": tokens(), "schedule_steps": 1}, "muon"),
        ({"model": "mlp", "data": FAKE, "optimizer": {"weight_decay": 0.1}}, "muon"),
        ({"model": "mlp", "data": FAKE, "optimizer": {"eps": 1e-6}}, "adamw"),
        ({"model": "mlp", "data": FAKE, "strategy": farflung.QSR(average_m=True)}, "adamw"),
        ({"model": TINY_GPT, "train_data": tokens()}, "muon"),
        ({"model": partial(GPT, 16, 6, 8, 1, 1), "train_data": tokens()}, "muon"),
        ({"model": frozen_gpt, "train_data": tokens()}, "adamw"),
        ({"model": perceptron, "train_data": points(16)}, "adamw"),
    ],
)
def test_the_optimizer_goes_by_the_kind_of_model(options, optimizer, tmp_path):
    farflung.train(**{"schedule_steps": 200} | options, max_steps=1, out=tmp_path, progress=False)
    assert stored(tmp_path)["optimizer"] == optimizer


def test_a_run_from_saved_weights_gets_adamw(tmp_path):
    run = partial(farflung.train, "mlp", data=FAKE, max_steps=1, schedule_steps=200, progress=False)
    run(out=tmp_path / "first")
    run(init_from=tmp_path / "first", out=tmp_path / "second")
    assert stored(tmp_path / "second")["optimizer"] == "adamw"


def test_muon_orthogonalizes_a_kernel_as_a_matrix():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(4, 3)).double()
    data = TensorDataset(torch.randn(16, 2, 3, 3, dtype=torch.float64), torch.arange(16) % 3)
    as_matrix = nn.Sequential(nn.Flatten(), nn.Linear(18, 4), copy.deepcopy(model[2])).double()
    as_matrix[1].load_state_dict({"weight": model[0].weight.flatten(1), "bias": model[0].bias})
    kernel, matrix = (train(each, data, optimizer="muon").model for each in (model, as_matrix))
    torch.testing.assert_close(kernel[0].weight.flatten(1), matrix[1].weight, rtol=0, atol=1e-12)


def test_muon_is_refused_where_it_would_do_nothing():
    with pytest.raises(farflung.BadInputError, match="no hidden matrix"):
        train(nn.Linear(6, 3), points(16), optimizer="muon")


@pytest.mark.parametrize("strategy", ["diloco", farflung.DiLoCo()], ids=["name", "instance"])
def test_a_resume_takes_what_it_leaves_out_from_the_stored_run(strategy, tmp_path):
    options = {"batch_size": 4, "seed": 3, "num_nodes": 2, "optimizer": "sgd", "clip_norm": 0.5, "schedule": "constant"}
    run = partial(farflung.train, perceptron(), points(64), progress=False)
    run(strategy=farflung.DiLoCo(compress="int8"), max_steps=9, out=tmp_path, **options)
    resumed = run(strategy=strategy, max_steps=30, out=tmp_path, resume=True)
    whole = run(strategy=farflung.DiLoCo(h=3, outer_momentum=0, compress="int8"), max_steps=30, **options)
    assert_same(resumed.model.state_dict(), whole.model.state_dict(), 0)
    with pytest.raises(farflung.BadInputError, match="seed is 3 in that run"):
        run(seed=0, out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("first", "again"),
    [
        ({"optimizer": torch.optim.SGD, "lr": 0.3}, {"optimizer": torch.optim.SGD}),
        ({"strategy": {"name": "diloco", "outer_lr": 0.1}}, {"strategy": {"name": "diloco", "outer_optimizer": "sgd"}}),
        (
            {"strategy": farflung.DiLoCo(outer_optimizer={"name": "muon", "use_muon": True, "momentum": 0.5})},
            {"strategy": farflung.DiLoCo(outer_optimizer={"name": "muon", "momentum": 0.5})},
        ),
    ],
)
def test_a_resume_takes_the_options_of_a_part_that_it_names_again(first, again, tmp_path):
    run = partial(train, perceptron(), points(64), schedule_steps=9)
    run(max_steps=4, out=tmp_path, **first)
    resumed = run(max_steps=9, out=tmp_path, resume=True, **again)
    assert_same(resumed.model.state_dict(), run(max_steps=9, **first).model.state_dict(), 0)


def test_an_extension_that_is_given_up_sets_no_rate(tmp_path):
    def rates(out, *lengths, **last):
        seen = []
        run = partial(farflung.train, perceptron(), points(64), out=tmp_path / out, resume=True, progress=False)
        for steps in lengths:
            run(max_steps=steps)
        run(max_steps=30, callback=lambda info: seen.append(info.lr), **last)
        return seen

    assert rates("back", 10, 14, from_step=10) == rates("straight", 10)


def test_wrap_assumes_a_short_run_and_a_loaded_state_brings_its_own_rounds():
    def state_after(steps, optimizer):
        for _ in range(steps):
            cross_entropy(model, points(4)[:]).backward()
            optimizer.step()
        return optimizer.state_dict()

    model = perceptron()
    short = state_after(1, farflung.wrap(model, torch.optim.SGD(model.parameters())))["strategy"]
    assert (short["h"], short["outer_lr"], short["outer_momentum"]) == (10, 1, 0)
    saved = state_after(1, farflung.wrap(model, torch.optim.SGD(model.parameters()), schedule_steps=400))
    optimizer = farflung.wrap(model, torch.optim.SGD(model.parameters()))
    optimizer.load_state_dict(saved)
    assert state_after(1, optimizer)["strategy"]["h"] == 20
