"""Takes a run folder for one run, on hosts that may or may not share a disk."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from farflung.errors import BadInputError
from farflung.training.processes.team import Team
from farflung.training.storage.files import write_text
from farflung.training.storage.folder import RunFolder

_LOCK, _KEEPER, _LAUNCH = ".lock", ".keeper", ".torchrun"


@dataclasses.dataclass(frozen=True)
class Claim:
    """What `claim` found.

    Attributes:
        continuing: some host's folder holds a run, and this one goes on with it.
        restarted: an earlier attempt of the same torchrun has signed the folder.
    """

    folder: RunFolder | None = None
    continuing: bool = False
    restarted: bool = False

    def sign(self, team: Team) -> None:
        """Lets later attempts of this torchrun take the folder as it then stands."""
        if self.folder and team.launch:
            attempt = team.transport.share(team.launch.attempt)[0]
            if self.folder.keeper and team.launch.agent:
                write_text(self.folder.path / _LAUNCH, f"{team.launch.agent} {attempt}")


@contextlib.contextmanager
def claim(path: Path, team: Team, resume: bool) -> Iterator[Claim]:
    """Holds the folder until the context ends.

    Whoever gets a folder's lock is its keeper, and leaves a token there. By that token the other processes
    tell a teammate from a second run. The system frees the lock when its process ends, however it ends.
    """
    folder, lock, token = RunFolder(path), filelock.FileLock(path / _LOCK), secrets.token_hex(8)

    def try_lock() -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return
        except OSError as error:
            raise BadInputError(f"Cannot use {path} as the run folder: {error.strerror}. Choose another out.") from None
        folder.keeper = True
        if team.transport.size > 1:
            write_text(path / _KEEPER, token)

    def check_keeper(tokens: list[str]) -> None:
        if team.transport.size > 1:  # Some shared disks lock for one host only. Then the last token wins.
            folder.keeper = _read(path / _KEEPER) == token
        if not folder.keeper and _read(path / _KEEPER) not in tokens:
            raise BadInputError(f"Another run is writing to {path}. Wait for it to end, or choose another out.")

    def check_contents(restarted: bool) -> None:
        if folder.holds_a_run() and not (resume or restarted):
            raise BadInputError(
                f"{path} already holds a run. Choose another out, or continue that run: farflung resume {path}"
            )

    try:
        team.together(try_lock)
        tokens = team.transport.share(token)
        team.together(lambda: check_keeper(tokens))
        restarted = _is_restart(path, team)
        team.together(lambda: check_contents(restarted))
        yield Claim(folder, any(team.transport.share(folder.holds_a_run())), restarted)
    finally:
        if folder.keeper:
            with contextlib.suppress(OSError):
                (path / _KEEPER).unlink()
        lock.release()


def _is_restart(path: Path, team: Team) -> bool:
    """Whether the same torchrun used this folder in an earlier attempt. Any other run's folder stays refused."""
    if team.launch is None:
        return False
    agent, _, attempt = _read(path / _LAUNCH).rpartition(" ")
    agents, attempts = zip(*team.transport.share([team.launch.agent, team.launch.attempt]), strict=True)
    return any(team.transport.share(agent in agents and attempt not in attempts))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
