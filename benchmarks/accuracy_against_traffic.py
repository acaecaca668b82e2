"""Accuracy against traffic for every strategy, with equal tuning.

    python benchmarks/accuracy_against_traffic.py [--rows ddp diloco-200x]

lenet5 on Fashion-MNIST: 8 nodes, batches of 32, 2,000 steps, 100 of them warm-up, and cosine decay. A tenth of the
training images is held out. With the first seed, each row doubles its learning rate, at most twice, until the accuracy
on those images falls. The best rate's test accuracy is reported over all seeds. A run takes about a minute on 2 cores.
"""

from typing import Any

from reproduction import make_parser, percent, summary_of

STEPS = 2000
WORKLOAD = {"num_nodes": 8, "batch_size": 32, "max_steps": STEPS, "warmup_steps": 100, "val_split": 0.1, "val_nodes": 0}
DDP_BYTES = STEPS * 2 * 7 / 8 * 4 * 61_706

DIVERGED = {"val_accuracy": 0.0, "test_accuracy": 0.0, "bytes_sent_per_node": 0}

ADAM_RATES, SGD_RATES = (0.006, 0.012, 0.024), (0.025, 0.05, 0.1)


def trials(name: str, rates: tuple[float, ...] = ADAM_RATES, **options: Any) -> list[dict[str, Any]]:
    return [{"strategy": {"name": name, **options}, "lr": rate} for rate in rates]


ROWS = {
    "ddp": trials("ddp"),
    "diloco-200x": trials("diloco", h=26, compress="int4", outer_lr=1.0, outer_momentum=0.7),
    "diloco-1000x": trials("diloco", h=133, compress="int4", outer_lr=1.0, outer_momentum=0.6),
    "sparseloco": trials("sparseloco", h=25, density=0.01, outer_lr=2.0),
    "no-communication": trials("fedavg", h=STEPS + 1),
    "fedavg": trials("fedavg", h=50),
    "streaming-diloco": trials("streaming-diloco", h=50, delay=1, outer_lr=1.0, outer_momentum=0.7),
    "diloco-sparta": trials("diloco-sparta", h=100, outer_lr=1.0, outer_momentum=0.6),
    "sparta": trials("sparta"),
    # Rounds of 25 steps at the peak rate, whatever that is.
    "qsr": [trials("qsr", (rate,), alpha=round(5 * rate, 3))[0] for rate in ADAM_RATES],
    "powersgd": trials("powersgd", rank=1),
    "demo": trials("demo", (0.0015, 0.003, 0.006)),
    "dgc": trials("dgc", SGD_RATES, warmup_epochs=1),
    "dpsgd": trials("dpsgd"),
    "qg-dsgdm": trials("qg-dsgdm", SGD_RATES),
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
        return summary_of(out, arguments.data_dir, seed=seed, **trial, **WORKLOAD) or DIVERGED

    print("| row | chosen settings | validation, by rate | test accuracy | fewer bytes than DDP |")
    print("|---|---|---|---|---|")
    for row in arguments.rows:
        scores: list[float] = []
        for trial in ROWS[row]:
            scores.append(run(row, trial, arguments.seeds[0])["val_accuracy"])
            if scores[-1] < max(scores):
                break
        best = ROWS[row][scores.index(max(scores))]
        summaries = [run(row, best, seed) for seed in arguments.seeds]
        accuracy = percent([summary["test_accuracy"] for summary in summaries])
        saving = f"{DDP_BYTES / sent:,.1f}" if (sent := summaries[0]["bytes_sent_per_node"]) else "all"
        tried = ", ".join(f"{100 * score:.1f}" for score in scores)
        print(f"| {row} | {label(best)} | {tried} | {accuracy} | {saving} |", flush=True)


if __name__ == "__main__":
    main()
