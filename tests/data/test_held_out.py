"""Which samples a run trains, validates and tests on."""

import shutil
from pathlib import Path

import pytest
from corpora import on_text, write
from data_helpers import opened, run, write_folder
from helpers import perceptron, points, read_metrics, read_summary, train

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.usefixtures("workdir")

TRAIN = "train --model mlp --max-steps 2 --out run"


def samples(summary):
    return summary["val_samples"], summary.get("test_samples")


def test_the_test_set_is_scored_only_at_the_end(capsys):
    assert main(f"{TRAIN} --val-interval 1 --target-accuracy 0.01".split()) == 0
    assert samples(read_summary(Path("run"))) == (600, 1000)
    assert {key for row in read_metrics(Path("run")) for key in row if key.startswith("test")} == set()
    assert "on 1,000 samples" in capsys.readouterr().out
    assert "test accuracy" in " ".join(farflung.report("run").rows[0]).replace("_", " ")


def test_every_seed_validates_on_the_same_samples_and_trains_on_the_others():
    first = opened(seed=0)
    second = opened(seed=1)
    assert first.val.sources[0].indices.equal(second.val.sources[0].indices)
    assert sorted([*first.train[0].indices.tolist(), *first.val.sources[0].indices.tolist()]) == [*range(6000)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"val_split": 0}, (0, 1000)),
        ({"val_split": 0.05}, (300, 1000)),
        ({"skip_test": True}, (600, None)),
        ({"val_size": 7, "subset": 100}, (7, 1000)),
        ({"subset": 5990}, (10, 1000)),
        ({"subset": 6000, "val_interval": 1}, (0, 1000)),
    ],
)
def test_what_is_held_out(options, expected):
    assert samples(run(max_steps=1, **options).summary) == expected


def test_without_validation_a_target_goes_by_the_test_score(refusal):
    assert "needs validation data" in refusal(*f"{TRAIN} --val-split 0 --val-interval 1".split())
    assert main(f"{TRAIN} --val-split 0 --target-accuracy 0.01".split()) == 0
    assert main(f"{TRAIN}2 --val-split 0 --target-accuracy 0.99".split()) == 21
    assert farflung.report("run", target_accuracy=0.01).rows[0]["seconds_to_target"] > 0


def test_an_image_folder_is_tested_only_on_labelled_images():
    root = write_folder(Path("images"))
    shutil.copytree(root / "val", root / "test")
    assert samples(run(data=root).summary) == (6, 6)
    shutil.rmtree(root / "val")
    assert samples(run(data=root).summary) == (2, 6)
    (root / "test/a").rename(root / "test/unsorted")
    assert samples(run(data=root).summary) == (2, None)


@pytest.mark.parametrize(
    ("splits", "options", "expected"),
    [
        ("train test", {}, (5, 2)),
        ("train test", {"val_split": 0}, (0, 2)),
        ("train test", {"val_split": 0.1}, (10, 2)),
        ("train test", {"skip_test": True}, (5, None)),
        ("train val test", {}, (3, 2)),
        ("train", {"val_split": 0}, (5, None)),
    ],
)
def test_a_text_never_validates_on_its_test_split(splits, options, expected):
    windows = {"train": 100, "val": 3, "test": 2}
    for split in splits.split():
        write(f"corpus/{split}.txt", "x" * (8 * windows[split] - 1))
    assert samples(on_text("corpus", max_steps=1, **options).summary) == expected


@pytest.mark.parametrize(("val_size", "expected"), [(None, 10_000), ("all", 10_001)])
def test_a_large_validation_set_is_sampled(val_size, expected):
    result = train(perceptron(), points(16), points(10_001), val_size=val_size, val_batch_size=5000, max_steps=1)
    assert result.summary["val_samples"] == expected


def test_a_large_text_is_evaluated_on_a_fixed_number_of_tokens():
    data = {"name": write("a.txt", "x" * 600_000), "held_out": 0.5}
    assert on_text(data, context_length=64, max_steps=1, val_nodes=0, val_batch_size=512).summary["val_samples"] == 4096
