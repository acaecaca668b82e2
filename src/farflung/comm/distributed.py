"""The `torch.distributed` back end: gloo on CPUs, NCCL between GPUs."""

import contextlib
import copy
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from farflung.comm.packing import bytes_of
from farflung.comm.transport import Pending, Transport
from farflung.errors import PeerLostError


def join_local(rendezvous: Path, rank: int, size: int, timeout: float) -> None:
    """Meets the other processes of this machine through a file, so that no port is opened for it."""
    with naming_lost_peers(timeout):
        store = dist.FileStore(str(rendezvous), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))


class DistributedTransport(Transport):
    """Process groups of its own, so that it disturbs no other user of `torch.distributed`."""

    def __init__(self, timeout: float) -> None:
        """Opens the control channel, over which the processes can agree on what to pass to `open`."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout
        self._ranks: Sequence[int] = range(self.size)
        self._control = self._new_group("gloo")
        self._groups = [self._control]

    def open(self, backend: str, device: torch.device) -> None:
        # NCCL is of use only if every host can use it.
        self.name = backend = "nccl" if set(self.share(backend)) == {"nccl"} else "gloo"
        self._wire_device = device if backend == "nccl" else torch.device("cpu")
        self._data = self._new_group(backend)
        self._groups.append(self._data)
        self._greet()

    def divide(self, groups: Sequence[Sequence[int]]) -> Transport:
        if len(groups[0]) == 1:
            return Transport()
        part = copy.copy(self)
        for ranks in groups:  # torch wants every process to take part in making each group.
            channels = self._new_group("gloo", ranks), self._new_group(self.name, ranks)
            if self.rank in ranks:
                part._control, part._data = channels
                part.rank, part.size, part._ranks = ranks.index(self.rank), len(ranks), ranks
                self._groups += channels
        part._greet()
        return part

    def _greet(self) -> None:
        """NCCL wants every rank in a group's first call, which a later swap would not ensure."""
        self.start_sum(torch.zeros(1, device=self._wire_device)).wait()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        with naming_lost_peers(self._timeout):
            yield
        self.seconds_waited += time.perf_counter() - began

    def _new_group(self, backend: str, ranks: Sequence[int] | None = None) -> Any:
        with naming_lost_peers(self._timeout):
            return dist.new_group(ranks and list(ranks), backend=backend, timeout=timedelta(seconds=self._timeout))

    def close(self) -> None:
        self.share(None)  # Nobody hangs up while a peer is still reading.
        for group in reversed(self._groups):
            dist.destroy_process_group(group)

    def start_sum(self, tensor: Tensor, control: bool = False) -> Pending[Tensor]:
        wire = tensor.to("cpu" if control else self._wire_device).contiguous()
        with naming_lost_peers(self._timeout):
            work: Any = dist.all_reduce(wire, group=self._control if control else self._data, async_op=True)

        def finish() -> Tensor:
            with self._waiting():
                work.wait()
            return wire.to(tensor.device)

        return Pending(finish)

    def broadcast(self, tensor: Tensor) -> None:
        wire = tensor.detach().to(self._wire_device).contiguous()
        with self._waiting():
            dist.broadcast(bytes_of(wire), self._ranks[0], group=self._data)
        tensor.detach().copy_(wire)

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        arriving = {peer: tensor.to(self._wire_device) for peer, tensor in incoming.items()}
        leaving = {peer: tensor.to(self._wire_device).contiguous() for peer, tensor in outgoing.items()}
        # NCCL has no tags, so the order is fixed. Receives come first: gloo tells the sender when one is ready, and
        # behind this process's own data that word would leave the link idle in one direction.
        operations = [
            dist.P2POp(operation, bytes_of(tensors[peer]), self._ranks[peer], self._data)
            for operation, tensors in ((dist.irecv, arriving), (dist.isend, leaving))
            for peer in sorted(tensors)
        ]
        if operations:
            with self._waiting():
                for work in dist.batch_isend_irecv(operations):
                    work.wait()
        for peer, tensor in incoming.items():
            tensor.copy_(arriving[peer])

    def share(self, value: Any) -> list[Any]:
        # JSON and not torch's object collectives, which would unpickle what a peer sends.
        text = json.dumps(value).encode()
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        with naming_lost_peers(self._timeout):
            dist.all_gather(lengths, torch.tensor([len(text)]), group=self._control)
            mine = torch.frombuffer(bytearray(text.ljust(int(max(lengths)))), dtype=torch.uint8)
            texts = [torch.empty_like(mine) for _ in range(self.size)]
            dist.all_gather(texts, mine, group=self._control)
        return [json.loads(text.numpy().tobytes()) for text in texts]


@contextlib.contextmanager
def naming_lost_peers(timeout: float) -> Iterator[None]:
    try:
        yield
    except PeerLostError:
        raise
    except RuntimeError as error:
        detail = re.sub(r"^\[.*?\]\s*", "", str(error)).split("\n")[0].split(". ")[0]
        if re.search("timed? ?out", detail, re.IGNORECASE):
            cause = f"A peer was silent for {timeout:g} s. Check the hosts and their link, or raise the timeout"
        else:
            cause = "The connection to a peer was lost. See that peer's output for the cause"
        raise PeerLostError(f"{cause} ({detail}).") from error
