"""A strategy as a user would write it, whose stages declare no more than they must."""

import torch

import farflung
from farflung.strategies import Every, Stage, Step, Sync


class SharedGradient(Sync):
    """In each round, the members step with the mean of their gradients."""

    elementwise = True

    def prepare(self, ctx, fragment, members):
        here = ctx.rows_of(members)
        return here, ctx.comm.among(members).mean(ctx.grads[here])

    def commit(self, ctx, prepared):
        here, mean = prepared
        ctx.grads[here] = mean


class Elastic(Sync):
    """Pulls the members halfway to a centre, which follows their mean. `error` is no codec's, so a joiner gets it."""

    elementwise = True

    def start(self, ctx):
        self.shared.centre = ctx.params[0].clone()
        self.per_node.error = torch.zeros_like(ctx.params)

    def prepare(self, ctx, fragment, members):
        here = ctx.rows_of(members)
        return here, ctx.comm.among(members).mean(ctx.params[here] + self.per_node.error[here])

    def commit(self, ctx, prepared):
        here, mean = prepared
        self.shared.centre.lerp_(mean, 0.9)
        self.per_node.error[here] = 0.1 * (ctx.params[here] - mean)
        ctx.params[here] = ctx.params[here].lerp(self.shared.centre, 0.5)


class HalveGradients(Stage):
    elementwise = True

    def __call__(self, ctx):
        ctx.grads.mul_(0.5)


class TwoSyncs(farflung.Strategy):
    """Its second round of a step depends on the first, and a local stage between them needs the gradients."""

    def stages(self):
        return [SharedGradient(Every(3)), HalveGradients(), Step(), Elastic(Every(3))]


class EveryOperation(Stage):
    """Communicates as if all nodes were always there, and changes its state between its messages."""

    def start(self, ctx):
        self.shared.centre = ctx.params[0].clone()
        self.shared.median = None

    def __call__(self, ctx):
        comm = ctx.comm
        if self.shared.median:
            self.shared.centre.lerp_(self.shared.median.wait(), 0.5)
        self.shared.median = comm.start_gather_all([ctx.params], lambda rows: rows[0].median(0).values)
        ctx.params.lerp_(self.shared.centre, 0.1)
        comm.mean_within_(ctx.params, [[0, 3], [1, 2]])
        rows = [row for row, node in enumerate(ctx.node_ids) if node != 1]
        ctx.params.lerp_(comm.among([0, 2, 3]).mean(ctx.params[rows]), 0.1)


class WithoutSyncs(farflung.Strategy):
    def stages(self):
        return [Step(), EveryOperation()]
