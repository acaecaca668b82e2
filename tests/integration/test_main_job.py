import json
from pathlib import Path

import pytest

from farflung.cli.main import main

pytestmark = pytest.mark.slow

FULL_DIR = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.skipif(not FULL_DIR.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_diloco_on_eight_nodes_learns_fashion_mnist(tmp_path):
    command = (
        "train --strategy diloco --strategy.h 50 --num-nodes 8 --model lenet5 --data fashion-mnist "
        f"--data-dir {FULL_DIR} --batch-size 32 --optimizer adamw --lr 3e-3 --max-steps 2000"
    )
    assert main([*command.split(), "--out", str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["val_samples"], summary["test_samples"]) == (5_000, 10_000)
    assert summary["test_accuracy"] >= 0.875
    assert summary["syncs"] == 40
    assert summary["bytes_sent_per_node"] == 40 * 2 * (7 / 8) * 4 * 61_706
