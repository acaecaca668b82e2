"""Trains a small GPT on Python's documentation with three strategies, and plots loss against tokens, bytes and time.

The text is that of Debian's package python3.11-doc. At its full length this takes about five minutes on 2 cores.
"""

import argparse
import random
from pathlib import Path

import farflung

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sources", type=Path, default="/usr/share/doc/python3.11/html/_sources", help="a folder of texts")
parser.add_argument("--steps", type=int, default=2000)
arguments = parser.parse_args()

paths = sorted(str(path) for path in arguments.sources.rglob("*") if path.suffix in (".txt", ".md"))
if not paths:
    parser.error(f"There are no texts in {arguments.sources}. Install python3.11-doc, or give --sources.")
random.Random(0).shuffle(paths)  # The end is held out, and should be of all topics.
Path("python-docs.txt").write_bytes(b"\n".join(Path(path).read_bytes() for path in paths))

comparison = farflung.compare(
    farflung.DDP(),
    farflung.FedAvg(h=26),
    farflung.DiLoCo(h=26, outer_lr=0.8, outer_momentum=0.5, compress="int4"),
    data={"name": "python-docs.txt", "context_length": 64},
    model={"name": "gpt", "width": 64, "depth": 2, "heads": 4},
    num_nodes=4,
    batch_size=8,
    optimizer="adamw",
    lr=0.01,
    clip_norm=1,
    max_steps=arguments.steps,
    val_size=arguments.steps,
    val_nodes=0,
    network="home-broadband",
    step_time="20ms",
    out="runs/text",
)
print(comparison)
print("The curves are in runs/text/report.html.")
