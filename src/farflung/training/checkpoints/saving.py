"""Writes a checkpoint. Each process writes its own nodes, straight from their buffers."""

import functools
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from farflung.training.checkpoints.store import SHARED, WEIGHTS, Checkpoint, checkpoints_in, part_name
from farflung.training.processes.team import Team, by_the_first
from farflung.training.state import RunState
from farflung.training.storage.files import flush, write_tensors, writing
from farflung.training.storage.folder import RunFolder

_WEIGHT_BYTES_PER_PART = 64 << 20  # Bounds what is staged at once when the nodes are on a GPU.


def save(state: RunState, folder: RunFolder, team: Team, record: dict[str, Any]) -> Path:
    """The checkpoint appears by one rename in each host's folder, once every process has written its part."""
    final = Checkpoint.at(folder.checkpoints, state.step)
    draft = Checkpoint(folder.checkpoints / f".{final.path.name}.partial")
    state.consensus.load_mean("checkpoint")
    try:
        team.together(lambda: _make_folder(draft.path))
        written = team.together(lambda: _write_nodes(draft, state, team))
        files = {name: checksum for part in team.transport.share(written) for name, checksum in part.items()}
        shared, weights = state.export_shared(folder.keeper), state.consensus.tensors(folder.keeper)

        def commit() -> None:
            if not folder.keeper:
                return
            common = draft.write_trees(SHARED, {SHARED: shared}, team.device)
            write_tensors(draft.path / WEIGHTS, weights)
            common[WEIGHTS] = draft.checksum(WEIGHTS)
            draft.write_manifest({"step": state.step, **record, "files": files | common})
            with writing(final.path):
                folder.flush_logs()
                flush(draft.path)
                draft.path.rename(final.path)
                flush(folder.checkpoints)

        team.together(commit)
    except BaseException:
        if folder.keeper:
            shutil.rmtree(draft.path, ignore_errors=True)
        raise
    return final.path


def prune(folder: RunFolder, keep_last: int, pinned: Collection[int | None]) -> None:
    """Call this only once the newest checkpoint is complete on every host."""
    if not folder.keeper:
        return
    for step, checkpoint in list(checkpoints_in(folder.checkpoints).items())[:-keep_last]:
        if step not in pinned:
            # Renamed first, so that a crash cannot leave half a checkpoint under a good name.
            with writing(checkpoint.path):
                shutil.rmtree(checkpoint.path.rename(folder.checkpoints / f".{checkpoint.path.name}.partial"))


def _make_folder(path: Path) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


def _write_nodes(draft: Checkpoint, state: RunState, team: Team) -> dict[str, str]:
    ids, placement = state.nodes.ids, state.nodes.placement
    per_part = max(1, _WEIGHT_BYTES_PER_PART // (placement.whole_layout.size * state.nodes.params.itemsize))
    files: dict[str, str] = {}
    for part in (ids[start : start + per_part] for start in range(0, len(ids), per_part)):
        trees = {f"node/{node}": state.export_node(node, placement.inside.rank == 0) for node in part}
        write = functools.partial(draft.write_trees, part_name(part), trees, team.device)
        files |= by_the_first(placement.inside, write) or {}
    return files
