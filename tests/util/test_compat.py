"""torch's private names: that this torch has them, that nothing else uses any, and that farflung works without them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same
from torch import nn

import farflung
from farflung._util import _compat

SOURCES = sorted(Path(farflung.__file__).parent.rglob("*.py"))
NOT_TORCHS = {"_replace", "_asdict", "_make", "_exit", "_fingerprint", "_util", "_compat"}


def private(names):
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_only_compat_uses_a_private_name_of_another_library():
    used, defined = set(), set()
    for node in (
        node for path in SOURCES if "_compat" not in path.stem for node in ast.walk(ast.parse(path.read_text()))
    ):
        if isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.ImportFrom | ast.alias):
            used.update((getattr(node, "module", None) or node.name).split("."))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            used.add(str(getattr(node.args[1], "value", "")))
    assert private(used) - defined - NOT_TORCHS == set()


def test_a_modules_registries_are_found():
    layer = nn.BatchNorm1d(2)
    assert list(_compat.own_parameters(layer)) == ["weight", "bias"]
    assert _compat.own_buffers(layer) == dict(layer.named_buffers())
    assert _compat.own_children(nn.Sequential(layer)) == {"0": layer}
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        assert not any(_compat.hook_registries(layer))
        with getattr(layer, f"register_{kind}_hook")(print):
            assert any(_compat.hook_registries(layer))
            assert bool(_compat.forward_pre_hooks(layer)) == (kind == "forward_pre")


@pytest.mark.slow
def test_without_any_private_name_the_results_are_the_same(tmp_path):
    """`without_private_names.py` has a case for each name."""
    script, results = Path(__file__).with_name("without_private_names.py"), {}
    for mode in ("with", "without"):
        done = subprocess.run([sys.executable, script, mode], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        results[mode] = torch.load(tmp_path / f"{mode}.pt", weights_only=True)
        assert ("farflung takes a slower way" in done.stderr) == (mode == "without"), done.stderr
    assert_same(results["without"], results["with"])
