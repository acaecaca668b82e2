"""Runs the searches of several strategies together, a wave of trials at a time."""

import shutil
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from farflung._util.randomness import preserved_globals
from farflung._util.validation import Count, Positive, checked
from farflung.config.recipes import recipe_text
from farflung.errors import BadInputError, Interrupted, RunFailedError, printable
from farflung.experiments.grid import Variant
from farflung.experiments.running import check_variants, run_all
from farflung.experiments.stored_defaults import like_the_stored_runs
from farflung.experiments.tuning.best import keywords_of, recipe_of
from farflung.experiments.tuning.sampler import Sampler, require_optuna
from farflung.experiments.tuning.search import Search
from farflung.experiments.tuning.space import Scale
from farflung.network.descriptions import Pricing
from farflung.network.units import format_seconds
from farflung.reports.comparison import Target
from farflung.reports.findings import Finding, Findings, value_as_text, values_as_text
from farflung.reports.runs import MOST_RUNS, REPORT
from farflung.runfolder.files import write_text
from farflung.runfolder.folder import CHECKPOINTS, RunFolder
from farflung.runfolder.search import BEST, SEARCH, Trial, read_searches

_Trials = Annotated[Count, Field(le=MOST_RUNS)]


def tune(variants: list[Variant], own: dict[str, Any], out: Path, with_report: bool) -> tuple[Findings, dict[str, Any]]:
    """What was found, and the best settings as keywords of `train`. `own` holds `trials` and perhaps `saving`."""
    if "trials" not in own:
        raise BadInputError("Say how many settings to try for each strategy, as in --trials 20.")
    trials, saving = checked("trials", own["trials"], _Trials), checked("saving", own.get("saving"), Positive | None)
    if any(variant.seed is not None for variant in variants):
        raise BadInputError("tune takes one seed, so give seed and not seeds. Afterwards, compare can run best.yaml.")
    options = variants[0].options
    if (target := Target.of(vars(options))) and not (Pricing.of(vars(options)).names_links and options.step_time):
        raise BadInputError("The time to a target depends on your machines. Give step_time, and bandwidth or network.")
    check_variants("tune", variants, out)
    require_optuna()
    with preserved_globals():
        searches = [Search(variant, out, saving) for variant in like_the_stored_runs(variants, out)]
        try:
            others = _run_waves(searches, trials, out)
        except KeyboardInterrupt:
            raise Interrupted(
                f"Stopped. Repeat the command with --out {out} to go on." if with_report else "Stopped."
            ) from None
        findings = Findings(list(map(_finding, searches)), target, _premise(target, saving, others))
    if not any(each.finished and not each.is_alone for each in findings.searches):
        furthest = next(trial for search in searches if not search.variant.is_alone for trial in search.ranked)
        raise RunFailedError(f"No trial finished. The one that got furthest, {furthest.run}, {_outcome(furthest)}")
    for search, finding in zip(searches, findings.searches, strict=True):
        if finding.finished:
            recipe = recipe_text(recipe_of(search, finding.trial, out))
            write_text(out / f"best-{search.variant.folder_name}.yaml", recipe)
            if finding is findings.best:
                write_text(out / BEST, recipe)
    if with_report:
        from farflung.reports.search_page import write_search_report  # matplotlib takes a second to import.

        write_search_report(findings, out / REPORT)
    return findings, keywords_of(searches[findings.searches.index(findings.best)], findings.best.trial)


def _run_waves(searches: list[Search], trials: int, out: Path) -> list[str]:
    """Gives the other searches that the folder holds."""
    file = read_searches(out)
    for search in searches:
        if search.label in file.searches:
            search.take_up(file.searches[search.label])
        file.searches[search.label] = search.log
    while True:
        known = {trial.run for search in searches for trial in search.log.trials}
        wave = [(search, trial) for search in searches for trial in search.wave(trials)]
        if not any(search.log.trials for search in searches if not search.variant.is_alone):
            raise BadInputError(" ".join(f"{each.label}: {each.dead_end}" for each in searches if each.dead_end))
        if not wave:
            return sorted(file.searches.keys() - {search.label for search in searches})
        for _, trial in wave:
            if trial.run not in known and RunFolder(out / trial.run).holds_a_run():
                raise BadInputError(f"{out / trial.run} holds a run that {SEARCH} does not list. Choose another out.")
        file.write(out)
        variants = [search.variant_of(trial) for search, trial in wave]
        for index, (run, _) in run_all(variants, out, {at for at, (_, trial) in enumerate(wave) if trial.has_ended}):
            search, trial = wave[index]
            search.note(trial, run)
            file.write(out)
            shutil.rmtree(out / trial.run / CHECKPOINTS, ignore_errors=True)  # They would be most of the folder.
            if search.variant.options.progress:
                count = f"{sum(len(each.ranked) for each in searches)}/{trials * len(searches)}"
                print(printable(f"[{count}] {trial.run} {values_as_text(trial)}: {_outcome(trial)}"), flush=True)


def _outcome(trial: Trial) -> str:
    if trial.status != "finished":
        return f"failed. {trial.reason}" if trial.status == "failed" else f"{trial.status}, since {trial.reason}"
    seconds = trial.figures.get("seconds_to_target")
    return f"loss {trial.figures['val_loss']:.4g}" + (
        "" if seconds is None else f", at the target after {format_seconds(seconds)}"
    )


def _finding(search: Search) -> Finding:
    space, ranked = search.space, search.ranked
    notes = [search.dead_end] * bool(search.dead_end)
    notes += [f"{key} was not searched. {reason}" for key, reason in space.left_out.items()]
    for key in space.at_an_edge(ranked[0].values) if ranked and ranked[0].status == "finished" else ():
        notes.append(f"The best {key} is at the edge of its range, {space.axes[key]}. A wider one may hold a better.")
    if ranked and not space.holds(ranked[0].values):
        notes.append(
            f"The best trial, {ranked[0].run}, is from an earlier search, and lies outside the present ranges."
        )
    if ranked and ranked[0].figures["bytes_sent_per_node"] == 0 and search.variant.options.num_nodes > 1:
        notes.append(f"The best trial, {ranked[0].run}, sent nothing, so its nodes never learned from each other.")
    if failed := [trial for trial in ranked if trial.status == "failed"]:
        notes.append(f"{len(failed):,} of the trials failed, such as {failed[0].run}. {failed[0].reason}")
    texts = {
        key: str(axis) if isinstance(axis, Scale) else ", ".join(map(value_as_text, axis))
        for key, axis in space.axes.items()
    }
    importances = Sampler(space, [trial.values for trial in ranked], 0).importances()
    return Finding(search.label, search.variant.is_alone, search.log.trials, texts, importances, notes)


def _premise(target: Target | None, saving: float | None, others: list[str]) -> str:
    goal = f"simulated time to {target}" if target else "validation loss"
    limit = f", with at least {saving:,g} times fewer bytes than DDP" if saving else ""
    rest = f" The report and {BEST} leave out the earlier searches for {', '.join(others)}." if others else ""
    return f"The search minimized the {goal}{limit}. The best trial is partly luck, so check it with other seeds.{rest}"
