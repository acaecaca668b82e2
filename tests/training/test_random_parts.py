"""Optimizers and codecs that draw from the global generators get a stream for each node and step."""

from functools import partial

import pytest
import torch
from helpers import assert_same, cross_entropy, perceptron, points, train, train_nodes

import farflung
from farflung.strategies import Codec


class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        super().step()
        for tensor in self.param_groups[0]["params"]:
            tensor.data.add_(torch.randn_like(tensor), alpha=0.01)


class Dither(Codec):
    def encode(self, values):
        if not values.any():
            return [values.float()]
        return [(values + torch.rand_like(values) / 100).float()]

    def decode(self, message, shape):
        return message[0]


class DitherPieces(Dither):
    piecewise = True


NOISY = partial(Langevin, lr=0.1)
CASES = {
    "ddp": {"optimizer": NOISY, "strategy": "ddp"},
    "inner and outer": {"optimizer": NOISY, "strategy": farflung.DiLoCo(h=2, outer_optimizer=NOISY)},
    "by tensor": {"strategy": farflung.DiLoCo(h=2, compress=Dither(), delay=1)},
    "by piece": {"strategy": farflung.DiLoCo(h=2, compress=DitherPieces(), fragments=2)},
    "sampled": {"optimizer": NOISY, "strategy": farflung.FedAvg(h=2, participation=0.5, compress=Dither())},
    "asynchronous": {"optimizer": NOISY, "strategy": farflung.FedBuff(h=2, compress=Dither())},
}


def weights(**options):
    return train(perceptron(), points(32), **{"max_steps": 9} | options).model.state_dict()


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_resume_draws_the_same(options, tmp_path):
    weights(**options, max_steps=3, out=tmp_path)
    assert_same(weights(**options, out=tmp_path, resume=True), weights(**options), 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_another_layout_draws_the_same(options):
    assert_same(weights(**options, processes=2), weights(**options, processes=1))


def test_each_node_step_and_seed_has_its_own_noise():
    def noise(**options):
        still = partial(Langevin, lr=0.0)
        states = train_nodes(perceptron(), [points(4)] * 2, optimizer=still, strategy=farflung.FedAvg(h=9), **options)
        return [state["0.bias"] - perceptron()[0].bias for state in states[1]]

    first, other_node = noise(max_steps=1)
    second = noise(max_steps=2)[0] - first
    for other in (other_node, second, noise(max_steps=1, seed=1)[0]):
        assert not torch.allclose(first, other)


def test_each_message_has_its_own_noise():
    drawn = []

    class Watched(Dither):
        def encode(self, values):
            drawn.append(torch.rand(()).item())
            return super().encode(values)

    weights(strategy=farflung.DiLoCo(h=2, compress=Watched()), max_steps=2)
    one_round = len(set(drawn))
    weights(strategy=farflung.DiLoCo(h=2, compress=Watched()), max_steps=4)
    assert len(set(drawn)) == one_round + 4 * (4 + 1)  # Four tensors, from four nodes and as their mean.


def test_in_your_own_loop_it_leaves_your_random_numbers_alone():
    def trained(seed):
        model = perceptron()
        optimizer = farflung.wrap(model, NOISY(model.parameters()), "ddp")
        with torch.random.fork_rng(devices=[]):
            before = torch.manual_seed(seed).get_state()
            cross_entropy(model, points(4).tensors).backward()
            optimizer.step()
            assert torch.equal(torch.get_rng_state(), before)
        return model.state_dict()

    assert_same(trained(0), trained(1), 0)
