"""The content of `summary.json`."""

import platform
from typing import Any

import torch

from farflung.sharding.overview import summary_of
from farflung.training.preparing.job import Job
from farflung.training.processes.team import Team
from farflung.training.state import RunState
from farflung.training.storage.folder import FORMAT_VERSION
from farflung.version import __version__


def summarise(job: Job, team: Team, state: RunState, more: dict[str, Any]) -> dict[str, Any]:
    journal, ctx = state.journal, state.pipeline.ctx
    ledger, evaluation = ctx.comm.ledger, journal.evaluation
    target = job.options.target_accuracy
    return {
        "format_version": FORMAT_VERSION,
        "steps": state.step,
        "parameters": job.parameter_count,
        "trainable_parameters": state.nodes.placement.whole_layout.size,
        "num_nodes": job.num_nodes,
        "train_loss": journal.latest.get("loss"),
        "train_accuracy": journal.latest.get("accuracy"),
        **{key: evaluation.get(key) for key in ("val_loss", "val_accuracy", "node_val_loss", "node_val_accuracy")},
        "val_top5_accuracy": evaluation.get("val_top5_accuracy"),
        **{key: evaluation[key] for key in evaluation.keys() & {"val_perplexity"}},
        "val_samples": evaluation.get("val_samples", 0),
        **{f"best_{key}": journal.best.get(key) for key in ("step", "val_loss", "val_accuracy")},
        **({} if target is None else {"target_reached": (journal.best.get("val_accuracy") or 0) >= target}),
        "preprocessing": job.datasets.preprocessing,
        **more,
        **({"skipped_images": job.datasets.skipped_images} if job.options.skip_bad_images else {}),
        **ctx.findings,
        "syncs": ledger.syncs,
        "bytes_sent_per_node": ledger.per_node(),
        "bytes_received_per_node": ledger.per_node(),
        "other_bytes_per_node": ledger.apart_per_node(),
        "seconds_to_first_step": journal.timing.seconds_to_first_step,
        "seconds_per_step": journal.seconds_per_step(state.step),
        "compute_seconds_per_step": journal.timing.compute_seconds_per_step,
        "device": str(team.device),
        "backend": team.transport.name,
        "processes": team.transport.size,
        **({"sharding": summary_of(job.model, job.spread.mesh)} if job.spread.mesh else {}),
        "engine": {
            "lanes": ctx.threads.lanes,
            "pools_first": state.engine.pools_first,
            **state.engine.paths.describe(),
        },
        "versions": {"farflung": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
    }
