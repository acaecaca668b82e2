"""What a stand-in for torch-xla finds in the environment when it is imported. Real XLA never runs here."""

import os
import subprocess
import sys

import pytest

import farflung
from farflung._util import xla

VARIABLES = ("PJRT_DEVICE", "TPU_SKIP_MDS_QUERY")
STAND_IN = f"import os\nraise SystemExit(repr([os.environ.get(name) for name in {VARIABLES}]))\n"
TPU, NETWORK_CARD = "0x005e", "0x0042"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "torch_xla.py").write_text(STAND_IN)
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_xla", raising=False)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("chip", "given", "found"),
    [
        (NETWORK_CARD, {}, ["CPU", "1"]),
        (NETWORK_CARD, {"PJRT_DEVICE": "CUDA"}, ["CUDA", "1"]),
        (NETWORK_CARD, {"PJRT_DEVICE": "TPU"}, ["TPU", None]),
        (TPU, {}, [None, None]),
    ],
)
def test_metadata_is_left_alone_unless_there_is_a_tpu_or_the_user_names_one(tmp_path, monkeypatch, chip, given, found):
    card = tmp_path / "pci" / "0000:00:04.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x1ae0\n")
    (card / "device").write_text(f"{chip}\n")
    monkeypatch.setattr(xla, "_PCI_DEVICES", card.parent)
    os.environ.update(given)
    with pytest.raises(SystemExit) as stop:
        farflung.train("mlp", data={"name": "fake", "samples": 64}, strategy="dgc", device="xla")
    assert stop.value.code == repr(found)


@pytest.mark.slow
@pytest.mark.usefixtures("stand_in")
def test_that_holds_too_when_another_library_imports_xla(tmp_path):
    command = [sys.executable, "-c", "import farflung, torch_xla"]
    finished = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert finished.stderr.splitlines()[-1] == "['CPU', '1']"
