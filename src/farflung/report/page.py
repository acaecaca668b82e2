"""The HTML page. It has no script and loads nothing: each figure is an image inside it."""

import base64
import dataclasses
import html
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from farflung.network.descriptions import Pricing
from farflung.report import curves, setups
from farflung.report.comparison import Comparison, Group, Priced, compare_runs
from farflung.report.runs import Run
from farflung.report.style import rendered, styled
from farflung.report.table import as_csv, as_text
from farflung.training.storage.files import replacing, writing
from farflung.version import __version__

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 1180px; margin: 2em auto;
       padding: 0 1em; }
h2 { margin-top: 1.8em; font-size: 1.15em; }
p { color: #4a4a4a; margin: .4em 0; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px; }
th, td { padding: .3em .7em; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap; }
th { white-space: normal; vertical-align: bottom; }
th:first-child, td:first-child { text-align: left; }
.text th, .text td + td { text-align: left; white-space: normal; }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclasses.dataclass(frozen=True)
class Section:
    file_name: str
    title: str
    figure: Figure | None
    remark: str = ""


def write_report(comparison: Comparison, path: Path) -> None:
    """Writes the page, and beside it the table as CSV and a folder of the figures as PNG and SVG."""
    folder, body = path.with_name(f"{path.stem}-figures"), ["<h1>farflung report</h1>", _overview(comparison)]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with styled():
        for section in _sections(comparison):
            files = {kind: folder / f"{section.file_name}.{kind}" for kind in ("svg", "png")}
            body += [f"<h2>{section.title}</h2>"] * bool(section.figure or section.remark)
            body += [f"<p>{section.remark}</p>"] * bool(section.remark)
            for kind, file in files.items():
                if section.figure is None:
                    file.unlink(missing_ok=True)  # An earlier report's would pass for this one's.
                    continue
                _write(file, content := rendered(section.figure, kind))
                body += [_image(content, section.title)] * (kind == "svg")
    body += [_settings(comparison), f"<p>Made by farflung {__version__}.</p>"]
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>farflung report</title><style>{_STYLE}</style>"
    )
    page = "\n".join(['<!DOCTYPE html>\n<html lang="en">', f"<head>{head}</head>", "<body>", *body, "</body></html>\n"])
    _write(path, page.encode())
    _write(path.with_suffix(".csv"), as_csv(comparison).encode())


def notebook_view(run: Run) -> str:
    comparison = compare_runs([run], Pricing())
    if "simulated_seconds" not in run.summary:  # Its rounds were not kept.
        comparison = Comparison([Group(run.name, [Priced(run, None)])], None, [])
    with styled():
        figures = [section for section in _learning(comparison) if section.figure]
        images = [_image(rendered(section.figure, "svg"), section.title) for section in figures if section.figure]
    summary = _table([["key", "value"], *([key, str(value)] for key, value in run.summary.items())])
    return "\n".join([_overview(comparison), *images, f"<details><summary>summary</summary>{summary}</details>"])


def _learning(comparison: Comparison) -> list[Section]:
    accuracy = curves.against_cost(comparison, curves.logged("val_accuracy", 100), "validation accuracy (%)")
    if accuracy is None:
        accuracy = curves.against_cost(comparison, curves.logged("accuracy", 100), "training accuracy (%)")
    losses = [
        curves.against_cost(comparison, curves.logged(key), f"{kind} loss")
        for key, kind in (("val_loss", "validation"), ("window_loss", "training"))
    ]
    return [
        Section("accuracy", "Accuracy", accuracy),
        Section("validation-loss", "Validation loss", losses[0]),
        Section("training-loss", "Training loss", losses[1]),
    ]


def _sections(comparison: Comparison) -> list[Section]:
    measured = any(member.run.series("consensus_distance") for group in comparison.groups for member in group.members)
    hint = "" if measured else "The consensus distance is measured in runs with --diagnostics-interval."
    return [
        Section("pareto", "Accuracy against traffic", curves.pareto(comparison)),
        *_learning(comparison),
        Section("dynamics", "Consensus distance, H and learning rate", curves.dynamics(comparison), hint),
        Section("topology", "Topology", setups.topologies(comparison)),
        Section("classes", "Class counts per node", setups.class_counts(comparison)),
    ]


def _overview(comparison: Comparison) -> str:
    return "\n".join([_table(as_text(comparison)), *(f"<p>{html.escape(note)}</p>" for note in comparison.notes)])


def _settings(comparison: Comparison) -> str:
    groups, differing = comparison.groups, comparison.differing_settings()
    if len(groups) == 1:
        given = [
            [key, str(value)[:80]] for key, value in groups[0].members[0].run.settings.items() if value is not None
        ]
        return f"<h2>Settings</h2>{_table([['option', 'value'], *given])}"
    rows = [
        [group.name, "; ".join(f"{key}: {values[index]}" for key, values in differing.items() if values[index])]
        for index, group in enumerate(groups)
    ]
    table = (
        f'<section class="text">{_table([["run", "settings"], *rows])}</section>' if differing else "<p>None do.</p>"
    )
    return f"<h2>Settings that differ</h2>{table}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    ]
    return "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _image(svg: bytes, title: str) -> str:
    return f'<img alt="{title}" style="width: 100%" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)
