"""farflung beside pfl, stock DistributedDataParallel, a plain loop and the floor, and its time to start.

    python benchmarks/speed.py [--models cnn mlp gpt resnet20] [--repeats 5] [--without "stock DDP"]
    python benchmarks/speed.py --gpu

FedAvg with H = 20 and AdamW, from memory and without evaluation: in float32 on the CPU, or under bf16 autocast on a
GPU. Each contender runs in fresh processes. They take turns, and each ratio compares times from one turn. Memory is the
peak of the resident memory of all of a contender's processes together. pfl gets an environment of its own in build/.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import text_workload
import torch
from contenders.workload import H

from farflung.data.images.published import fashion_mnist_sample
from farflung.models.catalog import MODELS

HERE = Path(__file__).parent
EVERYONE = ["farflung", "pfl", "plain loop", "floor", "stock DDP"]
VARIANTS = ["farflung, compiled", "farflung, Muon"]
PAIR = ["farflung", "plain loop"]


class Case(NamedTuple):
    nodes: int
    batch: int
    steps: int
    contenders: list[str]
    model: dict[str, Any]


IMAGES = {"input_shape": (1, 28, 28), "num_classes": 10}
SMALL_GPT = {**text_workload.MODEL, "context_length": text_workload.CONTEXT}
GPT_124M = {"vocab_size": 50257, "context_length": 1024, "width": 768, "depth": 12, "heads": 12}
ON_A_CPU = {
    "cnn": Case(16, 32, 200, EVERYONE, IMAGES),
    "mlp": Case(16, 32, 1000, EVERYONE, IMAGES),
    "gpt": Case(8, text_workload.BATCH, 200, [*EVERYONE[:3], *VARIANTS], SMALL_GPT),
    "resnet20": Case(8, 32, 20, PAIR, IMAGES),
}
ON_A_GPU = {
    "cnn": Case(64, 32, 200, PAIR, IMAGES),
    "resnet20": Case(16, 32, 100, PAIR, IMAGES),
    "gpt": Case(4, 8, 40, PAIR, GPT_124M),
}


def pfl_environment() -> str:
    python = HERE.parent / "build" / "pfl" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "pfl==0.6.0", same_torch], check=True)
    return str(python)


def write_workload(name: str, case: Case, device: str, path: Path) -> None:
    shape, text = (case.nodes, H, case.batch), None
    if name == "gpt":
        text, context = text_workload.write_text(path.with_name("text.txt")), case.model["context_length"]
        inputs = labels = torch.tensor([*text.read_bytes()[: math.prod(shape) * context]]).view(*shape, context)
    else:
        train = fashion_mnist_sample().train
        inputs, labels = (part.unflatten(0, shape) for part in train.take(torch.arange(math.prod(shape)) % len(train)))
    torch.save((MODELS.entries[name](**case.model), inputs, labels, case.steps, text and str(text), device), path)


def run(contender: str, nodes: int, workload: Path, pfl_python: str) -> tuple[float, int]:
    """Seconds per step, and peak memory."""
    python, script = (
        (pfl_python, ["with_pfl.py"]) if contender == "pfl" else (sys.executable, ["with_torch.py", contender])
    )
    command, environment = [python], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment["WORKLOAD_PATH"] = os.pathsep.join(sys.path)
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
    figures = [json.loads(line)["seconds_per_step"] for line in lines if line.startswith("{")]
    if not figures or (process.returncode and contender != "pfl"):  # pfl may abort while it exits.
        raise SystemExit("\n".join([f"{contender} failed:", *lines[-30:]]))
    return figures[0], peak


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def start_up(repeats: int, scratch: Path) -> None:
    imports, firsts = [], []
    for turn in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        imports.append(time.perf_counter() - began)
        options = f"--model cnn --num-nodes 16 --strategy fedavg --strategy.h {H} --max-steps 1 --progress false"
        options += " --optimizer adamw --val-split 0 --skip-test"
        subprocess.run(
            [sys.executable, "-m", "farflung", "train", *options.split(), "--out", scratch / str(turn)], check=True
        )
        firsts.append(json.loads((scratch / str(turn) / "summary.json").read_text())["seconds_to_first_step"])
    ratios = [first / plain for first, plain in zip(firsts, imports, strict=True)]
    print(
        f"\nTo the end of the first step: {spread(firsts, '.1f')} s, or {spread(ratios, '.2f')} times importing torch."
    )


def measure(model: str, case: Case, device: str, arguments: argparse.Namespace, scratch: Path) -> None:
    write_workload(model, case, device, workload := scratch / "workload.pt")
    results = {name: [] for name in case.contenders if name not in arguments.without}
    pfl_python = (arguments.pfl_python or pfl_environment()) if "pfl" in results else ""
    for _ in range(arguments.repeats):
        for name, turns in results.items():
            turns.append(run(name, case.nodes, workload, pfl_python))

    def ratios(name: str, other: str) -> str:
        pairs = zip(results[name], results.get(other, ()), strict=False)
        return spread([ours[0] / theirs[0] for ours, theirs in pairs], ".2f") if other in results else ""

    for name, turns in results.items():
        times, memory = spread([1000 * turn[0] for turn in turns], ".1f"), max(turn[1] for turn in turns) / 1e9
        cells = model, name, times, ratios("farflung", name), ratios(name, "pfl"), f"{memory:.2f} GB"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=ON_A_CPU)
    parser.add_argument("--gpu", action="store_true", help="cnn, resnet20 and a gpt of 124M, against the plain loop")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pfl-python", help="an interpreter that has pfl and the same torch")
    parser.add_argument("--without", nargs="+", default=[], choices=[*EVERYONE[1:], *VARIANTS, "start-up"])
    arguments = parser.parse_args()
    cases, device = (ON_A_GPU, "cuda") if arguments.gpu else (ON_A_CPU, "cpu")
    if arguments.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device, and torch sees none")
    if unknown := set(arguments.models or ()) - cases.keys():
        parser.error(f"there is no GPU workload for {unknown.pop()}")
    if not arguments.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(torch.cuda.get_device_name() if arguments.gpu else torch.cpu.get_capabilities()["cpu_name"], end="\n\n")
    print("| model | contender | ms per step | farflung's time, of its | its time, of pfl's | memory |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models or cases:
            measure(model, cases[model], device, arguments, Path(scratch))
        if not (arguments.gpu or "start-up" in arguments.without):
            start_up(arguments.repeats, Path(scratch))


if __name__ == "__main__":
    main()
