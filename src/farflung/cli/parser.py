"""The command's arguments and its help."""

import argparse
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from farflung.cli.help_text import catalog_help, metavar_of
from farflung.cli.recipes import option_key
from farflung.cli.vocabulary import CATALOGS, FIELDS
from farflung.errors import BadInputError, suggestion
from farflung.network.descriptions import PRICING_OPTIONS
from farflung.training.options import Options
from farflung.training.processes.agreement import MAY_CHANGE_ON_RESUME
from farflung.validation import annotations_of
from farflung.version import __version__

_COMMANDS = {
    "train": ("", "train a model on simulated or real nodes"),
    "resume": ("RUN ", "continue the run in a folder"),
    "compare": ("STRATEGY ... ", "train with several strategies, settings or seeds, and report on them"),
    "report": ("RUN ... ", "write an HTML page about runs, priced on any network"),
    "plan": ("[STRATEGY ...] ", "predict each strategy's cost on a network, without training"),
    "recipes": ("", "list the recipes that --config takes by name"),
}
_UNIT = re.compile(r"[kmgt]?i?(bits?|bytes?|b)(ps|/s)?|[mun]?s(ecs?)?|seconds?|min", re.IGNORECASE)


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
    for name, (positional, meaning) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=meaning,
            description=f"{meaning[0].upper()}{meaning[1:]}.",
            usage=None if name == "recipes" else f"%(prog)s {positional}[OPTION VALUE ...]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == arguments[0] != "recipes":
            _add_arguments(command, name, arguments)
    namespace, rest = parser.parse_known_args(_with_units(arguments))
    typed = vars(namespace)
    # argparse takes only the first run of positional arguments.
    if (several := {"report": "runs", "compare": "strategies", "plan": "strategies"}.get(typed["command"])) and rest:
        for flag in [word for word in rest if word.startswith("-")]:
            known = commands.choices[typed["command"]]._option_string_actions
            raise BadInputError(f"{typed['command']} has no option {flag}. {suggestion(flag, known)}")
        typed[several] = [*typed.get(several, []), *rest]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return typed.pop("command"), typed


def _with_units(arguments: Sequence[str]) -> list[str]:
    """Takes `--bandwidth 1 Gbps` as if its value had been quoted."""
    words: list[str] = []
    for word in arguments:
        bare = words[-2:-1] in (["--bandwidth"], ["--latency"], ["--step-time"]) and re.fullmatch(r"[\d.]+", words[-1])
        words.append(f"{words.pop()} {word}" if bare and _UNIT.fullmatch(word) else word)
    return words


def _with_hyphens(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def _add_arguments(parser: argparse.ArgumentParser, command: str, arguments: Sequence[str]) -> None:
    # argparse takes -1e-3 for a flag. As a value it gets the message about its range.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    if command == "report":
        parser.add_argument("runs", metavar="RUN", nargs="+", help="a run folder, finished or not, or a folder of them")
        parser.add_argument("--out", metavar="FILE", help="the page (default: report.html, inside a single folder)")
        parser.add_argument("--target-accuracy", metavar="X", help="time the runs to this accuracy, from 0 to 1")
        _add_options(parser, PRICING_OPTIONS, hidden=())
        return
    if command == "resume":
        parser.add_argument("run", metavar="RUN", help="the run folder; options that are not given stay as they were")
    else:
        parser.add_argument(
            "--config", metavar="FILE", help="a YAML recipe of these options, by path or name; they override it"
        )
        parser.epilog = "\n\n".join(map(catalog_help, CATALOGS.values()))
    if command in ("compare", "plan"):
        parser.add_argument("strategies", metavar="STRATEGY", nargs="*", help="names or import paths")
        parser.add_argument("--grid", metavar="TEXT", help="values to try, such as '{strategy.h: [20, 100]}'")
        meaning = "repeat each run with these seeds" if command == "compare" else argparse.SUPPRESS
        parser.add_argument("--seeds", metavar="N", nargs="+", action=_Joined, help=meaning)
    if command == "plan":
        parser.add_argument("--parameters", metavar="COUNT", help="in place of a model, its size, such as 70B")
        parser.add_argument("--json", action="store_true", help="print only JSON to standard output")
    shown = (*MAY_CHANGE_ON_RESUME, "from_step", "progress") if command == "resume" else FIELDS
    _add_options(parser, FIELDS, hidden=FIELDS.keys() - shown)
    # Any other flag is taken too. The settings know what a strategy takes, and what to suggest.
    flags = {argument.partition("=")[0] for argument in arguments if re.match("--[^=]", argument)}
    for other in sorted(flags - parser._option_string_actions.keys()):
        parser.add_argument(other, dest=option_key(other), nargs="?", const="true", help=argparse.SUPPRESS)


def _add_options(parser: argparse.ArgumentParser, names: Iterable[str], hidden: Collection[str]) -> None:
    for name in names:
        field, annotation = FIELDS[name], annotations_of(Options)[name]
        meaning = field.metadata["help"].replace("%", "%%")
        if field.default is not None and "default" not in meaning:
            meaning += f" (default: {str(field.default).lower()})"
        flag: dict[str, Any] = {"nargs": "?", "const": "true"} if annotation is bool else {}
        flag |= {"nargs": "+", "action": _Joined} if name == "sharding" else {}
        meaning = argparse.SUPPRESS if name in hidden else meaning
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar_of(name, annotation), help=meaning, **flag)
