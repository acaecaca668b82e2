"""Nodes as the rows of one matrix, so that a strategy's rule can be written out in a few lines."""

import functools
import itertools

import torch
from helpers import cross_entropy, perceptron, points, train
from torch.nn.utils import parameters_to_vector, vector_to_parameters

LR, STEPS = 0.1, 12
PAPER = {"outer_lr": 0.7, "outer_momentum": 0.9}
SGD = functools.partial(torch.optim.SGD, lr=LR)


def shard(node, length=4 * STEPS):
    return points(length, seed=node)


def first_weights():
    return parameters_to_vector(perceptron().parameters()).detach()


def spans():
    ends = [0, *itertools.accumulate(tensor.numel() for tensor in perceptron().parameters())]
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def gradients(rows, step):
    """[N, D]: each node's gradient at its row, on its batch for this step."""
    model, found = perceptron(), []
    for node, row in enumerate(rows):
        vector_to_parameters(row.clone(), model.parameters())
        loss = cross_entropy(model, shard(node)[4 * step - 4 : 4 * step])
        found.append(parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()))))
    return torch.stack(found)


def local_sgd(communicate, nodes=4, steps=STEPS):
    """[steps, N, D]: the weights after each step, which ends with `communicate(rows, step)` in place."""
    rows, history = first_weights().repeat(nodes, 1), []
    for step in range(1, steps + 1):
        rows -= LR * gradients(rows, step)
        communicate(rows, step)
        history.append(rows.clone())
    return torch.stack(history)


def trained(strategy, nodes=4, steps=STEPS, **options):
    """The same from farflung, and the run's summary."""
    history = []

    def keep(info):
        history.append(torch.stack([parameters_to_vector(info.weights(node).values()) for node in range(nodes)]))

    options = {
        "train_data": lambda node, _: shard(node),
        **({} if strategy.own_update else {"optimizer": SGD}),
    } | options
    result = train(
        perceptron(), strategy=strategy, num_nodes=nodes, max_steps=steps, shuffle=False, callback=keep, **options
    )
    return torch.stack(history), result.summary


class Nesterov:
    """DiLoCo's outer step with the settings in PAPER."""

    def __init__(self):
        self.anchor, self.momentum = first_weights(), torch.zeros_like(first_weights())

    def step(self, delta, where=slice(None)):
        self.momentum[where] = 0.9 * self.momentum[where] + delta
        self.anchor[where] -= 0.7 * (delta + 0.9 * self.momentum[where])
