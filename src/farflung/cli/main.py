"""The `farflung` command."""

import atexit
import dataclasses
import gc
import itertools
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from farflung.cli.compare import compare
from farflung.cli.parser import parse
from farflung.cli.plan import plan
from farflung.cli.report import report
from farflung.cli.settings import make_options
from farflung.cli.shipped import find_recipe, list_recipes
from farflung.comm.torchrun import current_launch
from farflung.errors import BadInputError, FarflungError
from farflung.phrases import printable
from farflung.training.execute import execute
from farflung.training.options import Options
from farflung.training.storage.folder import CONFIG, RunFolder

DONE, FAILED, BAD_INPUT, BELOW_TARGET, INTERRUPTED = 0, 1, 2, 21, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and gives its exit code."""
    started = _process_start() if arguments is None else time.time()
    if arguments is None:
        gc.freeze()  # What is imported by now stays, and need not be searched again.
        atexit.register(gc.freeze)  # Nor need the rest, at the exit.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # Import paths find the user's files, as under `python -m`.
    try:
        command, typed = parse(sys.argv[1:] if arguments is None else arguments)
        return DONE if _run(command, typed, started) else BELOW_TARGET
    except FarflungError as error:
        print(f"farflung: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInputError) else FAILED
    except KeyboardInterrupt as interruption:
        print(f"farflung: {printable(str(interruption)) or 'Interrupted.'}", file=sys.stderr)
        return INTERRUPTED


def _run(command: str, typed: dict[str, Any], started: float) -> bool:
    """False if a target accuracy was set and not reached."""
    match command:
        case "recipes":
            print(list_recipes())
        case "plan":
            plan(typed)
        case "report":
            report(typed)
        case "compare":
            return compare(typed, _new_folder())
        case _:
            options = _resume_options(typed) if command == "resume" else _train_options(typed)
            return bool(execute(options, started).summary.get("target_reached", True))
    return True


def _train_options(typed: dict[str, Any]) -> Options:
    recipe = typed.pop("config", None)
    options = make_options(typed, None if recipe is None else find_recipe(recipe))
    return options if options.out or options.resume else dataclasses.replace(options, out=_new_folder())


def _resume_options(typed: dict[str, Any]) -> Options:
    run = Path(typed.pop("run")).expanduser()
    if not (run / CONFIG).is_file():
        raise BadInputError(f"{run} is not a run folder: it has no {CONFIG}. Give the folder that train's --out named.")
    for name in sorted(typed.keys() & {"out", "resume", "init_from"}):
        raise BadInputError(f"{name} does not apply to resume. To branch off, use farflung train --init-from {run}.")
    launch = current_launch()
    layout: dict[str, Any] = {"processes": "null"} if launch else {}
    alone = not launch and RunFolder(run).read_config().get("processes") in (1, None)
    if alone or typed.keys() & {"processes", "device", "devices_per_node", "sharding"}:
        layout["backend"] = "null"  # The stored one suited another layout.
    return make_options(layout | typed | {"out": str(run), "resume": "true"}, run / CONFIG)


def _new_folder() -> Path:
    if (launch := current_launch()) and launch.agent:  # The same name after a restart, which then resumes.
        return Path("runs", f"torchrun-{launch.agent}")
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"  # The id parts runs that start in one second.
    names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def _process_start() -> float:
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux rounds the time of boot to a second, so count from boot.
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (psutil.Process().create_time() - psutil.boot_time())
        return time.time() - age
    return psutil.Process().create_time()
