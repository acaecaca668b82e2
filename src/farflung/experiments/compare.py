"""Trains several variants of a run, and sets them side by side."""

import itertools
from pathlib import Path

from farflung.errors import printable
from farflung.experiments.grid import Variant, who_gets_what
from farflung.experiments.running import check_variants, finished_before, require_same_request, run_all
from farflung.experiments.stored_defaults import like_the_stored_runs
from farflung.network.descriptions import Pricing
from farflung.reports.comparison import Comparison, Target, compare_runs
from farflung.reports.runs import RunRecord


def compare(variants: list[Variant], out: Path | None) -> Comparison:
    """Gives each variant a run folder in `out`, if any. It skips those that have finished, and resumes the others."""
    check_variants("compare", variants, out)
    if out:
        variants = like_the_stored_runs(variants, out)
    first, done, runs = variants[0].options, dict[int, tuple[RunRecord, str]](), dict[int, RunRecord]()
    for index, variant in enumerate(variants):
        if out:
            require_same_request(variant, folder := out / variant.folder_name)
            done |= {index: (run, "finished before")} if (run := finished_before(variant, folder)) else {}
    for sentence in who_gets_what(variants) if first.progress else ():
        print(printable(sentence), flush=True)
    for index, (record, outcome) in itertools.chain(done.items(), run_all(variants, out, done)):
        runs[index] = record
        if first.progress:
            print(printable(f"[{len(runs)}/{len(variants)}] {record.name}: {outcome}"), flush=True)
    in_order = [run for _, run in sorted(runs.items())]
    return compare_runs(in_order, Pricing.of(vars(first)), Target.of(vars(first)), inherit=False)
