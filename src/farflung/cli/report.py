"""`farflung report`."""

from pathlib import Path
from typing import Any

from farflung.cli.tables import print_table
from farflung.errors import BadInputError
from farflung.network.descriptions import Pricing
from farflung.phrases import printable
from farflung.report.comparison import Comparison, compare_runs
from farflung.report.runs import find_runs
from farflung.report.table import as_text
from farflung.validation import Share, checked

REPORT = "report.html"


def report(typed: dict[str, Any]) -> None:
    folders = [Path(folder).expanduser() for folder in typed["runs"]]
    out = checked("--out", typed.get("out", folders[0] / REPORT if len(folders) == 1 else REPORT), Path).expanduser()
    if (out := out / REPORT if out.is_dir() else out).suffix.lower() not in (".html", ".htm"):
        raise BadInputError(f"--out names the page, so it must end in .html, and {out} does not.")
    target = checked("--target-accuracy", typed.get("target_accuracy"), Share | None)
    publish(compare_runs(find_runs(folders), Pricing.of(typed), target), out)


def publish(comparison: Comparison, out: Path) -> None:
    from farflung.report.page import write_report  # matplotlib takes a second to import.

    print_table(as_text(comparison), comparison.notes)
    write_report(comparison, out)
    print(printable(f"The report is {out}, with the table in {out.with_suffix('.csv')}"))
