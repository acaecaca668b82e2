"""A name that the released docs show still exists, or CHANGELOG.md names it in backticks."""

import contextlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import yaml

import farflung
from farflung.cli.main import main
from farflung.config.options import FLAGS
from farflung.config.recipes import SHIPPED

ROOT = Path(__file__).parents[2]
DOCUMENTED = yaml.safe_load((ROOT / "tests" / "stored" / "documented_names.yaml").read_text())


def spelling(name):
    return name.lstrip("-").replace("-", "_")


def unannounced(documented, existing, changelog):
    """The documented names that do not exist, and that no piece of code in the changelog holds."""
    code = " ".join(re.findall(r"`+([^`]+)`+", changelog))
    known = {spelling(name) for name in (*existing, *re.findall(r"[\w-]+", code))}
    return [name for name in documented.split() if spelling(name) not in known]


def assert_kept_or_announced(documented, existing):
    path = ROOT / "CHANGELOG.md"
    gone = unannounced(documented, existing, path.read_text() if path.exists() else "")
    assert gone == [], "These have gone. Bring them back, or say in CHANGELOG.md how to upgrade."


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return re.findall(r"^  (--[\w-]+)", output.getvalue(), re.MULTILINE)


def attributes_of(owner):
    """For a class, also those that its instances get."""
    names = set(dir(owner)) | set(getattr(owner, "__all__", ()))
    for base in getattr(owner, "__mro__", ()):
        if base.__module__.startswith("farflung"):
            names.update(inspect.get_annotations(base))
            names.update(re.findall(r"\bself\.(\w+)", inspect.getsource(base)))
    return names


def context_of_a_stage():
    seen = []

    class Looking(farflung.Strategy):
        def stages(self):
            return [seen.append]

    farflung.train("mlp", strategy=Looking(), max_steps=1, val_size=1, progress=False)
    return seen[0]


def find(path):
    """The object of that name. If it has gone, the test of its own owner's attributes says so."""
    if path == "wrap()":
        model = torch.nn.Linear(1, 1)
        return farflung.wrap(model, torch.optim.SGD(model.parameters()))
    try:
        if path == "ctx":
            return context_of_a_stage()
        if path.startswith("ctx."):
            return getattr(context_of_a_stage(), path.removeprefix("ctx."))
        return pkgutil.resolve_name(path)
    except AttributeError:
        pytest.skip(f"{path} has gone.")


def test_settings():
    assert_kept_or_announced(DOCUMENTED["settings"], flags_of("train"))
    assert_kept_or_announced(DOCUMENTED["settings"], inspect.signature(farflung.train).parameters)


@pytest.mark.parametrize("command", DOCUMENTED["flags"])
def test_commands_and_their_flags(command, capsys):
    with contextlib.suppress(SystemExit):
        main(["--help"])
    assert_kept_or_announced(command, capsys.readouterr().out.split())
    assert_kept_or_announced(DOCUMENTED["flags"][command], flags_of(command))


@pytest.mark.parametrize("setting", DOCUMENTED["choices"])
def test_choices(setting):
    assert_kept_or_announced(DOCUMENTED["choices"][setting], FLAGS[setting].catalog.entries)


@pytest.mark.parametrize("choice", DOCUMENTED["options"])
def test_dotted_options(choice):
    setting, name = choice.split()
    catalog = FLAGS[setting].catalog
    _, target = catalog.find(name)
    assert_kept_or_announced(DOCUMENTED["options"][choice], catalog.parameters(target))


@pytest.mark.parametrize("path", DOCUMENTED["keywords"])
def test_keywords(path):
    assert_kept_or_announced(DOCUMENTED["keywords"][path], inspect.signature(find(path)).parameters)


@pytest.mark.parametrize("path", DOCUMENTED["attributes"])
def test_attributes(path):
    assert_kept_or_announced(DOCUMENTED["attributes"][path], attributes_of(find(path)))


def test_recipes():
    assert_kept_or_announced(DOCUMENTED["recipes"], SHIPPED)


def test_only_a_whole_name_in_the_changelogs_code_counts():
    changelog = "`--strategy.warmup-epochs` and `lenet5-200x` have gone, and so has the edition."
    assert unannounced("warmup_epochs warmup lenet5 edition seed", ["seed"], changelog) == [
        "warmup",
        "lenet5",
        "edition",
    ]
