"""`farflung doctor` on the CPU. `tests/devices/test_gpu.py` runs it on a GPU."""

from pathlib import Path

import pytest

import farflung
from farflung.cli.main import main
from farflung.engine import traced
from farflung.strategies.catalog import STRATEGIES


@pytest.mark.slow
def test_it_passes_and_writes_a_result_that_names_no_path(workdir, capsys):
    assert main(["doctor", "--device", "cpu", "--out", "found"]) == 0
    text = Path("found/doctor.txt").read_text()
    assert text.strip() in capsys.readouterr().out
    for check in (*(f"strategy {name} " for name in STRATEGIES.entries), "autocast fp16", "resume", "traced"):
        assert check in text
    assert "FAILED" not in text
    assert "/" not in text


@pytest.mark.slow
def test_it_finds_a_fast_path_that_is_wrong(workdir, capsys, monkeypatch):
    real = traced.TracedExecutor.run

    def with_doubled_gradients(executor, *arguments):
        scores = real(executor, *arguments)
        executor._pass.nodes.grads.mul_(2)
        return scores

    monkeypatch.setattr(traced.TracedExecutor, "run", with_doubled_gradients)
    monkeypatch.setattr(STRATEGIES, "entries", {name: STRATEGIES.entries[name] for name in ("fedavg", "diloco")})
    assert main(["doctor", "--device", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "engine, perceptron: the engine gave up tracing" in printed.out
    assert "Some checks failed" in printed.err


def test_a_missing_device_and_a_bad_folder_are_refused_at_once(refusal):
    assert "has no device cuda:99" in refusal("doctor", "--device", "cuda:99")
    Path("taken").touch()
    with pytest.raises(farflung.BadInputError, match="Give another folder"):
        farflung.doctor("cpu", out="taken")
