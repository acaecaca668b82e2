"""Trains variants of a run, each in its own folder, and small ones side by side."""

import contextlib
import functools
import inspect
import itertools
import time
import types
import zlib
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from farflung._util.choices import describe
from farflung._util.trees import map_tree
from farflung.comm.torchrun import current_launch
from farflung.config.options import OPTIONS, Options
from farflung.config.recipes import flatten
from farflung.config.settings import is_object, options_from
from farflung.errors import BadInputError, Interrupted, RunFailedError
from farflung.experiments.grid import Variant
from farflung.experiments.places import places_in
from farflung.launch.launcher import run_to_end
from farflung.launch.pool import side_by_side
from farflung.launch.workers import Workers
from farflung.network.descriptions import DEFAULT_PRESET, Pricing
from farflung.reports.runs import RunRecord, numbers_of, read_run, run_in_memory
from farflung.runfolder.checkpoint import checkpoints_in
from farflung.runfolder.contents import weights_content
from farflung.runfolder.files import make_folder, read_json, to_json, write_text
from farflung.runfolder.folder import CHECKPOINTS, CONFIG, REQUEST, SUMMARY, RunFolder
from farflung.runfolder.identity import CONTENT, RunIdentity, Scope
from farflung.runfolder.migrations.requests import is_version_1, same_strategy
from farflung.runfolder.stored_options import filled_from, lasting_options
from farflung.strategies.catalog import describe_strategy
from farflung.strategies.core import Strategy
from farflung.training.devices import device_kind
from farflung.training.process_layout import ProcessLayout, choose_layout

REQUEST_VERSION = 2
_FOR_ALL_RUNS = [name for name, option in OPTIONS.items() if option.reporting or not option.recorded]


class _StoppedEarly(Exception):
    pass


def check_variants(command: str, variants: list[Variant], out: Path | None) -> None:
    if (launch := current_launch()) and launch.size > 1:
        raise BadInputError(f"{command} runs on one machine. Under torchrun, use train for each run, and then report.")
    for name in _FOR_ALL_RUNS:
        values = [getattr(variant.options, name) for variant in variants]
        if any(value is not values[0] and (not OPTIONS[name].flag or value != values[0]) for value in values):
            raise BadInputError(f"{name} must be the same for all the runs. For another network, use farflung report.")
    for name in ("train_data", "val_data") if command == "tune" or len(variants) > 1 else ():
        if isinstance(getattr(variants[0].options, name), Iterator):
            raise BadInputError(
                f"{name} can be read only once, so each run would get other samples. "
                "Give a data set, or a function (node, num_nodes) that makes the generator."
            )
    if out and RunFolder(out).holds_a_run():
        raise BadInputError(f"{out} holds a single run. Give {command} a folder of its own.")
    for variant in variants:
        options = for_its_folder(variant, out and out / variant.folder_name)
        options.check_needs()
        Pricing.of(vars(options)).links(choose_layout(options, None).num_nodes)


def run_all(
    variants: list[Variant], out: Path | None, done: Container[int]
) -> Iterator[tuple[int, tuple[RunRecord, str]]]:
    """The position of each variant that is not `done`, with its run and a few words on how it went, as they end."""
    layouts = [choose_layout(variant.options, None) for variant in variants]
    left = [index for index in range(len(variants)) if index not in done]
    sharing = [index for index, each in enumerate(variants) if shares_the_machine(each.options, layouts[index])]
    small = [index for index in left if index in sharing]
    alone = functools.partial(_run, out, None)
    for position, result in side_by_side(alone, [variants[index] for index in small], len(sharing) - len(small)):
        yield small[position], result
    with contextlib.ExitStack() as exits:
        workers_of = functools.cache(lambda count: exits.enter_context(Workers(count)))
        for index in [index for index in left if index not in small]:
            yield index, _run(out, workers_of(layouts[index].processes), variants[index], True)


def shares_the_machine(options: Options, layout: ProcessLayout) -> bool:
    """A callback belongs in the user's process, and so does a run that was told to take one process."""
    return (
        device_kind(options.device) == "cpu" and layout.processes == 1 and not (options.processes or options.callback)
    )


def asked(variant: Variant) -> dict[str, Any]:
    """As text, so that the command and Python ask alike."""
    return {key: map_tree(_text, value) for key, value in variant.settings.items() if key not in _FOR_ALL_RUNS}


def _text(value: Any) -> str:
    """A function is known by its code and its constants, since in a notebook it keeps its name when it is edited."""
    if isinstance(value, Strategy):
        return str(describe_strategy(value))
    if not isinstance(value, types.FunctionType):
        return str(value).lower() if isinstance(value, bool) else str(describe(value))
    code = value.__code__
    outside = inspect.getclosurevars(value)
    used = *code.co_consts, *outside.nonlocals.values(), *outside.globals.values(), *(value.__defaults__ or ())
    constants = [each for each in used if type(each) in (bool, int, float, str)]
    return f"{describe(value)} of code {zlib.crc32(repr((code.co_names, constants)).encode() + code.co_code):08x}"


def require_same_request(variant: Variant, folder: Path) -> None:
    """Refuses a folder whose run was asked for with other options. What lies in a place is left to its resume."""
    request = read_json(folder / REQUEST)
    before = request.get("options")
    if not (isinstance(before, dict) and RunFolder(folder).holds_a_run()):
        return
    now = asked(variant)
    if is_version_1(request) and same_strategy(str(before.get("strategy")), now["strategy"]):
        before = before | {"strategy": now["strategy"]}
    places = places_in(variant.settings)
    stored = RunIdentity(before, request.get("facts", {})).without_settings(places)
    wanted = RunIdentity(now, _request_facts(variant)).without_settings(places)
    difference = stored.diff(wanted, Scope.COMPARE)
    if difference:
        raise BadInputError(
            f"{folder} was run with {difference.key} {difference.first or 'at its default'}, and now that is "
            f"{difference.second or 'at its default'}. Choose another --out, or delete that folder."
        )


def _request_facts(variant: Variant) -> dict[str, str]:
    """Describes the first weights, which a resume does not look at."""
    source = variant.options.init_from
    try:
        return {f"{CONTENT}init_from": weights_content(source)} if source else {}
    except BadInputError:  # A resume does not need them, and a new run says what is wrong with them.
        return {}


def finished_before(variant: Variant, folder: Path) -> RunRecord | None:
    """Gives the folder's run if it has finished and surely is the variant's.

    Only a resume can tell whether a Python object, a corpus or what lies in a place is still the same.
    """
    asked_before = (folder / SUMMARY).is_file() and read_json(folder / REQUEST).get("options")
    if any(itertools.starmap(is_object, variant.settings.items())) or asked_before != asked(variant):
        return None
    if places_in(variant.settings) and checkpoints_in(folder / CHECKPOINTS):
        return None
    run = read_run(folder, variant.folder_name)
    return None if run.is_text else run


def _step_of_result(variant: Variant, folder: Path) -> int | None:
    """Gives the step at which this very request has ended before. A callback may have stopped it early."""
    if variant.options.callback and read_json(folder / REQUEST).get("options") == asked(variant):
        return read_json(folder / SUMMARY).get("steps")
    return None


def _run(out: Path | None, workers: Workers | None, variant: Variant, shown: bool) -> tuple[RunRecord, str]:
    name = variant.folder_name
    began = time.time()
    folder = out and out / variant.folder_name
    options = for_its_folder(variant, folder)
    if folder and options.resume and (folder / CONFIG).is_file():
        options = options_from(filled_from(flatten(vars(options)), lasting_options(folder), folder))
    ended_at = _step_of_result(variant, folder) if folder else None
    if folder and not RunFolder(folder).holds_a_run():
        _record_request(variant, folder)
    try:
        watch = _watch(variant, folder if options.resume else None)
        finished = run_to_end(
            options if shown else options.replace(progress=False), began, workers, True, watch, ended_at
        )
    except (RunFailedError, _StoppedEarly) as error:
        _record_request(variant, folder, failure=str(error))
        unstarted = RunRecord(name, asked(variant), [], failure=str(error))
        return read_run(folder, name) if folder and (folder / CONFIG).is_file() else unstarted, f"failed. {error}"
    except Interrupted:
        how = f" Repeat the command with --out {folder.parent} to go on." if folder else ""
        raise Interrupted(f"Stopped in {folder or name}.{how}") from None
    except BadInputError as error:
        raise BadInputError(f"{name}: {error}") from None
    _record_request(variant, folder)
    run = read_run(folder, name) if folder else run_in_memory(finished, None, name)
    accuracy = None if run.is_text else run.latest("val_accuracy")
    loss = run.latest("val_loss")
    score = f"accuracy {accuracy:.1%}" if accuracy is not None else "done" if loss is None else f"loss {loss:.4g}"
    return run, f"{score} in {time.time() - began:,.0f} s"


def _record_request(variant: Variant, folder: Path | None, failure: str | None = None) -> None:
    if folder:
        make_folder(folder)
        earlier = read_json(folder / REQUEST)
        record = {
            "format_version": earlier.get("format_version", REQUEST_VERSION),  # That of the first request.
            "options": asked(variant),
            "facts": earlier.get("facts", {}) if RunFolder(folder).holds_a_run() else _request_facts(variant),
            "failure": failure,
        }
        write_text(folder / REQUEST, to_json(record))


def _watch(variant: Variant, resumed: Path | None) -> Callable[[dict[str, Any]], None] | None:
    """Shows the referee each evaluation, and first those from before a resume."""
    if not (referee := variant.referee):
        return None
    rows = read_run(resumed, "").rows if resumed else []

    def watch(row: dict[str, Any]) -> None:
        rows.extend(numbers_of([row] if "val_loss" in row else []))
        if reason := referee(RunRecord("", {}, rows)):
            raise _StoppedEarly(f"It was stopped, since {reason}.")

    watch({})
    return watch


def for_its_folder(variant: Variant, folder: Path | None) -> Options:
    # An interval that divides no usual H, so that the distance is not measured only when a sync has just reset it.
    interval = variant.options.diagnostics_interval or 10 * (variant.options.max_steps // 600) + 7
    options = variant.options.replace(
        out=folder, resume=bool(folder and RunFolder(folder).holds_a_run()), diagnostics_interval=interval
    )
    if variant.is_alone:  # The others' network may need more nodes.
        options = options.replace(network=None, bandwidth=None, latency=None)
    return options if options.network or options.bandwidth else options.replace(network=DEFAULT_PRESET)
