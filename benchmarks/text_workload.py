"""The text that the benchmarks train on: Python's documentation, by the Python Software Foundation."""

import random
import string
from collections import defaultdict
from pathlib import Path
from typing import Any

SOURCES = Path("/usr/share/doc/python3.11/html/_sources")
MODEL = {"width": 64, "depth": 2, "heads": 4}
CONTEXT, BATCH = 64, 8
KINDS = "library", "c-api", "whatsnew"


def documents() -> list[Path]:
    paths = sorted(path for path in SOURCES.rglob("*") if path.is_file())
    if not paths:
        raise SystemExit(f"{SOURCES} is missing. Install Debian's python3.11-doc.")
    random.Random(0).shuffle(paths)
    return paths


def write_text(path: Path) -> Path:
    if not path.exists():
        path.write_bytes(b"\n".join(document.read_bytes() for document in documents()))
    return path


def write_random_text(path: Path) -> Path:
    """Writes as many seeded random letters as the text has bytes. Each is a token, and they serve only for timing."""
    if not path.exists():
        path.write_text("".join(random.Random(0).choices(string.ascii_letters, k=11_000_000)))
    return path


def write_sources(folder: Path) -> Path:
    """The same text, with a file for each kind of document in `train` and, from its held-out end, in `val`."""
    whole, start, parts = sum(path.stat().st_size + 1 for path in documents()), 0, defaultdict(bytes)
    for path in documents():
        text, kind = path.read_bytes() + b"\n", path.relative_to(SOURCES).parts[0]
        name, cut = f"{kind if kind in KINDS else 'rest'}.txt", max(0, round(0.95 * whole) - start)
        parts[folder / "train" / name] += text[:cut]
        parts[folder / "val" / name] += text[cut:]
        start += len(text)
    for path, text in parts.items():
        if text and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
    return folder


def options(data: Path) -> dict[str, Any]:
    sizes = {"num_nodes": 4, "batch_size": BATCH, "max_steps": 2000, "clip_norm": 1, "val_size": 2000}
    return {"model": {"name": "gpt", **MODEL}, "data": {"name": str(data), "context_length": CONTEXT}, **sizes}
