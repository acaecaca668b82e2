"""The command's arguments and its help."""

import argparse
import functools
import inspect
import re
import shutil
import textwrap
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from farflung.choices import Catalog
from farflung.cli.recipes import option_key
from farflung.cli.settings import CATALOGS, FIELDS
from farflung.errors import BadInputError, suggestion
from farflung.training.agreement import MAY_CHANGE_ON_RESUME
from farflung.training.options import Options
from farflung.validation import annotations_of
from farflung.version import __version__

_COMMANDS = {
    "train": "train a model on simulated or real nodes",
    "resume": "continue the run in a folder",
    "recipes": "list the recipes that --config takes by name",
}
_METAVARS = {"normalize": "none|X,X", "sharding": "MODE", "mesh": "BxHxW"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        advice = "A recipe goes after --config." if re.search(r"\.ya?ml\b", message) else f"See {self.prog} --help."
        raise BadInputError(f"{message[0].upper()}{message[1:]}. {advice}")


class _Joined(argparse.Action):
    """Takes `--sharding batch conv` as `batch,conv`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        words = ",".join([getattr(namespace, self.dest, ""), *values]).lower().replace(",", " ").split()
        setattr(namespace, self.dest, ",".join(words))


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the options typed after it as text by dotted name."""
    if arguments and not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
        raise BadInputError(f"There is no command {arguments[0]!r}. {suggestion(arguments[0], _COMMANDS)}")
    parser = _Parser("farflung", description="Train one model across many badly connected machines.")
    parser.add_argument("--version", action="version", version=f"farflung {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    arguments = [_with_hyphens(argument) for argument in arguments] or ["--help"]
    for name, meaning in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=meaning,
            description=f"{meaning.capitalize()}.",
            usage=None if name == "recipes" else f"%(prog)s {'RUN ' * (name == 'resume')}[OPTION VALUE ...]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name != "recipes":
            _add_options(command, arguments, resuming=name == "resume")
    typed = vars(parser.parse_args(arguments))
    return typed.pop("command"), typed


def _with_hyphens(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def _add_options(parser: argparse.ArgumentParser, arguments: Sequence[str], resuming: bool) -> None:
    # argparse takes -1e-3 for a flag. As a value it gets the message about its range.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    if resuming:
        parser.add_argument("run", metavar="RUN", help="the run folder; options that are not given stay as they were")
    else:
        parser.add_argument(
            "--config", metavar="FILE", help="a YAML recipe of these options, by path or name; they override it"
        )
        parser.epilog = "\n\n".join(map(_catalog_help, CATALOGS.values()))
    for name, field in FIELDS.items():
        annotation, meaning = annotations_of(Options)[name], field.metadata["help"].replace("%", "%%")
        if field.default is not None and "default" not in meaning:
            meaning += f" (default: {str(field.default).lower()})"
        if resuming and name not in (*MAY_CHANGE_ON_RESUME, "from_step", "progress"):
            meaning = argparse.SUPPRESS
        flag: dict[str, Any] = {"nargs": "?", "const": "true"} if annotation is bool else {}
        flag |= {"nargs": "+", "action": _Joined} if name == "sharding" else {}
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=_metavar(name, annotation), help=meaning, **flag)
    # Any other flag is taken too. The settings know what a strategy takes, and what to suggest.
    flags = {argument.partition("=")[0] for argument in arguments if re.match("--[^=]", argument)}
    for other in sorted(flags - {"--help"}):
        if option_key(other) not in {*FIELDS, *([] if resuming else ["config"])}:
            parser.add_argument(other, dest=option_key(other), nargs="?", const="true", help=argparse.SUPPRESS)


def _metavar(name: str, annotation: Any) -> str:
    if name in _METAVARS:
        return _METAVARS[name]
    for part in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(part) is typing.Literal:
            return "|".join(typing.get_args(part))
    if annotation is bool:
        return "true|false"
    if name in CATALOGS:
        return "NAME"
    kinds = {"list[": "N,N", "Path": "PATH", "Annotated[int": "N", "Annotated[float": "X"}
    return next((metavar for kind, metavar in kinds.items() if kind in str(annotation)), "TEXT")


def _catalog_help(catalog: Catalog) -> str:
    other = "a folder or a file" if catalog.kind == "data" else "an import path"
    lines = [f"--{catalog.kind} NAME (or {other}), with --{catalog.kind}.OPTION:"]
    width = max(40, shutil.get_terminal_size().columns - 22)
    for name, entry in catalog.entries.items():
        ours = entry.__module__.startswith("farflung")
        summary = " ".join((inspect.getdoc(entry) or "").split("\n\n")[0].split()) if ours else ""
        if isinstance(entry, functools.partial):
            changes = ", ".join(f"{key}={value}" for key, value in entry.keywords.items())
            lines.append(f"  {name:<18}{catalog.name_of(entry.func)} with {changes}")
            continue
        defaults = {
            key: parameter.default
            for key, parameter in catalog.parameters(entry).items()
            if ours or parameter.kind is not parameter.KEYWORD_ONLY
        }
        if catalog.kind == "strategy":  # Some defaults are filled in when the strategy is made.
            defaults = vars(entry())
        options = [
            key.replace("_", "-") + ("" if value is None else f"={value}".replace(" ", "").lower())
            for key, value in defaults.items()
        ]
        text = [
            line
            for part in (summary, ", ".join(options))
            for line in textwrap.wrap(part, width, break_on_hyphens=False)
        ]
        if len(name) >= 18:  # Too long for its column.
            lines, name = [*lines, f"  {name}"], ""
        lines += [f"  {name if index == 0 else '':<18}{line}" for index, line in enumerate(text)]
    return "\n".join(lines)
