"""`farflung compare`."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from farflung.cli.contenders import Contender, make_contenders
from farflung.cli.report import REPORT, publish
from farflung.comm.torchrun import current_launch
from farflung.errors import BadInputError, Interrupted, RunFailedError
from farflung.network.descriptions import DEFAULT_PRESET, PRICING_OPTIONS, Pricing
from farflung.phrases import printable
from farflung.report.comparison import compare_runs
from farflung.report.runs import Run, read_run
from farflung.training.course import DEFAULT_STEPS
from farflung.training.execute import execute
from farflung.training.options import Options
from farflung.training.processes.agreement import MAY_CHANGE_ON_RESUME
from farflung.training.processes.launcher import Workers
from farflung.training.processes.spread import choose_spread
from farflung.training.storage.files import read_json, to_json, write_text, writing
from farflung.training.storage.folder import ASKED, CONFIG, FORMAT_VERSION, SUMMARY, RunFolder

_ONLY_FOR_THE_TABLE = (*PRICING_OPTIONS, "target_accuracy")
_MAY_CHANGE = {*MAY_CHANGE_ON_RESUME} - {"max_steps", "epochs", "schedule_steps"}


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
    for contender, spread in zip(contenders, spreads, strict=True):
        pricing.links(spread.num_nodes)
        _require_same_request(contender, out / contender.folder_name)

    runs: list[Run] = []
    with contextlib.ExitStack() as exits:
        workers: dict[int, Workers] = {}
        for number, (contender, spread) in enumerate(zip(contenders, spreads, strict=True), 1):
            if spread.processes not in workers:
                workers[spread.processes] = exits.enter_context(Workers(spread.processes))
            run, outcome = _run(contender, out / contender.folder_name, pricing, workers[spread.processes])
            runs.append(run)
            if first.progress:
                print(printable(f"[{number}/{len(contenders)}] {run.name}: {outcome}"), flush=True)
    print()
    publish(compare_runs(runs, pricing, first.target_accuracy, inherit=False), out / REPORT)
    if all(run.failure for run in runs):
        raise RunFailedError("Every run failed.")
    accuracies = [accuracy for run in runs for accuracy in run.series("val_accuracy").values()]
    return max(accuracies, default=0) >= (first.target_accuracy or 0)


def _asked(contender: Contender) -> dict[str, Any]:
    return {
        key: value for key, value in contender.settings.items() if key not in (*_ONLY_FOR_THE_TABLE, "out", "progress")
    }


def _require_same_request(contender: Contender, folder: Path) -> None:
    """A run that was made longer would keep its old schedule, and so be no match for the others."""
    before, now = read_json(folder / ASKED).get("options"), _asked(contender)
    if isinstance(before, dict) and RunFolder(folder).holds_a_run():
        for key in sorted((before.keys() | now.keys()) - _MAY_CHANGE):
            if before.get(key) != now.get(key):
                raise BadInputError(
                    f"{folder} was run with {key} {before.get(key, 'at its default')}, and now that is "
                    f"{now.get(key, 'at its default')}. Choose another --out, or delete that folder."
                )


def _run(contender: Contender, folder: Path, pricing: Pricing, workers: Workers) -> tuple[Run, str]:
    """The run, and a few words on how it went."""
    if (folder / SUMMARY).is_file() and read_json(folder / ASKED).get("options") == _asked(contender):
        return read_run(folder, folder.name), "finished before"
    if not RunFolder(folder).holds_a_run():
        _record_request(contender, folder)
    began = time.time()
    try:
        summary = execute(_for_its_folder(contender.options, folder, pricing), began, workers, brief=True).summary
    except RunFailedError as error:
        _record_request(contender, folder, failure=str(error))
        unstarted = Run(folder.name, {"seed": contender.seed}, [], failure=str(error))
        return read_run(folder, folder.name) if (folder / CONFIG).is_file() else unstarted, f"failed. {error}"
    except Interrupted:
        raise Interrupted(f"Stopped in {folder}. Repeat the command with --out {folder.parent} to go on.") from None
    except BadInputError as error:
        raise BadInputError(f"{folder.name}: {error}") from None
    _record_request(contender, folder)
    accuracy = "done" if summary["val_accuracy"] is None else f"accuracy {summary['val_accuracy']:.1%}"
    return read_run(folder, folder.name), f"{accuracy} in {time.time() - began:,.0f} s"


def _record_request(contender: Contender, folder: Path, failure: str | None = None) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    record = {"format_version": FORMAT_VERSION, "options": _asked(contender), "failure": failure}
    write_text(folder / ASKED, to_json(record))


def _for_its_folder(options: Options, folder: Path, pricing: Pricing) -> Options:
    # An interval that divides no usual H, so that the distance is not measured only when a sync has just reset it.
    interval = options.diagnostics_interval or 10 * ((options.max_steps or DEFAULT_STEPS) // 600) + 7
    options = dataclasses.replace(
        options, out=folder, resume=RunFolder(folder).holds_a_run(), diagnostics_interval=interval
    )
    return options if pricing.names_links else dataclasses.replace(options, network=DEFAULT_PRESET)
