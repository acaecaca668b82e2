"""Tables for a terminal."""

import shutil
import sys
import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from farflung.phrases import one_line, printable


def print_table(rows: Sequence[Sequence[str]], notes: Sequence[str]) -> None:
    """The first row is the header, which wraps. Cells never do, so that a row can be searched and copied."""
    header, *body = [[one_line(printable(cell)) for cell in row] for row in rows]
    widths = [
        max(*(cell_len(row[column]) for row in body), *map(len, title.split()), len(title) // 2 + 1)
        for column, title in enumerate(header)
    ]
    titles = [textwrap.wrap(title, width) for title, width in zip(header, widths, strict=True)]
    depth = max(map(len, titles))
    head = zip(*([""] * (depth - len(lines)) + lines for lines in titles), strict=True)
    for row in [*head, ["-" * width for width in widths], *body]:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        print(
            "  ".join([row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]).rstrip()
        )
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10**6
    print("\n" + "\n".join(textwrap.fill(printable(note), width) for note in notes) if notes else "", flush=True)
