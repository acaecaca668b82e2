import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from helpers import read_metrics, read_summary
from safetensors.torch import load_file

import farflung
from farflung.cli.main import main
from farflung.config.options import FLAGS
from farflung.data.images.published import SAMPLE_DIR, fashion_mnist_sample
from farflung.models.small import mlp

pytestmark = pytest.mark.usefixtures("workdir")

SMALL = ["train", "--model", "mlp", "--max-steps", "6", "--device", "cpu"]
MLP_BYTES = 4 * 101_770


def run(options, out="run"):
    assert main([*SMALL, *options.split(), "--out", out]) == 0
    return Path(out)


def content(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: farflung.train("mlp", strategy={"name": "diloco", "aggregate": "torch.mean"}), "is built in"),
        (lambda: farflung.train("mlp", strategy={"name": "diloco", "compress": "math.sqrt"}), "does not take"),
        (lambda: farflung.train("mlp", strategy={"name": "dpsgd", "gamma": 1e39}), "less than or equal"),
        (lambda: farflung.train(lambda width: None), "The model function does not take"),
        (lambda: farflung.load(None), "folder cannot be None"),
        (lambda: farflung.load("run", 3), "model must be a module"),
        (lambda: farflung.report("run", out=3), "out cannot be 3"),
        (lambda: farflung.wrap(torch.nn.Linear(1, 1), torch.optim.SGD), "wrap takes"),
    ],
)
def test_a_value_of_the_wrong_kind_gets_a_message_and_no_raw_exception(call, words):
    with pytest.raises(farflung.BadInputError, match=words):
        call()


def test_run_folder():
    folder = run("--strategy.h 2 --log-interval 4 --val-interval 3")
    assert set(content(folder)) == {
        "config.yaml",
        "metrics.jsonl",
        "summary.json",
        "model.safetensors",
        "partition.json",
        "traffic.jsonl",
    }
    assert (folder / "checkpoints" / "step-00000006").is_dir()
    summary, rows = read_summary(folder), read_metrics(folder)
    traffic = 3 * 2 * (3 / 4) * MLP_BYTES
    expected = {
        "format_version": 1,
        "steps": 6,
        "parameters": 101_770,
        "val_samples": 600,
        "test_samples": 1000,
        "syncs": 3,
        "bytes_sent_per_node": traffic,
        "bytes_received_per_node": traffic,
        "device": "cpu",
        "node_val_accuracy": summary["val_accuracy"],
    }
    assert {key: summary[key] for key in expected} == expected
    assert min(summary["seconds_to_first_step"], summary["seconds_per_step"]) > 0
    assert summary["versions"]["farflung"] == farflung.__version__
    assert {row["step"] for row in rows} == {3, 4, 6}
    assert [row["step"] for row in rows if "val_loss" in row] == [3, 6]
    assert all(row["bytes_sent_per_node"] == row["step"] // 2 * traffic / 3 for row in rows)

    model = mlp()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    images, labels = fashion_mnist_sample().test.take(torch.arange(1000))
    scores = model(images).detach()
    assert summary["test_accuracy"] == pytest.approx(float((scores.argmax(1) == labels).double().mean()), abs=1.5e-3)
    assert summary["test_loss"] == pytest.approx(float(torch.nn.functional.cross_entropy(scores, labels)), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        "--strategy.h 2 --seed 5 --lr 1e-5 --clip-norm 0.5 --optimizer.betas 0.8,0.9 --val-split 0.1",
        "--strategy ddp --optimizer sgd --optimizer.momentum 0.9 --micro-batch-size 20 --shuffle false",
        "--strategy fedavg --strategy.h 4 --dtype float64 --param-groups {'*.bias':{'lr':0.1}}",
        "--strategy.h 2 --strategy.outer-optimizer adam --strategy.outer-optimizer.eps 1e-3",
        "--optimizer torch.optim.RMSprop --optimizer.alpha 0.9 --warmup-steps 3",
    ],
)
def test_config_repeats_the_run_bit_for_bit(options):
    first = run(options)
    assert main(["train", "--config", "run/config.yaml", "--out", "again"]) == 0
    first, again = content(first), content(Path("again"))
    assert again["model.safetensors"] == first["model.safetensors"]
    assert yaml.safe_load(again["config.yaml"]) == yaml.safe_load(first["config.yaml"])


def test_config_holds_every_option_resolved():
    config = yaml.safe_load((run("") / "config.yaml").read_text())
    assert FLAGS.keys() - config.keys() == {"out", "progress", "resume", "from_step"}
    resolved = {"lr": 3e-3, "num_nodes": 4, "optimizer": "adamw", "strategy.h": 2, "strategy.outer_lr": 1.0}
    assert {key: config[key] for key in resolved} == resolved


def test_both_spellings_give_one_run():
    first = run("--num-nodes 3 --strategy diloco --strategy.h 2 --strategy.outer-lr 0.5", "a")
    second = run("--num_nodes=3 --strategy DiLoCo --strategy.h=2 --strategy.outer_lr 5e-1", "b")
    assert content(first)["model.safetensors"] == content(second)["model.safetensors"]
    assert read_summary(second)["bytes_sent_per_node"] == pytest.approx(3 * 2 * (2 / 3) * MLP_BYTES)


def test_each_run_without_out_gets_a_new_folder():
    assert main(SMALL) == main(SMALL) == 0
    assert len(list(Path("runs").glob("*/summary.json"))) == 2


def test_model_by_import_path():
    Path("own_network.py").write_text(
        "from torch import nn\n"
        "def build(num_classes, width: int = 3):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, num_classes))\n"
    )
    assert read_summary(run("--model own_network.build --model.width 5"))["parameters"] == 785 * 5 + 6 * 10


def test_progress_can_be_turned_off(capsys):
    run("--progress false")
    assert capsys.readouterr() == ("", "")


def test_help_lists_every_option(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    assert {name.replace("_", "-") for name in FLAGS} <= set(re.findall(r"--([\w-]+)", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--num-node 4", "Did you mean --num-nodes?"),
        ("--h 5", "Did you mean --strategy.h?"),
        ("--strategy dilco", "Did you mean diloco?"),
        ("--strategy.outer-lrr 1", "Did you mean strategy.outer_lr?"),
        ("--strategy ddp --strategy.h 5", "an option of fedavg, diloco"),
        ("--optimizer adamww", "Did you mean adamw?"),
        ("--optimizer.momentum 0.9", "an option of sgd"),
        ("--model lenet", "Did you mean lenet5?"),
        ("--model absent_module.Net", "cannot be imported"),
        ("--data fashion-mnst", "Did you mean fashion-mnist?"),
        ("--data-dir .", "Did you mean --data fashion-mnist?"),
        ("--device gpu", "auto, cpu, cuda"),
        ("--dtype int8", "float32"),
        ("--shuffle perhaps", "--shuffle"),
        ("--seed", "--seed"),
        ("stray", "stray"),
        ("--num-nodes 0", "--num-nodes"),
        ("--num-nodes 2.5", "--num-nodes"),
        ("--num-nodes 6001", "too few"),
        ("--batch-size -1", "--batch-size"),
        ("--max-steps 0", "--max-steps"),
        ("--lr -1e-3", "--lr"),
        ("--lr nan", "finite"),
        ("--clip-norm 0", "--clip-norm"),
        ("--strategy.h 0", "strategy.h"),
        ("--strategy.outer-momentum 1", "less than 1"),
        ("--optimizer.betas 2,3", "beta"),
        ("--val-split 1", "--val-split"),
        ("--val-split 1e-9", "one side empty"),
        ("--subset 1.5", "--subset"),
        ("--H 5", "Did you mean --strategy.h?"),
        ("--strategy.H 5", "Did you mean strategy.h?"),
        ("--model vit_base", "Did you mean vit_b_16?"),
        ("--crop-padding 2", "applies to augment crop-flip"),
        ("--optimizer shampoo --optimizer.beta3 -0.5", "beta3"),
        ("--strategy dgc --strategy.warmup 4,2", "rising order"),
        ("--micro-batch-size 33", "batch_size 32"),
        ("--num-nodes 2 --processes 3", "3 processes"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(refusal, options, advice):
    assert advice in refusal(*SMALL, *options.split())
    assert not Path("runs").exists()


def test_misspelt_command(refusal):
    assert "Did you mean train?" in refusal("trian")


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda path: shutil.rmtree(path.parent), "does not exist"),
        (Path.unlink, "lacks train-images"),
        (lambda path: path.write_bytes(b""), "train-images-idx3-ubyte.gz is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "train-images-idx3-ubyte.gz is truncated"),
        (lambda path: path.write_text("<html>Not found</html>"), "train-images-idx3-ubyte.gz is not an IDX file"),
    ],
)
def test_missing_or_damaged_data(refusal, damage, problem):
    damage(shutil.copytree(SAMPLE_DIR, Path("data")) / "train-images-idx3-ubyte.gz")
    assert problem in refusal(*SMALL, "--data", "fashion-mnist", "--data-dir", "data")


def test_a_finished_run_is_never_overwritten(refusal):
    before = content(run(""))
    assert "already holds a run" in refusal(*SMALL, "--seed", 1, "--out", "run")
    assert content(Path("run")) == before


def test_a_folder_that_a_run_is_writing_to_is_refused(refusal):
    messages = []

    def intrude(info):
        messages.append(refusal(*SMALL, "--out", "run"))

    farflung.train("mlp", max_steps=1, out="run", progress=False, callback=intrude)
    assert "Another run is writing to run" in messages[0]
    assert read_summary(Path("run"))["steps"] == 1


def test_out_that_is_a_file(refusal):
    Path("notes").write_text("mine")
    assert "Cannot use notes" in refusal(*SMALL, "--out", "notes")
    assert Path("notes").read_text() == "mine"


def test_a_run_too_large_for_memory_is_told_what_fits(refusal, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=30_000_000))
    message = refusal(*SMALL, "--num-nodes", 1000)
    assert "30 MB" in message
    fitting = int(re.search(r"About (\d+) nodes would fit", message)[1])
    assert 15_000_000 < fitting * 4 * MLP_BYTES < 30_000_000  # Weights, gradients and AdamW's two moments.
    refusal(*SMALL, "--num-nodes", fitting + 1)
    run(f"--num-nodes {fitting}")


def test_a_diverging_run_fails_and_names_node_and_step(capsys):
    assert main([*SMALL, "--optimizer", "sgd", "--lr", "1e30", "--out", "run"]) == 1
    assert re.fullmatch(r"farflung: The loss is (nan|inf) on node 0 at step 2\..*\n", capsys.readouterr().err)
    assert not Path("run/model.safetensors").exists()


def test_an_interrupt_exits_with_130(capsys):
    Path("impatient.py").write_text("def build():\n    raise KeyboardInterrupt\n")
    assert main([*SMALL, "--model", "impatient.build"]) == 130
    assert capsys.readouterr().err == "farflung: Interrupted.\n"


PROGRESS = r"step 6/6  loss [\d.]+  accuracy [\d.]+%  sent [\d.]+ \w?B\s+[\d,]+ samples/s  0:00:00 left"


def test_python_dash_m_prints_plain_lines_to_a_pipe():
    done = subprocess.run([sys.executable, "-m", "farflung", *SMALL], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert re.search(PROGRESS, done.stdout)
    assert "on 1,000 samples" in done.stdout


def test_a_terminal_gets_the_live_display_and_its_cursor_back():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    command, shown = [sys.executable, "-m", "farflung", *SMALL], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    text = shown.decode()
    assert process.returncode == 0, text
    assert "━" in text
    assert re.search(PROGRESS, text)
    assert 0 <= text.rfind("\x1b[?25l") < text.rfind("\x1b[?25h") < text.find("Sent per node")
