"""Finds the newest checkpoint that every process can use, and loads it."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import safetensors
import torch

from farflung.errors import BadInputError
from farflung.training.checkpoints.store import SHARED, WEIGHTS, Checkpoint, DamagedError, checkpoints_in, nodes_in
from farflung.training.processes.team import Team
from farflung.training.state import RunState
from farflung.training.storage.files import replacing
from farflung.training.storage.folder import RunFolder


def find(
    folder: RunFolder, team: Team, ids: range, from_step: int | None, note: Callable[[str], None]
) -> Checkpoint | None:
    """None means that the run stopped before it had a whole checkpoint."""
    held = team.transport.share(list(checkpoints_in(folder.checkpoints)))
    steps = sorted({step for steps in held for step in steps}, reverse=True)
    if from_step is not None and from_step not in steps:
        kept = ", ".join(map(str, reversed(steps))) or "none"
        raise BadInputError(f"{folder.path} has no checkpoint of step {from_step}. It has: {kept}.")
    problems: list[str] = []
    for step in steps if from_step is None else [from_step]:
        checkpoint = Checkpoint.at(folder.checkpoints, step)
        lacking = [rank for rank, steps in enumerate(held) if step not in steps]
        if lacking and len(steps) == 1 and from_step is None and all(team.transport.share(folder.holds_a_run())):
            return None  # The run was cut off in its first save.
        problem = f"the host of process {lacking[0]} lacks it" if lacking else _make_usable(checkpoint, team, ids)
        if problem is None:
            for message in problems:
                note(message)
            return checkpoint
        problems.append(f"The checkpoint of step {step} cannot be used: {problem}.")
    if problems:
        raise BadInputError(f"{' '.join(problems)} Restore the files, pick another from_step, or start a new run.")
    return None


def load(checkpoint: Checkpoint, state: RunState, device: torch.device) -> None:
    ids = state.nodes.ids
    with checkpoint.reading_trees(SHARED, device) as read:
        state.import_shared(read(SHARED))
    with safetensors.safe_open(checkpoint.path / WEIGHTS, "pt") as weights:
        state.import_frozen(weights.get_tensor)
    for name in checkpoint.files_for(ids):
        if (span := nodes_in(name)) and name.endswith(".json"):
            with checkpoint.reading_trees(Path(name).stem, device) as read:
                for node in filter(ids.__contains__, span):
                    state.import_node(node, read(f"node/{node}"))


def _make_usable(checkpoint: Checkpoint, team: Team, ids: range) -> str | None:
    """Checks this process's files, and fetches those that another host wrote. Gives the problem, if any."""

    def inspect() -> tuple[str | None, list[str], list[str]]:
        try:
            needed = checkpoint.files_for(ids)
            elsewhere = [name for name in needed if nodes_in(name) and not (checkpoint.path / name).exists()]
            for name in needed:
                if name not in elsewhere:
                    checkpoint.verify(name)
        except DamagedError as error:
            return str(error), [], []
        return None, elsewhere, [checksum for name, checksum in checkpoint.manifest["files"].items() if nodes_in(name)]

    problems, wanted, checksums = zip(*team.transport.share(team.together(inspect)), strict=True)
    if any(problems):
        return str(next(filter(None, problems)))
    if any(theirs != checksums[0] for theirs in checksums):
        return "the hosts' copies come from different runs"
    return _fetch(checkpoint, team, list(wanted)) if any(wanted) else None


def _fetch(checkpoint: Checkpoint, team: Team, wanted: list[list[str]]) -> str | None:
    """Copies files to the processes that want them, which happens when nodes have moved between hosts."""
    mine, rank = {}, team.transport.rank
    for name in {name for names in wanted for name in names}:
        with contextlib.suppress(DamagedError):
            checkpoint.verify(name)
            mine[name] = (checkpoint.path / name).stat().st_size
    offers = team.transport.share(mine)
    for taker, name in ((taker, name) for taker, names in enumerate(wanted) for name in names):
        giver = next((giver for giver, offer in enumerate(offers) if name in offer), None)
        if giver is None:
            return f"{checkpoint.path / name} is missing; if another host wrote it, copy it from there"
        size = offers[giver][name]
        if rank == giver:
            team.transport.swap({taker: torch.from_file(str(checkpoint.path / name), size=size, dtype=torch.uint8)}, {})
        elif rank == taker:
            content = torch.empty(size, dtype=torch.uint8)
            team.transport.swap({}, {giver: content})
            with replacing(checkpoint.path / name) as temporary:
                temporary.write_bytes(content.numpy().data)
    return None
