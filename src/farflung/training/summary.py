"""The content of `summary.json`."""

import platform
from typing import Any

import torch

from farflung._util.choices import describe
from farflung.comm.world import World
from farflung.engine.engine import Engine
from farflung.monitoring.metrics import MetricsLog
from farflung.runfolder.folder import FORMAT_VERSION
from farflung.sharding.overview import summary_of
from farflung.strategies.core import Context
from farflung.training.job import Job
from farflung.version import __version__


def summarise(
    job: Job, world: World, ctx: Context, engine: Engine, metrics: MetricsLog, steps: int, more: dict[str, Any]
) -> dict[str, Any]:
    ledger, evaluation = ctx.comm.ledger, metrics.evaluation
    given_up = {str(each): each for theirs in world.transport.share(engine.choices.fallbacks) for each in theirs}
    accuracy, loss = job.options.target_accuracy, job.options.target_loss
    return {
        "format_version": FORMAT_VERSION,
        "steps": steps,
        **{key: metrics.latest[key] for key in metrics.latest.keys() & {"tokens"}},
        "parameters": job.parameter_count,
        "trainable_parameters": ctx.placement.whole_layout.size,
        "num_nodes": job.num_nodes,
        "train_loss": metrics.latest.get("loss"),
        "train_accuracy": metrics.latest.get("accuracy"),
        **{key: evaluation.get(key) for key in ("val_loss", "val_accuracy", "node_val_loss", "node_val_accuracy")},
        "val_top5_accuracy": evaluation.get("val_top5_accuracy"),
        **{key: evaluation[key] for key in evaluation if key.startswith("val_") and key != "val_by_node"},
        "val_samples": evaluation.get("val_samples", 0),
        **{f"best_{key}": metrics.best.get(key) for key in ("step", "val_loss", "val_accuracy")},
        **({} if accuracy is None and loss is None else {"target_reached": _reaches_target(job, metrics, more)}),
        "preprocessing": job.datasets.preprocessing,
        "model_sizes": describe(job.datasets.sizes),
        **more,
        **({"skipped_images": job.datasets.skipped_images} if job.options.skip_bad_images else {}),
        **ctx.findings,
        "syncs": ledger.syncs,
        "bytes_sent_per_node": ledger.per_node(),
        "bytes_received_per_node": ledger.received_per_node(),
        "other_bytes_per_node": ledger.apart_per_node(),
        "seconds_to_first_step": metrics.timing.seconds_to_first_step,
        "seconds_per_step": metrics.seconds_per_step(steps),
        "compute_seconds_per_step": metrics.timing.compute_seconds_per_step,
        "device": str(world.device),
        "backend": world.transport.name,
        "processes": world.transport.size,
        **({"sharding": summary_of(job.model, mesh)} if (mesh := job.layout.mesh or job.layout.spmd) else {}),
        "engine": engine.describe() | {"fallbacks": list(given_up.values())},
        "versions": {"farflung": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
    }


def _reaches_target(job: Job, metrics: MetricsLog, results: dict[str, Any]) -> bool:
    """Says whether any validation reached the target. A run without validation data is judged by its test score."""
    accuracy = metrics.highest_accuracy if job.datasets.val else results.get("test_accuracy")
    loss = metrics.lowest_loss if job.datasets.val else results.get("test_loss")
    if job.options.target_accuracy:
        return accuracy is not None and accuracy >= job.options.target_accuracy
    assert job.options.target_loss is not None
    return loss is not None and loss <= job.options.target_loss
