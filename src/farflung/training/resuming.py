"""Decides whether a run may continue the one in its folder, and from which checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from farflung._util.choices import describe
from farflung._util.trees import LazyDict
from farflung.comm.transport import Transport
from farflung.comm.world import World
from farflung.config.options import FLAGS
from farflung.config.recipes import flatten_settings
from farflung.data.feed import Feed
from farflung.errors import BadInputError
from farflung.monitoring.observer import Observer
from farflung.runfolder import loading
from farflung.runfolder.checkpoint import MODEL_KEY, SHARED, Checkpoint
from farflung.runfolder.claim import Claim
from farflung.runfolder.folder import RunFolder
from farflung.runfolder.migrations.state import upgraded
from farflung.strategies.core import Strategy
from farflung.strategies.pipeline import Pipeline
from farflung.training.agreement import FINGERPRINT, require_hosts_agree, require_same_run
from farflung.training.fingerprints import data_facts, fingerprints, joined
from farflung.training.job import Job
from farflung.version import __version__


def stored_config(claim: Claim, world: World) -> dict[str, Any]:
    """The first host's that has one, so that all hosts derive the same lengths from it."""
    if not (claim.folder and claim.continuing):
        return {}
    return next(filter(None, world.transport.share(describe(world.on_all_ranks(claim.folder.read_config)))), {})


def run_record(
    job: Job, settings: dict[str, Any], shard_sizes: tuple[int, ...] | None, world: World, feed: Feed
) -> dict[str, Any]:
    """What a later run is compared with before it may continue this one."""
    facts = job.facts | data_facts(job.datasets, across_hosts=False)
    facts["the number of training samples"] = shard_sizes and sum(shard_sizes)
    ours = world.on_all_ranks(lambda: fingerprints(feed.shards or ()))
    parts = {"training": [each for theirs in world.transport.share(ours)[:: job.layout.devices] for each in theirs]}
    for name, data in (("validation", job.datasets.val), ("test", job.datasets.test)):
        parts[name] = world.on_all_ranks(functools.partial(fingerprints, data.sources if data else ()))
    facts |= {f"{FINGERPRINT} the {name} data": joined(part) for name, part in parts.items() if part}
    return {"settings": flatten_settings(settings), "facts": facts}


def find_checkpoint(
    folder: RunFolder,
    world: World,
    ids: range,
    from_step: int | None,
    max_steps: int,
    record: dict[str, Any],
    strategy: Strategy,
    to: Observer,
) -> Checkpoint | None:
    if (checkpoint := loading.find(folder, world, ids, from_step, to.warn)) is None:
        world.on_all_ranks(folder.require_no_result)
        to.warn(f"{folder.path} has no checkpoint yet, so the run starts from its first step.")
        return None
    then, now = (each["settings"] | each["facts"] for each in (checkpoint.manifest, record))
    world.on_all_ranks(lambda: require_same_run(then, now, folder.path, strategy))
    if (step := checkpoint.manifest["step"]) > max_steps:
        raise BadInputError(
            f"{folder.path} has reached step {step}, which is past max_steps {max_steps}. "
            "Raise max_steps, or pick an earlier checkpoint with from_step."
        )
    validated = world.on_all_ranks(folder.read_config).get("val_interval") is not None
    if validated and now["val_interval"] is None:
        to.warn(
            "The run goes on with the same training samples but without validation, so no checkpoint counts as the "
            "best. A test set is scored only once, at the end."
        )
    to.warn(f"The run has taken all its {step} steps." if step == max_steps else f"Resuming after step {step}.")
    return checkpoint


def state_in(checkpoint: Checkpoint, ids: range, device: torch.device, pipeline: Pipeline) -> Mapping[str, Any]:
    """The checkpoint's trees for a process with these nodes, in today's version. Each is read when it is asked for."""
    trees = checkpoint.state_dict(ids, device)
    version = checkpoint.manifest["format_version"]
    row_size = pipeline.ctx.placement.whole_layout.size

    def read(key: str) -> Any:
        if key == MODEL_KEY:
            return trees[key]
        return upgraded(trees[key], version, "shared" if key == SHARED else "per_node", pipeline, row_size)

    return LazyDict({key: functools.partial(read, key) for key in trees})


def require_same_job(job: Job, transport: Transport) -> None:
    """Refuses processes under torchrun that do not mean the same run."""
    facts = {"farflung's version": __version__, "whether there is a run folder": job.options.out is not None}
    facts |= {name: getattr(job.options, name) for name in FLAGS if not FLAGS[name].recorded}
    facts |= flatten_settings(job.settings) | job.facts
    require_hosts_agree(transport, facts | data_facts(job.datasets, across_hosts=transport.size > 1))
