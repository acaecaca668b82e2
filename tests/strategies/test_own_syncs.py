"""What a user's own stages get from being a `Sync`, and are told if they are none."""

import pytest
import torch
from helpers import assert_same, perceptron, points, train
from own_syncs import TwoSyncs

import farflung
from farflung.strategies import Every, Step, Sync


def test_a_node_in_an_outage_is_left_out_of_a_users_sync():
    def weights_by_step(**options):
        seen = []
        options |= {"strategy": TwoSyncs(), "max_steps": 3, "callback": lambda info: seen.append(info.weights(2))}
        return train(perceptron(), points(40), **options), seen

    class Alone(farflung.Strategy):
        def stages(self):
            return TwoSyncs().stages()[1:3]

    alone = []
    train(perceptron(), points(40), strategy=Alone(), max_steps=3, callback=lambda info: alone.append(info.weights(2)))
    whole, with_node_2 = weights_by_step()
    partial, without_node_2 = weights_by_step(outages={2: [1]})
    assert_same(without_node_2, alone, 0)
    assert not any(map(torch.equal, with_node_2[-1].values(), alone[-1].values()))
    assert partial.summary["bytes_sent_per_node"] == pytest.approx(whole.summary["bytes_sent_per_node"] * 2 / 3)


def test_a_stage_that_communicates_outside_a_round_is_named():
    def average(ctx):
        ctx.params = ctx.comm.mean(ctx.params)

    class Undeclared(farflung.Strategy):
        def stages(self):
            return [Step(), average]

    train(perceptron(), points(40), strategy=Undeclared(), max_steps=2)
    with pytest.raises(farflung.BadInputError, match="The stage average communicates outside a round"):
        train(perceptron(), points(40), strategy=Undeclared(), max_steps=2, outage_probability=0.1)


class Everyone(Sync):
    def prepare(self, ctx, fragment, members):
        return ctx.comm.mean(ctx.params)

    def commit(self, ctx, prepared):
        ctx.params = prepared


class Forgetful(Everyone):
    def prepare(self, ctx, fragment, members):
        self.mean = ctx.comm.among(members).mean(ctx.params[ctx.rows_of(members)])


@pytest.mark.parametrize(
    ("sync", "message"),
    [(Everyone, "node 2, which is no member of this round"), (Forgetful, "Forgetful.prepare gave None")],
)
def test_a_sync_that_would_give_a_wrong_result_stops_the_run(sync, message):
    class Mistaken(farflung.Strategy):
        def stages(self):
            return [Step(), sync(Every(2))]

    with pytest.raises(farflung.BadInputError, match=message):
        train(perceptron(), points(40), strategy=Mistaken(), max_steps=2, outages={2: [1]})
