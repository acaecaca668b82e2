"""The operations that strategies communicate with. Tensors have a leading axis of this process's K nodes."""

import bisect
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from farflung.comm.graph import Graph, mix_rows
from farflung.comm.ledger import Ledger, Purpose
from farflung.comm.packing import swap_packed
from farflung.comm.rounds import Operation, Round, pack, pack_groups
from farflung.comm.transport import Pending, Transport
from farflung.errors import RunFailedError
from farflung.marks import communication
from farflung.threads import Threads, split_evenly

_NUMBERS_PER_BLOCK = 2**18


class Comm:
    """Communication among N nodes, of which this process holds the K in `ids`.

    Every process must make the same calls in the same order. The ledger counts each payload as it is
    handed over here, so a strategy cannot misreport. Where a node's devices each send a part of a payload,
    `total_bytes` adds the parts up.
    """

    def __init__(
        self, num_nodes: int, transport: Transport, threads: Threads, total_bytes: Callable[[int], int] = int
    ) -> None:
        self.ledger, self._total_bytes = Ledger(num_nodes), total_bytes
        self.share_of_work = slice(transport.rank, None, transport.size)
        self._transport, self._threads = transport, threads
        self._members: Sequence[int] | None = None
        self._hold(split_evenly(num_nodes, transport.size))

    @property
    def seconds_waited(self) -> float:
        """How long this process has stood still for messages."""
        return self._transport.seconds_waited

    def _hold(self, held: list[range]) -> None:
        self._held, self.ids, self.num_nodes = held, held[self._transport.rank], held[-1].stop
        self._stops = [ids.stop for ids in held]

    def among(self, nodes: Sequence[int]) -> "Comm":
        """The same operations for only these nodes, which must be sorted and are numbered anew from 0."""
        if len(nodes) == self.num_nodes:
            return self
        fewer = copy.copy(self)
        fewer._members = self._run_ids(nodes)
        stops = [bisect.bisect_left(nodes, stop) for stop in self._stops]
        fewer._hold([range(start, stop) for start, stop in itertools.pairwise([0, *stops])])
        return fewer

    @communication
    def mean(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """[K, ...] -> [...]: the mean over all nodes, weighted by `weights` [K] if given.

        Costs a ring all-reduce: 2(N - 1)/N of a row per node.
        """
        return self.start_mean(rows, weights).wait()

    @communication
    def start_mean(self, rows: Tensor, weights: Tensor | None = None) -> Pending[Tensor]:
        """`mean` in the background. `rows` is read at once and may change afterwards."""
        started = functools.partial(self.ledger.record_start, self._round("ring", self._row_bytes(rows)))
        if weights is None and self._transport.size == 1:
            mean = _mean_of_rows(rows, self._threads)
            return started(lambda: mean)
        if weights is None:
            total = self._transport.start_sum(rows.sum(0))
            return started(lambda: total.wait().div_(self.num_nodes))
        weight = self.start_total([float(weights.sum())])
        total = self._transport.start_sum(torch.tensordot(weights.to(rows), rows, dims=1))
        return started(lambda: total.wait().div_(weight.wait()[0] or 1.0))

    @communication
    def ordered_mean(self, rows: Tensor, weights: Tensor) -> Tensor:
        """`mean` of [K, D] with the same bits in every layout, since each column is summed in node order.

        It costs the same with one node per process. With more, they are not summed before they travel.
        """
        self.ledger.record_round(self._round("ring", self._row_bytes(rows)))
        rank, weight = self._transport.rank, self.start_total([float(weights.sum())])
        mean = rows.new_zeros(rows.shape[1])
        sums = dict(enumerate(mean.tensor_split(len(self._held))))
        ours = sums.pop(rank)
        outgoing = {
            peer: [part]
            for peer, part in enumerate((rows * weights.to(rows)[:, None]).tensor_split(len(self._held), 1))
        }
        incoming = {peer: [rows.new_empty(len(self._held[peer]), len(ours))] for peer in sums}
        own = outgoing.pop(rank)
        swap_packed(self._transport, outgoing, incoming)
        for _, (part,) in sorted((incoming | {rank: own}).items()):
            for row in part:
                ours += row
        swap_packed(self._transport, dict.fromkeys(sums, (ours,)), {peer: [part] for peer, part in sums.items()})
        return mean.div_(weight.wait()[0] or 1.0)

    @communication
    def mean_within_(self, rows: Tensor, groups: Sequence[Sequence[int]]) -> None:
        """Replaces each row of [K, D] by the mean of its group. Costs a ring all-reduce inside each group."""
        self.ledger.record_round(self._round("ring", self._row_bytes(rows), groups))
        rank, ours = self._transport.rank, []
        for group in groups:
            if local := [node - self.ids.start for node in group if node in self.ids]:
                holders = sorted(set(map(self._holder, group)))
                share = rows[local].sum(0).div_(len(group))
                ours.append((local, share, dict(zip(holders, share.tensor_split(len(holders)), strict=True))))
        # Each holder sums one piece of its group's row, and then hands that piece to the others.
        theirs, arriving, summed = defaultdict(list), defaultdict(list), defaultdict(list)
        for _, _, pieces in ours:
            for peer in pieces.keys() - {rank}:
                theirs[peer].append(pieces[peer])
                arriving[peer].append(torch.empty_like(pieces[rank]))
                summed[peer].append(pieces[rank])
        swap_packed(self._transport, theirs, arriving)
        for peer in sorted(arriving):
            torch._foreach_add_(summed[peer], arriving[peer])
        swap_packed(self._transport, summed, theirs)
        for local, mean, _ in ours:
            rows[local] = mean

    def gather(self, rows: Tensor) -> Tensor:
        """[K, ...] -> [N, ...]: every node's row. Costs N - 1 rows per node."""
        return self.gather_all([rows])[0]

    @communication
    def gather_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`gather` of several tensors, of any types, in one message."""
        self.ledger.record_round(self._round("gather", sum(map(self._row_bytes, tensors))))
        everyone = [rows.new_empty(self.num_nodes, *rows.shape[1:]) for rows in tensors]
        parts = {rank: [whole[ids.start : ids.stop] for whole in everyone] for rank, ids in enumerate(self._held)}
        for part, rows in zip(parts.pop(self._transport.rank), tensors, strict=True):
            part.copy_(rows)
        swap_packed(self._transport, dict.fromkeys(parts, tensors), parts)
        return everyone

    @communication
    def gather_in_groups(self, messages: Mapping[int, Tensor], lengths: Sequence[int]) -> list[Tensor]:
        """A gather inside each group of G = len(lengths) consecutive nodes, where all groups send the same.

        `messages` has a vector for each place in a group at which this process has a node, and the result
        has one for every place. Each vector costs G - 1 copies per group.
        """
        size, example = len(lengths), next(iter(messages.values()))
        groups = [range(start, start + size) for start in range(0, self.num_nodes, size)]
        sent = self._round("gather", max(lengths) * example.itemsize, groups)
        self.ledger.record_round(sent._replace(total=len(groups) * (size - 1) * sum(lengths) * example.itemsize))
        result = [messages[place] if place in messages else example.new_empty(n) for place, n in enumerate(lengths)]
        outgoing, incoming = defaultdict(list), defaultdict(list)
        for peer, ids in enumerate(self._held):
            for place in sorted({*range(size)} - {node % size for node in ids[:size]}):
                sender = ids.start - ids.start % size + place
                if sender in self.ids:
                    outgoing[peer].append(result[place])
                elif peer == self._transport.rank:
                    incoming[self._holder(sender)].append(result[place])
        swap_packed(self._transport, outgoing, incoming)
        return result

    @communication
    def all_to_all(self, pieces: Tensor) -> Tensor:
        """[K, N, ...] -> [K, N, ...]: node j gets piece j of every node. Costs N - 1 pieces per node."""
        self.ledger.record_round(self._round("gather", self._row_bytes(pieces) // self.num_nodes))
        received = torch.empty_like(pieces)
        lengths = [len(ids) for ids in self._held]
        outgoing = {rank: [part.transpose(0, 1)] for rank, part in enumerate(pieces.split(lengths, 1))}
        incoming = {rank: [part] for rank, part in enumerate(received.split(lengths, 1))}
        incoming.pop(self._transport.rank)[0].copy_(outgoing.pop(self._transport.rank)[0])
        swap_packed(self._transport, outgoing, incoming)
        return received

    @communication
    def exchange(self, rows: Tensor, graph: Graph) -> Tensor:
        """[K, ...] -> [E, ...]: the sender's row, for each edge of `graph.into(ids)`. Costs a row per edge."""
        foreign, positions = self._fetch(rows, graph)
        return torch.cat([rows, foreign])[positions]

    @communication
    def mix_(self, rows: Tensor, graph: Graph) -> None:
        """Replaces each row x_i of [K, D] by x_i + Σ_j w_ij (x_j - x_i). Costs a row per edge."""
        foreign, positions = self._fetch(rows, graph)
        mix_rows(rows, foreign, positions, graph.into(self.ids), self.ids, self._threads)

    def catch_up(self, nodes: int, shared_state: Iterable[Tensor]) -> None:
        """Counts the download of shared state by nodes that return from a simulated outage."""
        payload = self._total_bytes(sum(tensor.nbytes for tensor in shared_state))
        self.ledger.record_round(Round("download", payload, nodes * payload))

    def start_total(self, numbers: Sequence[float], purpose: Purpose = "control") -> Pending[list[float]]:
        """Sums of counts, flags or metrics over the processes. Counted apart from the training traffic."""
        self.ledger.record_ring(purpose, 8 * len(numbers))
        total = self._transport.start_sum(torch.tensor(numbers, dtype=torch.float64), control=True)
        return Pending(lambda: total.wait().tolist())

    def total(self, tensor: Tensor, purpose: Purpose = "evaluation") -> Tensor:
        """The sum of each process's `tensor`, which it may overwrite. Counted apart."""
        self.ledger.record_ring(purpose, self._total_bytes(tensor.nbytes))
        return self._transport.start_sum(tensor).wait()

    def exact_mean(self, rows: Sequence[Tensor], purpose: Purpose = "evaluation") -> Tensor:
        """`mean` for looking at the nodes, counted apart. Where they all agree, it has no rounding error."""
        origin = self.first(rows[0], purpose)
        total = torch.zeros_like(origin, dtype=torch.promote_types(origin.dtype, torch.float32))
        for row in rows:
            total += torch.where(row == origin, 0, row - origin)  # Equal infinities, as in a mask, stay.
        return origin.add_(self.total(total, purpose).div_(self.num_nodes))

    def first(self, tensor: Tensor, purpose: Purpose = "evaluation") -> Tensor:
        """A copy of the first process's `tensor`, counted apart."""
        self.ledger.record(purpose, (self.num_nodes - 1) * self._total_bytes(tensor.nbytes))
        result = tensor.detach().clone()
        self._transport.broadcast(result)
        return result

    def _fetch(self, rows: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        """The rows of neighbours in other processes, each once, and where each edge's sender is in [rows; those]."""
        payload, edges = self._row_bytes(rows), graph.pattern
        if self._members is not None:
            edges = pack(self._run_ids(graph.senders.tolist()), self._run_ids(graph.receivers.tolist()))
        self.ledger.record_round(Round("exchange", payload, len(graph.senders) * payload, edges))
        start, senders = self.ids.start, graph.into(self.ids).senders
        local = (senders >= start) & (senders < self.ids.stop)
        wanted = senders[~local].unique()
        foreign = rows.new_empty(len(wanted), *rows.shape[1:])
        incoming, outgoing = defaultdict(list), defaultdict(list)
        for node, row in zip(wanted.tolist(), foreign, strict=True):
            incoming[self._holder(node)].append(row)
        if self._transport.size > 1:
            for peer, node in sorted({(self._holder(to), node) for node, to in graph.leaving(self.ids)}):
                outgoing[peer].append(rows[node - start])
        swap_packed(self._transport, outgoing, incoming)
        return foreign, torch.where(local, senders - start, len(rows) + torch.searchsorted(wanted, senders))

    def _round(self, operation: Operation, payload: int, groups: Sequence[Sequence[int]] | None = None) -> Round:
        """A ring all-reduce or a gather, among all nodes or inside each group."""
        everyone = groups is None and self._members is None
        groups = [range(self.num_nodes)] if groups is None else groups
        copies = sum((len(group) - 1) * (2 if operation == "ring" else len(group)) for group in groups if group)
        return Round(
            operation, payload, copies * payload, None if everyone else pack_groups([*map(self._run_ids, groups)])
        )

    def _run_ids(self, nodes: Sequence[int]) -> Sequence[int]:
        return nodes if self._members is None else [self._members[node] for node in nodes]

    def _holder(self, node: int) -> int:
        return bisect.bisect_right(self._stops, node)

    def _row_bytes(self, rows: Tensor) -> int:
        if rows.shape[:1] != (len(self.ids),):
            raise RunFailedError(
                f"The strategy sent a tensor of shape {list(rows.shape)}. "
                f"Its first axis must hold one row for each of this process's {len(self.ids)} nodes."
            )
        return self._total_bytes(rows.shape[1:].numel() * rows.itemsize)


def _mean_of_rows(rows: Tensor, threads: Threads) -> Tensor:
    """Taken relative to the first row, so that rows which agree have exactly themselves as their mean."""
    flat = rows.reshape(len(rows), -1)
    mean = flat[0].clone()
    width = max(256, _NUMBERS_PER_BLOCK // len(rows)) if rows.is_cpu and rows.numel() else None
    threads.map(lambda part: mean[part].add_((flat[:, part] - flat[0, part]).mean(0)), threads.slices(len(mean), width))
    return mean.view(rows.shape[1:])
