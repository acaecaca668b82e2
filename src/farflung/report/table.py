"""A comparison's figures: as numbers for a spreadsheet, and as text for people."""

import csv
import io
import math
from collections.abc import Callable
from typing import Any

from farflung.network.units import format_rate, format_seconds
from farflung.phrases import format_bytes
from farflung.report.comparison import Comparison, Group, latest, of_summary

NOTHING = "\N{EN DASH}"


def figures_of(group: Group, target: float | None) -> dict[str, Any]:
    def of_clock(key: str) -> float | None:
        return group.mean(lambda member: member.clock.summary()[key] if member.clock else None)

    return {
        "run": group.name,
        "status": group.status,
        "seeds": len(group.counted),
        "steps": round(group.mean(latest("step")) or 0),
        "val_accuracy": group.mean(latest("val_accuracy")),
        "val_accuracy_std": group.spread(latest("val_accuracy")),
        "val_loss": group.mean(latest("val_loss")),
        "train_loss": group.mean(latest("window_loss")),
        "test_accuracy": group.mean(of_summary("test_accuracy")),
        "test_accuracy_std": group.spread(of_summary("test_accuracy")),
        "bytes_sent_per_node": group.mean(latest("bytes_sent_per_node")),
        "saving_against_ddp": group.mean(lambda member: member.saving),
        **{key: of_clock(key) for key in ("simulated_seconds", "waiting_seconds", "utilization")},
        "peak_bytes_per_second": of_clock("peak_bytes_per_second"),
        "target_accuracy": target,
        "seconds_to_target": group.mean(lambda member: member.seconds_to(target)) if target else None,
    }


def as_csv(comparison: Comparison) -> str:
    rows = [figures_of(group, comparison.target) for group in comparison.groups]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    # A spreadsheet would run text that starts like a formula. After an apostrophe it stays text.
    for row in rows:
        writer.writerow(f"'{v}" if isinstance(v, str) and v.lstrip()[:1] in "=+-@" else v for v in row.values())
    return text.getvalue()


def as_text(comparison: Comparison) -> list[list[str]]:
    """The header, and a row for each group. Columns that would be empty are left out."""
    rows = [figures_of(group, comparison.target) for group in comparison.groups]

    def shown(key: str, form: Callable[[Any], str]) -> list[str]:
        return [NOTHING if row[key] is None else form(row[key]) for row in rows]

    def accuracy(key: str) -> list[str]:
        spreads = ["" if row[f"{key}_std"] is None else f" ± {100 * row[f'{key}_std']:.1f}" for row in rows]
        return [mean + spread for mean, spread in zip(shown(key, "{:.1%}".format), spreads, strict=True)]

    unusual = [
        "" if row["status"] == "finished" else f"{row['status']}, logged to step {row['steps']:,}" for row in rows
    ]
    reached = [
        "never" if time == NOTHING and None not in (row["simulated_seconds"], row["val_accuracy"]) else time
        for row, time in zip(rows, shown("seconds_to_target", format_seconds), strict=True)
    ]
    columns = {
        "run": shown("run", str),
        "accuracy": accuracy("val_accuracy"),
        "test accuracy": accuracy("test_accuracy"),
        "loss": shown("val_loss", "{:.4g}".format) if any(row["val_accuracy"] is None for row in rows) else [],
        "training loss": shown("train_loss", "{:.4g}".format) if all(row["val_loss"] is None for row in rows) else [],
        "sent per node": shown("bytes_sent_per_node", format_bytes),
        "saving against DDP": shown("saving_against_ddp", _times),
        "simulated time": shown("simulated_seconds", format_seconds),
        f"time to {100 * (comparison.target or 0):g}%": reached if comparison.target else [],
        "waiting": shown("waiting_seconds", format_seconds),
        "utilization": shown("utilization", "{:.1%}".format),
        "peak bandwidth": shown("peak_bytes_per_second", format_rate),
        "status": unusual,
    }
    filled = [[title, *cells] for title, cells in columns.items() if set(cells) - {NOTHING, ""}]
    return [list(row) for row in zip(*filled, strict=True)]


def _times(factor: float) -> str:
    return "all" if factor == math.inf else f"{factor:,.0f}x" if factor >= 100 else f"{factor:.3g}x"
