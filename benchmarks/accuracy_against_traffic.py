"""Accuracy against traffic for every strategy, with equal tuning.

    python benchmarks/accuracy_against_traffic.py [--rows ddp diloco-int4]

lenet5 on Fashion-MNIST: 8 nodes, batches of 32, 2,000 steps, 100 of them warm-up, and cosine decay. A tenth of the
training images is held out. Each row tries four settings with the first seed, keeps the one that does best on the
held-out images, and reports its test accuracy over all seeds. A run takes about 50 seconds on 2 cores.
"""

import itertools
from typing import Any

from reproduction import make_parser, percent, summary_of

STEPS = 2000
WORKLOAD = {"num_nodes": 8, "batch_size": 32, "max_steps": STEPS, "warmup_steps": 100, "val_split": 0.1, "val_nodes": 0}
DDP_BYTES = STEPS * 2 * 7 / 8 * 4 * 61_706

ADAM_RATES, SGD_RATES = (0.0015, 0.003, 0.006, 0.012), (0.0125, 0.025, 0.05, 0.1)


def trials(name: str, rates: tuple[float, ...], *variants: dict[str, Any], **fixed: Any) -> list[dict[str, Any]]:
    pairs = itertools.product(variants or [{}], rates)
    return [{"strategy": {"name": name, **fixed, **variant}, "lr": rate} for variant, rate in pairs]


def outer(name: str, momenta: tuple[float, float], **fixed: Any) -> list[dict[str, Any]]:
    return trials(name, (0.003, 0.006), *({"outer_momentum": momentum} for momentum in momenta), outer_lr=1.0, **fixed)


ROWS = {
    "ddp": trials("ddp", ADAM_RATES),
    "diloco-int4": outer("diloco", (0.7, 0.85), h=26, compress="int4"),
    "diloco-int4-rare": outer("diloco", (0.6, 0.8), h=133, compress="int4"),
    "sparseloco-sparse": trials("sparseloco", (0.003, 0.006), {"outer_lr": 1.5}, {"outer_lr": 3.0}, h=25, density=0.01),
    "sparseloco": trials("sparseloco", (0.003, 0.006), {"outer_lr": 1.5}, {"outer_lr": 3.0}),
    "no-communication": trials("fedavg", ADAM_RATES, h=STEPS + 1),
    "fedavg": trials("fedavg", ADAM_RATES, h=50),
    "diloco": outer("diloco", (0.7, 0.85), h=50),
    "streaming-diloco": outer("streaming-diloco", (0.7, 0.85), h=50, delay=1),
    "diloco-sparta": outer("diloco-sparta", (0.6, 0.8), h=100),
    "sparta": trials("sparta", ADAM_RATES),
    "qsr": trials("qsr", (0.003, 0.006), {"alpha": 0.0175}, {"alpha": 0.035}),
    "powersgd": trials("powersgd", ADAM_RATES, rank=1),
    "demo": trials("demo", (0.00075, *ADAM_RATES[:3])),
    "dgc": trials("dgc", SGD_RATES, warmup_epochs=1),
    "dpsgd": trials("dpsgd", ADAM_RATES),
    "qg-dsgdm": trials("qg-dsgdm", (*SGD_RATES[1:], 0.2)),
}


def label(trial: dict[str, Any]) -> str:
    options = {**trial["strategy"], "lr": trial["lr"]}
    return ", ".join(f"{key} {value}" for key, value in options.items() if key != "name")


def main() -> None:
    parser = make_parser(__doc__, "runs/accuracy-against-traffic")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()

    def run(row: str, trial: dict[str, Any], seed: int) -> dict[str, Any]:
        out = arguments.out / row / f"{label(trial)}, seed {seed}".replace(", ", "_").replace(" ", "-")
        return summary_of(out, arguments.data_dir, seed=seed, **trial, **WORKLOAD) or {"val_accuracy": 0}

    print("| row | chosen settings | validation, of the four | test accuracy | fewer bytes than DDP |")
    print("|---|---|---|---|---|")
    for row in arguments.rows:
        scores = [run(row, trial, arguments.seeds[0])["val_accuracy"] for trial in ROWS[row]]
        best = ROWS[row][scores.index(max(scores))]
        summaries = [run(row, best, seed) for seed in arguments.seeds]
        accuracy = percent([summary["test_accuracy"] for summary in summaries])
        saving = f"{DDP_BYTES / sent:,.3g}" if (sent := summaries[0]["bytes_sent_per_node"]) else "all"
        tried = ", ".join(f"{100 * score:.1f}" for score in scores)
        print(f"| {row} | {label(best)} | {tried} | {accuracy} | {saving} |", flush=True)


if __name__ == "__main__":
    main()
