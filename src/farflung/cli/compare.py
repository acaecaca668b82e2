"""`farflung compare`."""

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

from farflung.cli.contenders import Contender, make_contenders
from farflung.cli.report import REPORT, publish
from farflung.comm.torchrun import current_launch
from farflung.errors import BadInputError, Interrupted, RunFailedError
from farflung.network.descriptions import DEFAULT_PRESET, Pricing
from farflung.report.comparison import compare_runs
from farflung.report.runs import Run, read_run
from farflung.training.course import DEFAULT_STEPS
from farflung.training.execute import execute
from farflung.training.files import write_text
from farflung.training.folder import CONFIG, SUMMARY, RunFolder
from farflung.training.launcher import Workers
from farflung.training.options import Options
from farflung.training.progress import printable
from farflung.training.spread import choose_spread

_ASKED = ".asked.json"
_ONLY_FOR_THE_TABLE = ("bandwidth", "latency", "network", "step_time", "target_accuracy")


def compare(typed: dict[str, Any], default_out: Path) -> bool:
    """Says whether any run has reached the target accuracy, if there is one."""
    if (launch := current_launch()) and launch.size > 1:
        raise BadInputError("compare runs on one machine. Under torchrun, use train for each run, and then report.")
    for name in sorted(typed.keys() & {"resume", "from_step"}):
        raise BadInputError(f"{name} does not apply to compare, which goes on by itself when it is given the same out.")
    contenders = make_contenders(typed)
    first = contenders[0].options
    for name in (*_ONLY_FOR_THE_TABLE, "out"):
        if any(getattr(contender.options, name) != getattr(first, name) for contender in contenders):
            raise BadInputError(f"{name} must be the same for all the runs. For another network, use farflung report.")
    out, pricing = first.out or default_out, Pricing.of(vars(first))
    if RunFolder(out).holds_a_run():
        raise BadInputError(f"{out} holds a single run. Give compare a folder of its own.")
    spreads = [choose_spread(contender.options, None) for contender in contenders]
    for spread in spreads:
        pricing.links(spread.num_nodes)

    runs: list[Run] = []
    with contextlib.ExitStack() as exits:
        workers: dict[int, Workers] = {}
        for number, (contender, spread) in enumerate(zip(contenders, spreads, strict=True), 1):
            if spread.processes not in workers:
                workers[spread.processes] = exits.enter_context(Workers(spread.processes))
            heading = f"[{number}/{len(contenders)}] {contender.folder_name}"
            runs.append(_run(contender, out / contender.folder_name, pricing, workers[spread.processes], heading))
    print()
    publish(compare_runs(runs, pricing, first.target_accuracy), out / REPORT)
    if all(run.failure for run in runs):
        raise RunFailedError("Every run failed.")
    accuracies = [accuracy for run in runs for accuracy in run.series("val_accuracy").values()]
    return max(accuracies, default=0) >= (first.target_accuracy or 0)


def _run(contender: Contender, folder: Path, pricing: Pricing, workers: Workers, heading: str) -> Run:
    def say(outcome: str) -> None:
        if contender.options.progress:
            print(printable(f"{heading}: {outcome}"), flush=True)

    kept = {
        key: value for key, value in contender.settings.items() if key not in (*_ONLY_FOR_THE_TABLE, "out", "progress")
    }
    asked, began, failure = json.dumps(kept, sort_keys=True), time.time(), None
    if (
        (folder / SUMMARY).is_file()
        and (folder / _ASKED).is_file()
        and (folder / _ASKED).read_bytes() == asked.encode()
    ):
        say("finished before")
        return read_run(folder, folder.name)
    try:
        summary = execute(_for_its_folder(contender.options, folder, pricing), began, workers, brief=True).summary
    except RunFailedError as error:
        say(f"failed. {(failure := str(error))}")
    except Interrupted:
        raise Interrupted(f"Stopped in {folder}. Repeat the command with --out {folder.parent} to go on.") from None
    except BadInputError as error:
        raise BadInputError(f"{folder.name}: {error}") from None
    else:
        write_text(folder / _ASKED, asked)
        accuracy = "done" if summary["val_accuracy"] is None else f"accuracy {summary['val_accuracy']:.1%}"
        say(f"{accuracy} in {time.time() - began:,.0f} s")
    run = (
        read_run(folder, folder.name) if (folder / CONFIG).is_file() else Run(folder.name, {"seed": contender.seed}, [])
    )
    return dataclasses.replace(run, failure=failure, summary={} if failure else run.summary)


def _for_its_folder(options: Options, folder: Path, pricing: Pricing) -> Options:
    # An interval that divides no usual H, so that the distance is not measured only when a sync has just reset it.
    interval = options.diagnostics_interval or 10 * ((options.max_steps or DEFAULT_STEPS) // 600) + 7
    options = dataclasses.replace(
        options, out=folder, resume=RunFolder(folder).holds_a_run(), diagnostics_interval=interval
    )
    return options if pricing.names_links else dataclasses.replace(options, network=DEFAULT_PRESET)
