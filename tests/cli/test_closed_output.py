"""Work goes on when nobody reads what it prints."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch
from children import in_child
from helpers import cross_entropy, perceptron, points, read_summary, train

import farflung
from farflung.cli.main import main

pytestmark = pytest.mark.usefixtures("workdir")

SMALL = "--model mlp --data fake --data.shape 6 --data.samples 64 --batch-size 4 --max-steps 4 --processes 1"


@contextlib.contextmanager
def broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as stream:  # Closing it fails if any text is left in its buffer.
        yield stream


@contextlib.contextmanager
def closed_file():
    with Path("log").open("w") as stream:
        pass
    yield stream


@contextlib.contextmanager
def output_to(kind):
    with kind() as out, kind() as error, contextlib.redirect_stdout(out), contextlib.redirect_stderr(error):
        yield


def printing_loss(model, batch):
    print("Out", flush=True)
    print("Error", file=sys.stderr, flush=True)
    return cross_entropy(model, batch)


@pytest.mark.parametrize("kind", [broken_pipe, closed_file, contextlib.nullcontext])
def test_commands_finish_and_keep_their_exit_codes(kind):
    with output_to(kind):
        assert main(f"train {SMALL} --out run".split()) == 0
        assert main(["resume", "run"]) == 0
        assert main(f"plan ddp {SMALL}".split()) == 0
        assert main(["resume", "nowhere"]) == 2
    assert read_summary(Path("run"))["steps"] == 4


def test_functions_finish_also_if_the_users_code_prints():
    options = {"model": perceptron(), "train_data": points(32), "loss": printing_loss, "max_steps": 2, "processes": 1}
    with output_to(broken_pipe):
        assert farflung.train(**options).summary["steps"] == 2
        assert "write" not in vars(sys.stdout)
    with output_to(broken_pipe):
        assert len(farflung.compare("ddp", "fedavg", **options).rows) == 2


@pytest.mark.slow
def test_worker_processes_finish_too(workdir):
    def run():
        with broken_pipe() as stream:
            os.dup2(stream.fileno(), 1)
            os.dup2(stream.fileno(), 2)
        torch.set_num_threads(2)
        return train(perceptron(), points(32), loss=printing_loss, processes=2).summary["steps"]

    assert in_child(run) == 6
