"""farflung beside pfl, stock DistributedDataParallel, a plain loop and the floor, and its time to start.

    python benchmarks/speed.py [--models cnn mlp resnet20] [--repeats 5] [--pfl-python PATH] [--without "stock DDP"]

FedAvg with H = 20 on batches of 32, with AdamW in float32 on the CPU, from memory and without evaluation. Each
contender runs in fresh processes. They take turns, and each ratio compares times from one turn. Memory is the peak of
the resident memory of all of a contender's processes together. pfl gets an environment of its own in build/.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from contenders.workload import BATCH, H

from farflung.data.fashion_mnist import fashion_mnist_sample
from farflung.models.catalog import MODELS

HERE = Path(__file__).parent
EVERYONE = ["farflung", "pfl", "plain loop", "floor", "stock DDP"]
# Nodes, steps to time, and who takes part.
WORKLOADS = {"cnn": (16, 60, EVERYONE), "mlp": (16, 400, EVERYONE), "resnet20": (8, 20, ["farflung", "plain loop"])}


def pfl_environment() -> str:
    python = HERE.parent / "build" / "pfl" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "pfl==0.6.0", same_torch], check=True)
    return str(python)


def write_workload(name: str, path: Path) -> None:
    nodes, steps, _ = WORKLOADS[name]
    train = fashion_mnist_sample().train
    images, labels = (
        part.unflatten(0, (nodes, H, BATCH)) for part in train.take(torch.arange(nodes * H * BATCH) % len(train))
    )
    model = MODELS.entries[name](input_shape=(1, 28, 28), num_classes=10)
    torch.save({"model": model, "images": images, "labels": labels, "steps": steps}, path)


def run(contender: str, nodes: int, workload: Path, pfl_python: str) -> tuple[float, int]:
    """Seconds per step, and peak memory."""
    python, script = (
        (pfl_python, ["with_pfl.py"]) if contender == "pfl" else (sys.executable, ["with_torch.py", contender])
    )
    command, environment = [python], os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    if processes := {"pfl": torch.get_num_threads(), "stock DDP": nodes}.get(contender):
        command += [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={processes}",
        ]
        environment["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            [*command, *script, workload], cwd=HERE / "contenders", env=environment, stdout=output, stderr=output
        )
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
            time.sleep(0.25)
        output.seek(0)
        lines = output.read().splitlines()
    if process.returncode:
        raise SystemExit("\n".join([f"{contender} failed:", *lines[-30:]]))
    return next(json.loads(line)["seconds_per_step"] for line in lines if line.startswith("{")), peak


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def start_up(repeats: int, scratch: Path) -> None:
    imports, firsts = [], []
    for turn in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        imports.append(time.perf_counter() - began)
        options = f"--model cnn --num-nodes 16 --strategy fedavg --strategy.h {H} --max-steps 1 --progress false"
        subprocess.run(
            [sys.executable, "-m", "farflung", "train", *options.split(), "--out", scratch / str(turn)], check=True
        )
        firsts.append(json.loads((scratch / str(turn) / "summary.json").read_text())["seconds_to_first_step"])
    ratios = [first / plain for first, plain in zip(firsts, imports, strict=True)]
    print(
        f"\nTo the end of the first step: {spread(firsts, '.1f')} s, or {spread(ratios, '.2f')} times importing torch."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pfl-python", help="an interpreter that has pfl and the same torch")
    parser.add_argument("--without", nargs="+", default=[], choices=[*EVERYONE[1:], "start-up"])
    arguments = parser.parse_args()
    pfl_python = "" if "pfl" in arguments.without else arguments.pfl_python or pfl_environment()
    print("| model | contender | ms per step | farflung's time, of its | memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            write_workload(model, workload := Path(scratch, "workload.pt"))
            nodes, _, names = WORKLOADS[model]
            results = {name: [] for name in names if name not in arguments.without}
            for _ in range(arguments.repeats):
                for name, turns in results.items():
                    turns.append(run(name, nodes, workload, pfl_python))
            for name, turns in results.items():
                ratios = [ours[0] / theirs[0] for ours, theirs in zip(results["farflung"], turns, strict=True)]
                cells = spread([1000 * turn[0] for turn in turns], ".1f"), spread(ratios, ".2f")
                print(
                    f"| {model} | {name} | {' | '.join(cells)} | {max(turn[1] for turn in turns) / 1e9:.2f} GB |",
                    flush=True,
                )
        if "start-up" not in arguments.without:
            start_up(arguments.repeats, Path(scratch))


if __name__ == "__main__":
    main()
