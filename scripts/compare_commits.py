"""Runs a fixed set of short jobs on two commits, and compares their weights bit for bit.

    python scripts/compare_commits.py OLD [NEW] [--main-job FASHION_MNIST_FOLDER] [--speed TURNS]

Without NEW, the working tree takes its place. Both use this interpreter and its packages. The exit code is 1 if any
job differs in its consensus weights, a node's own weights or its traffic. `--speed` also times the README's speed
workloads on both, in alternating turns.

The jobs name their optimizer, rounds, outer settings and validation share, so that both commits do the same work. Only
the job `defaults` leaves them to each commit.
"""

import argparse
import io
import itertools
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
INPUTS = ROOT / "tests" / "stored" / "inputs"

OUTER = "--strategy.outer-lr 0.7 --strategy.outer-momentum 0.9"
WITH_AN_OUTER_SGD = {"diloco", "diloco-sparta", "streaming-diloco", "muloco", "async-diloco", "decoupled-diloco"}
WITH_THEIR_OWN_UPDATE = {"demo", "dgc", "qg-dsgdm", "scaffold"}
# These stored jobs have options that only a migration reads.
NOT_TRAINABLE = {"dgc-warmup-epochs", "dgc-steps-per-epoch", "dgc-warmup-steps"}

# The stored jobs are tiny and in float64. These take the fast paths, and the options that change how a step rounds.
REAL_SIZE = "--strategy.h 5 --num-nodes 8 --val-size 64 --device cpu --progress false"
REAL_SIZE_JOBS = {
    "batched-mlp": "--model mlp",
    "batched-lenet5": "--model lenet5 --partition dirichlet --augment crop-flip --mixup 0.2",
    "threaded-resnet20": "--model resnet20 --num-nodes 2 --batch-size 4 --bn-batches 2",
    "loop": "--model cnn --num-nodes 2 --engine loop --micro-batch-size 12",
    "fp16": "--model mlp --num-nodes 2 --autocast fp16 --loss-scale 1e9",
    "recomputed": "--model vit --model.depth 2 --num-nodes 2 --batch-size 4 --activation-checkpointing",
    "sharded": "--model lenet5 --num-nodes 2 --processes 2 --devices-per-node 2 --sharding spatial linear",
}
MAIN_JOB = (
    "--strategy diloco --strategy.h 50 --num-nodes 8 --model lenet5 --batch-size 32 --lr 3e-3 --max-steps 2000 "
    "--progress false --data fashion-mnist --data-dir"
)
SPEED = "--strategy fedavg --strategy.h 20 --num-nodes 16 --val-interval 0 --val-size 1 --device cpu --progress false"
SPEED_JOBS = {"cnn": "--model cnn --max-steps 100", "mlp": "--model mlp --max-steps 1000"}
# One interpreter takes all of a commit's jobs, since starting it costs more than most of them.
PROGRAM = """
import json, sys
import farflung
from farflung.cli.main import main
assert farflung.__file__.startswith(sys.argv[1]), farflung.__file__
for name, arguments in json.loads(sys.argv[2]).items():
    assert main(["train", *arguments, "--export-nodes", "--out", f"runs/{name}"]) == 0, name
"""


def source_of(commit: str | None, scratch: Path) -> Path:
    if commit is None:
        return ROOT / "src"
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    folder = tempfile.mkdtemp(dir=scratch)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return Path(folder, "src")


def run(source: Path, jobs: dict[str, str], scratch: Path) -> Path:
    """Gives the folder that holds a run folder for each job."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    arguments = json.dumps({name: shlex.split(options) for name, options in jobs.items()})
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, "-c", PROGRAM, source, arguments], cwd=folder, env=environment, check=True)
    return folder / "runs"  # Apart from the inputs, since a job may have the name of one.


def result_of(folder: Path) -> dict[str, bytes]:
    """Gives the weights' files, and the traffic without its first line, which has the version of that file's format."""
    weights = {path.name: path.read_bytes() for path in (folder / "model.safetensors", *folder.glob("nodes/*"))}
    _, _, traffic = (folder / "traffic.jsonl").read_bytes().partition(b"\n")
    return weights | {"traffic.jsonl": traffic}


def with_named_settings(options: str) -> str:
    """Adds the optimizer, the outer settings and the validation share to a job that leaves them out."""
    words = shlex.split(options)
    given = dict(itertools.pairwise(words))
    strategy = given.get("--strategy", "diloco")
    named = []
    if "--optimizer" not in given and strategy not in WITH_THEIR_OWN_UPDATE:
        named.append("--optimizer muon" if strategy == "muloco" else "--optimizer adamw")
    if strategy in WITH_AN_OUTER_SGD and "--strategy.outer-optimizer" not in given:
        named.append(OUTER)
    if "--val-split" not in given and "--data.context-length" not in given:  # A text holds out its own end.
        named.append("--val-split 0.1 --skip-test")
    return " ".join([*named, options])


def fixed_jobs(fashion_mnist: Path | None) -> dict[str, str]:
    stored = yaml.safe_load((INPUTS / "jobs.yaml").read_text())
    jobs = {name: f"{stored['common']} {options} --max-steps 12" for name, options in stored["jobs"].items()}
    jobs |= {name: f"{REAL_SIZE} {options} --max-steps 12" for name, options in REAL_SIZE_JOBS.items()}
    if fashion_mnist:
        jobs["main-job"] = f"{MAIN_JOB} {shlex.quote(str(fashion_mnist.resolve()))}"
    return {
        name: options if name == "defaults" else with_named_settings(options)
        for name, options in jobs.items()
        if name not in NOT_TRAINABLE
    }


def compare_speed(sources: list[Path], turns: int, scratch: Path) -> None:
    jobs = {name: with_named_settings(f"{SPEED} {options}") for name, options in SPEED_JOBS.items()}
    pairs = [[run(source, jobs, scratch) for source in sources] for _ in range(turns)]
    for name in jobs:
        times = [[json.loads((f / name / "summary.json").read_text())["seconds_per_step"] for f in p] for p in pairs]
        ratios = sorted(new / old for old, new in times)
        print(f"{name}: {statistics.median(ratios):.2f} of the old time per step ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--main-job", type=Path, metavar="FOLDER", help="also run the main job on these data files")
    parser.add_argument("--speed", type=int, default=0, metavar="TURNS")
    arguments = parser.parse_args()
    jobs = fixed_jobs(arguments.main_job)
    with tempfile.TemporaryDirectory() as scratch:
        sources = [source_of(commit, Path(scratch)) for commit in (arguments.old, arguments.new)]
        old, new = (run(source, jobs, Path(scratch)) for source in sources)
        different = [name for name in jobs if result_of(old / name) != result_of(new / name)]
        for name in different:
            print(f"{name} differs")
        print(f"{len(jobs) - len(different)} of {len(jobs)} jobs give the same bits.", flush=True)
        if arguments.speed:
            compare_speed(sources, arguments.speed, Path(scratch))
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
