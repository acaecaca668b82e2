"""Gossip: each node mixes with its neighbours only."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from farflung._util.validation import checked
from farflung.strategies.core import Context, Stage, Strategy
from farflung.strategies.parts import topologies
from farflung.strategies.parts.topologies import Weights


class GossipStrategy(Strategy):
    """The options that gossip strategies share.

    Args:
        topology: ring, torus, complete, star, exponential, random-matchings, social15, a networkx graph,
            a list of pairs, or the path of an edge list.
        weights: metropolis, or uniform over a node and its neighbours.
    """

    survives_outages = True

    topology: Any = "ring"
    weights: Weights = "metropolis"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "topology", topologies.read_topology(self.topology))


class Mix(Stage):
    """θ_i ← Σ_j W_ij θ_j. The weight of a neighbour that is absent stays with the node itself."""

    elementwise = True
    needs_all_nodes = True

    def __init__(self, topology: Any = "ring", weights: Weights = "metropolis") -> None:
        self.topology = topologies.read_topology(topology)
        self.weights = checked("weights", weights, Weights)

    def start(self, ctx: Context) -> None:
        if self.topology == topologies.MATCHINGS:
            self.graph = None
            ctx.findings["spectral_gap"] = topologies.matching_gap(ctx.num_nodes)
        else:
            self.graph = topologies.make_graph(self.topology, self.weights, ctx.num_nodes)
            ctx.findings["spectral_gap"] = topologies.spectral_gap(self.graph, ctx.num_nodes)

    def traffic_key(self, ctx: Context) -> Hashable:
        return None if self.graph is None or ctx.plan.outages else ()

    def __call__(self, ctx: Context) -> None:
        self.mix_(ctx, ctx.params, ctx.step)

    def mix_(self, ctx: Context, rows: Tensor, round_number: int) -> None:
        graph = self.graph or topologies.random_matching(ctx.num_nodes, ctx.generator("matching", round_number))
        if len(present := ctx.present(round_number)) < ctx.num_nodes:
            graph = graph.without(sorted({*range(ctx.num_nodes)} - {*present}))
        ctx.comm.mix_(rows, graph)
