import sys

import pytest
import torch

from farflung.cli.main import main

# These have few tests and take long. Started last, one would leave the other test process idle.
SLOWEST_FILES = ["sharding", "main_job", "conformance", "shampoo_layouts", "docs", "two_hosts", "clusters", "processes"]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST_FILES)


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty current folder, from which nothing can be downloaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # The command adds the current folder.
    monkeypatch.setenv("FARFLUNG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FARFLUNG_FASHION_MNIST_URL", "no-downloads-in-tests")
    for forces_a_terminal in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(forces_a_terminal, raising=False)
    return tmp_path


@pytest.fixture
def refusal(workdir, capsys):
    """Runs a command that must end with exit code 2 and one line, and gives that line."""

    def run(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        output, message = capsys.readouterr()
        assert (code, output) == (2, "")
        assert message.startswith("farflung: ")
        assert len(message.splitlines()) == 1
        return message

    return run


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
