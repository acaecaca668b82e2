"""The transport between an attempt's members. Each call has finished when it returns, so that all can vote on it."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from farflung.comm.live.links import Links
from farflung.comm.live.messages import Seat
from farflung.comm.transport import Pending, Transport, Value, bytes_of, finished, swap_packed
from farflung.errors import PeerLostError

_MOST_SHARED_BYTES = 1 << 20
_SMALL = 4096  # Up to so many bytes, a second round trip costs more than sending everything to everyone.


class Group(Transport):
    """A lost peer raises a `PeerLostError`, unless the group is to `carry_on`.

    The processes of one host also talk to each other between its calls, so none of them can stop alone. They carry on
    with zeros for what they did not get, and compare their `failure` at the end.
    """

    name = "live"

    def __init__(self, links: Links, members: Sequence[Seat], own: Seat, carry_on: bool) -> None:
        self.rank = members.index(own)
        self.size = len(members)
        self.failure: str | None = None
        self._links = links
        self._carries_on = carry_on
        self._peers = {rank: links[seat] for rank, seat in enumerate(members) if seat != own}

    def start_sum(self, tensor: Tensor, control: bool = False) -> Pending[Tensor]:
        """Each host sums one piece in order of rank, and hands it to the others. So all get the same bits."""
        flat = tensor.flatten()
        whole = self.size == 2 or tensor.nbytes <= _SMALL
        pieces = [flat] * self.size if whole else flat.tensor_split(self.size)
        parts = {rank: torch.empty_like(pieces[self.rank]) for rank in self._peers}
        swap_packed(self, {rank: [pieces[rank]] for rank in parts}, {rank: [part] for rank, part in parts.items()})
        total, *others = (part for _, part in sorted((parts | {self.rank: pieces[self.rank]}).items()))
        for part in others:
            total += part
        pieces[self.rank].copy_(total)
        if not whole:
            swap_packed(self, dict.fromkeys(parts, (total,)), {rank: [pieces[rank]] for rank in parts})
        return finished(flat.view(tensor.shape))

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.rank == source:
            swap_packed(self, dict.fromkeys(self._peers, (tensor,)), {})
        else:
            swap_packed(self, {}, {source: [tensor.detach()]})

    def in_background(self, work: Callable[[Transport], Value]) -> Pending[Value]:
        return finished(work(self))

    def swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        if not self.failure:
            with self._noting_failure():
                self._swap(outgoing, incoming)
        if self.failure:
            for tensor in incoming.values():
                tensor.zero_()

    def share(self, value: Any) -> list[Any]:
        theirs = {}
        if not self.failure:
            with self._noting_failure():
                for link in self._peers.values():
                    link.send(memoryview(json.dumps(value).encode()))
                theirs = {rank: json.loads(link.receive(_MOST_SHARED_BYTES)) for rank, link in self._peers.items()}
        return [theirs.get(rank, value) for rank in range(self.size)]

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except PeerLostError as error:
            if not self._carries_on:
                raise
            self.failure = str(error)
            self._links.close()

    def _swap(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        copies = {id(tensor): tensor for tensor in outgoing.values()}
        copies = {key: tensor.to("cpu", copy=True) for key, tensor in copies.items()}  # They leave in the background.
        for rank, tensor in outgoing.items():
            self._peers[rank].send(buffer_of(copies[id(tensor)]))
        arriving = {
            rank: tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
            for rank, tensor in incoming.items()
        }
        with ThreadPoolExecutor(max(1, len(arriving)), "farflung-receive") as pool:
            jobs = [pool.submit(self._peers[rank].receive_into, buffer_of(tensor)) for rank, tensor in arriving.items()]
            try:
                for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
                    job.result()
            except BaseException:
                self._links.close()  # That ends the other receives, here and on the peers.
                raise
        for rank, tensor in incoming.items():
            tensor.copy_(arriving[rank])


def buffer_of(tensor: Tensor) -> memoryview:
    return bytes_of(tensor).numpy().data
