"""Mistakes are found before the training, and what goes wrong later leaves a checkpoint."""

import io
import json
import os
import resource
import shutil
import signal
import tarfile
from functools import partial
from pathlib import Path

import datasets
import PIL.Image
import psutil
import pytest
import torch
from children import in_child, on_ranks
from helpers import assert_same, cross_entropy, perceptron, points, train
from torch import nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import farflung
from farflung.testing import check_strategy

pytestmark = pytest.mark.usefixtures("workdir")

INPUTS, LABELS = points(32).tensors
IN_WORKERS = pytest.param(2, marks=pytest.mark.slow)


def saved_steps(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-*"))


def listed(seed):
    return list(points(32, seed))


CHANGES = {
    "another split": lambda seed: {"train_data": Subset(points(64), range(seed, 32 + seed))},
    "data in a list": lambda seed: {"train_data": listed(seed)},
    "one label in a list": lambda seed: {"train_data": [*listed(0)[:-1], (INPUTS[0], LABELS[0] * 0 + seed)]},
    "a small part of it": lambda seed: {"train_data": ConcatDataset([points(320), points(2, seed)])},
    "one node's data": lambda seed: {"train_data": lambda node, _: points(8, node + 10 * seed * (node == 3))},
    "validation data": lambda seed: {"val_data": points(8, seed)},
    "validation data in a list": lambda seed: {"val_data": listed(seed)},
}


@pytest.mark.parametrize("data", CHANGES.values(), ids=CHANGES)
def test_a_resume_refuses_other_data_and_takes_the_same(data):
    run = partial(train, perceptron(), train_data=points(32), out="run", resume=True)
    run(max_steps=2, **data(0))
    with pytest.raises(farflung.BadInputError, match=r"(checksum|fingerprint) of the (training|validation) data"):
        run(**data(1))
    assert run(**data(0)).summary["steps"] == 6


def test_data_with_a_random_generator_of_its_own_resumes():
    class Noisy(list):
        def __getitem__(self, index):
            return INPUTS[index] + os.urandom(1)[0] / 1000, LABELS[index]

    for steps in (2, 4):
        assert train(perceptron(), Noisy(range(32)), out="run", resume=True, max_steps=steps).summary["steps"] == steps


@pytest.mark.parametrize("processes", [1, IN_WORKERS])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP], ids=lambda number: number.name)
def test_a_schedulers_signal_saves_and_stops(number, processes, workdir):
    def run():
        signal.signal(number, signal.SIG_DFL)
        options = {"out": workdir / "run", "max_steps": 5000, "processes": processes}
        train(
            perceptron(), points(32), callback=lambda info: info.step == 3 and os.kill(os.getpid(), number), **options
        )

    assert isinstance(in_child(run), KeyboardInterrupt)
    assert 3 <= saved_steps()[0] < 5000


@pytest.mark.parametrize("processes", [1, IN_WORKERS])
def test_a_failed_callback_leaves_a_checkpoint_that_resumes(processes):
    run = partial(train, perceptron(), points(32), max_steps=300, processes=processes)
    with pytest.raises(ZeroDivisionError):
        run(out="run", callback=lambda info: 1 / (info.step - 3))
    assert 3 <= saved_steps()[0] < 300
    assert_same(run(out="run", resume=True, processes=1).model.state_dict(), run(processes=1).model.state_dict())


@pytest.mark.slow
def test_a_callback_that_fails_on_one_host_leaves_a_checkpoint(workdir):
    def run(rank):
        options = {"out": workdir / "run", "max_steps": 5000}
        train(perceptron(), points(32), callback=lambda info: rank and 1 / (info.step - 3), **options)

    stopped, failed = on_ranks(run)
    assert isinstance(stopped, KeyboardInterrupt)
    assert isinstance(failed, ZeroDivisionError)
    assert 3 <= saved_steps()[0] < 5000


@pytest.mark.parametrize("processes", [1, IN_WORKERS])
def test_a_failed_evaluation_leaves_a_checkpoint(processes):
    val = [*points(20), (INPUTS[0], torch.tensor(7))]
    with pytest.raises((IndexError, farflung.RunFailedError), match="Target 7"):
        train(perceptron(), points(32), val, out="run", val_interval=4, processes=processes)
    assert saved_steps() == [4]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"val_data": TensorDataset(INPUTS[:, :5], LABELS)}, "cannot be evaluated on val_data"),
        ({"val_data": TensorDataset(INPUTS, torch.arange(32) // 10)}, "val_data has the label 3"),
        ({"train_data": TensorDataset(INPUTS, LABELS + 3)}, "no class of the model"),
        ({"train_data": TensorDataset(INPUTS[:, :5], LABELS)}, r"does not fit the data.*\[4, 5\]"),
        ({"train_data": [(INPUTS[0, : 1 + index % 5], 0) for index in range(32)]}, "pass collate"),
        ({"loss": lambda output, target: functional.cross_entropy(output, target)}, "model and a batch"),
        ({"loss": lambda output, target: (output - target).square().mean()}, "model and a batch"),
        ({"loss": lambda output, target: output.softmax(1)}, "model and a batch"),
        ({"loss": lambda model, batch: (cross_entropy(model, batch), torch.tensor(62.5))}, "not a metric"),
        ({"schedule": lambda done: None}, "schedule gave None"),
        ({"strategy": {"name": "diloco", "outer_lr": 1e39}}, "outer_lr cannot be"),
    ],
)
def test_a_mistake_is_named_before_a_step_is_taken(changes, cause):
    steps = []
    with pytest.raises(farflung.BadInputError, match=cause):
        train(**{"model": perceptron(), "train_data": points(32)} | changes, callback=steps.append)
    assert not steps


@pytest.mark.slow
def test_checks_need_some_processes():
    with pytest.raises(farflung.BadInputError, match="processes cannot be"):
        check_strategy(farflung.FedAvg(h=3), processes=[])


def test_a_checkpoint_step_past_the_end_is_warned_of(capsys):
    train(perceptron(), points(32), out="run", checkpoint_steps=[2, 60])
    assert "lists step 60" in capsys.readouterr().err


def test_a_deleted_run_folder_is_named_as_such():
    with pytest.raises(farflung.RunFailedError, match="deleted or moved"):
        train(perceptron(), points(32), out="run", callback=lambda info: shutil.rmtree("run", ignore_errors=True))


@pytest.mark.slow
def test_a_host_with_an_empty_disk_gets_advice(workdir):
    def run(rank):
        return train(perceptron(), points(32), out=workdir / f"host-{rank}", resume=True, checkpoint_interval=2).summary

    on_ranks(run)
    shutil.rmtree("host-1")
    assert all("copy the run folder there" in str(outcome) for outcome in on_ranks(run))


def test_a_named_model_that_cannot_fit_is_never_allocated(workdir):
    Path("text.txt").write_text("hello world\n" * 500)

    def run():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (3 << 30),) * 2)
        with pytest.raises(farflung.BadInputError, match=r"has 8,0\d\d,\d+,\d+ parameters"):
            farflung.train({"name": "gpt", "width": 4096, "depth": 40}, data=workdir / "text.txt")
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

    assert in_child(run) < 500


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", "", "is empty"),
        ("\n  \n", "", "is empty"),
        ("seed: 1\nlr:\u00a00.1\n", "", "line 2 has a no-break space"),
        ("strategy:\n\u00a0\u00a0name: ddp\n", "", "line 2 has a no-break space"),
        ("seed: 1", "--data mnist --data=fake", "data lists 'mnist'"),
    ],
)
def test_a_command_that_would_be_misread_is_refused(refusal, text, options, cause):
    Path("recipe.yaml").write_text(text)
    assert cause in refusal("train", "--config", "recipe.yaml", *options.split())


def test_the_header_of_an_edge_list_of_names_is_skipped():
    Path("edges.csv").write_text("source,target\nnorth,south\nsouth,east\neast,west\nwest,north\n")
    listed, ring = (train(perceptron(), points(32), strategy=farflung.DPSGD(topology=t)) for t in ("edges.csv", "ring"))
    assert listed.summary["spectral_gap"] == pytest.approx(ring.summary["spectral_gap"])


def write_split(split, names, labels):
    def png(name):
        PIL.Image.new("L", (4, 4), 255 * (name == "light")).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)})
    table = datasets.Dataset.from_dict({"image": [png(names[label]) for label in labels], "label": labels}, features)
    table.to_parquet(f"set/{split}.parquet")


def test_splits_may_number_their_classes_differently_or_have_no_labels():
    run = partial(farflung.train, "mlp", data="./set", image_size=4, max_steps=20, progress=False)
    write_split("train", ["dark", "light"], [0, 1] * 8)
    write_split("test", ["light", "dark"], [0, 1, 1])
    assert run().summary["test_accuracy"] == 1
    write_split("test", ["dark", "light"], [-1] * 4)
    summary = run(val_split=0.25).summary
    assert (summary["val_samples"], summary.get("test_samples")) == (4, None)


def test_archives_are_unpacked_without_tarfiles_filter_and_stay_inside_the_cache(workdir, monkeypatch):
    from farflung.data.images import published

    def archive_of(name):
        with tarfile.open("archive.tar", "w") as file:
            file.addfile(tarfile.TarInfo(name))
        return Path("archive.tar")

    unpack = tarfile.TarFile.extractall
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path, members=None: unpack(self, path, members))
    monkeypatch.setattr(published, "_download", lambda name, *details: archive_of(name))
    (workdir / "cache").mkdir()
    assert (published._unpacked("good/file", "", "good") / "file").exists()
    with pytest.raises(farflung.BadInputError, match="no plain file inside it"):
        published._unpacked("../outside", "", "bad")


@pytest.mark.parametrize("processes", [1, IN_WORKERS])
def test_with_more_nodes_than_weights_compression_sends_no_empty_pieces(processes):
    run = partial(train, nn.Linear(6, 3).double(), points(80), num_nodes=40, optimizer="sgd", max_steps=2)
    packed = run(strategy=farflung.FedAvg(h=2, compress="bf16"), processes=processes)
    assert packed.summary["bytes_sent_per_node"] == 2 * 39 * 21 * 2 / 40
    assert_same(packed.model.state_dict(), run(strategy=farflung.FedAvg(h=2)).model.state_dict(), 1e-3)


def test_the_traffic_file_spells_a_graph_out_once_and_prices_its_outages():
    options = {"strategy": farflung.DPSGD(topology="complete"), "outages": {0: [2], 1: [2, 3]}, "max_steps": 3}
    summary = train(perceptron(), points(32), bandwidth="1Mbit", step_time="1s", out="run", **options).summary
    events = [json.loads(line)["events"][0] for line in Path("run/traffic.jsonl").read_text().splitlines()[1:]]
    assert [("nodes" in event, event.get("absent")) for event in events] == [
        (True, None),
        (False, [0, 1]),
        (False, [1]),
    ]
    assert summary["waiting_seconds"] == pytest.approx((3 + 1 + 2) * events[0]["payload"] * 8 / 1e6)


@pytest.mark.slow
def test_a_checkpoint_of_many_tiny_nodes_is_cut_into_files():
    model = nn.Sequential(nn.Linear(6, 3), *(nn.PReLU() for _ in range(198)))
    train(model.double(), points(101), num_nodes=101, optimizer="sgd", max_steps=1, out="run")
    assert len(list(Path("run").glob("checkpoints/*/nodes-*.safetensors"))) == 2


def test_training_data_that_runs_out_leaves_a_checkpoint():
    with pytest.raises(farflung.BadInputError, match="has run out"):
        train(perceptron(), iter(listed(0)), out="run")
    assert saved_steps() == [2]


@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
def test_a_callback_that_ends_the_program_leaves_a_checkpoint(ending):
    def end(info):
        if info.step == 3:
            raise ending

    with pytest.raises(ending):
        train(perceptron(), points(32), out="run", callback=end)
    assert saved_steps() == [3]
