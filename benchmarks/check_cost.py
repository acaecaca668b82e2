"""What the engine's checks and guards add to the workloads of `speed.py`, over 2,000 steps.

    python benchmarks/check_cost.py [--models cnn mlp resnet20] [--steps 2000]

Both are timed inside one run, and set against the rest of that run, so the machine's noise hits both sides alike.
"""

import argparse
import collections
import contextlib
import threading
import time
from unittest import mock

from contenders.workload import H
from speed import ON_A_CPU

import farflung
from farflung.engine import check, engine, guards, snapshot
from farflung.training.lookahead import Lookahead
from farflung.training.trainer import Trainer

TIMED = {
    "checks": [(engine.Engine, "_check"), (engine.Engine, "_shared_state"), (check.Check, "mismatch")],
    "snapshots": [(snapshot.Snapshot, "__init__")],
    "guards": [(guards.ParameterGuard, "check"), *((guards.SharedWeightsGuard, f"__{x}__") for x in ("enter", "exit"))],
}


def measure(model, steps):
    seconds, inside = collections.Counter(), threading.local()

    def timed(function, label):
        def call(*arguments, **keywords):
            if label != "steps" and getattr(inside, "timing", False):
                return function(*arguments, **keywords)
            inside.timing, began = label != "steps", time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                seconds[label] += time.perf_counter() - began
                inside.timing = False

        return call

    with contextlib.ExitStack() as patches:
        for label, places in (TIMED | {"steps": [(Trainer, "step"), (Lookahead, "take")]}).items():
            for owner, name in places:
                patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), label)))
        case = ON_A_CPU[model]
        options = {"num_nodes": case.nodes, "batch_size": case.batch, "drop_last": True, "optimizer": "adamw"}
        options |= {"val_split": 0, "skip_test": True, "bn_batches": 0}
        result = farflung.train(model, strategy=farflung.FedAvg(h=H), max_steps=steps, progress=False, **options)
    rest = seconds.pop("steps") - seconds.total()
    shares = ", ".join(f"{label} {part / rest:.2%}" for label, part in seconds.items())
    print(f"{model}: {seconds.total() / rest:.2%} in all ({shares}); {result.summary['engine']}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["cnn", "mlp", "resnet20"])
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    for name in arguments.models:
        measure(name, arguments.steps)
