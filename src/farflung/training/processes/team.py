"""The processes of one run, as one of them sees it."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch

from farflung.comm.torchrun import Launch
from farflung.comm.transport import Transport
from farflung.errors import BadInputError, FarflungError, PeerLostError, RunFailedError

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Team:
    transport: Transport
    device: torch.device
    cores: int
    launch: Launch | None = None

    def together(self, action: Callable[[], Result]) -> Result:
        return together(self.transport, action)


def together(transport: Transport, action: Callable[[], Result]) -> Result:
    """Runs `action` in every process. If it fails in one, all of them raise that error."""
    try:
        result = action()
    except PeerLostError:
        raise
    except FarflungError as error:
        transport.share([isinstance(error, BadInputError), str(error)])
        raise
    for rank, failure in enumerate(transport.share(None)):
        if failure is not None:
            bad_input, message = failure
            raise (BadInputError if bad_input else RunFailedError)(f"{message} (From process {rank}.)")
    return result


def by_the_first(transport: Transport, action: Callable[[], Result]) -> Result | None:
    """Runs `action` in the process of rank 0 only. If it fails, all of them raise that error."""
    return together(transport, lambda: action() if transport.rank == 0 else None)
