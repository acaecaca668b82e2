"""Small problems, and a plain training loop that shares no code with farflung."""

import contextlib
import copy
import json
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import farflung

FEATURES, CLASSES = 6, 3


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build().double()


def perceptron():
    return seeded(lambda: nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, CLASSES)))


class Scaled(nn.Module):
    """A perceptron behind a scalar, which shifts every later tensor in a row."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.body = perceptron()
        self.to(self.body[0].weight.dtype)

    def forward(self, inputs):
        return self.scale * self.body(inputs)


def misaligned(model):
    """The names of the parameters that do not start on 16 bytes."""
    return [name for name, each in model.named_parameters() if each.data_ptr() % 16]


def points(count, seed=0, shape=(FEATURES,)):
    inputs = torch.randn(count, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.flatten(1)[:, :CLASSES].argmax(1))


def numbered(count, first=0):
    """Samples whose every feature is their own number."""
    numbers = torch.arange(first, first + count)
    return TensorDataset(numbers[:, None].repeat(1, FEATURES).double(), numbers % CLASSES)


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def train(model, train_data, val_data=None, **options):
    defaults = {"num_nodes": 4, "batch_size": 4, "schedule": "constant", "device": "cpu", "progress": False}
    length = {} if "epochs" in options else {"max_steps": 6}
    return farflung.train(model, train_data, val_data, **defaults | length | options)


def train_nodes(model, shards, **options):
    """Gives each node its shard in order. Returns the result and each node's last weights."""
    states = []

    def keep(info):
        states[:] = map(info.weights, range(len(shards)))

    result = train(model, lambda node, _: shards[node], num_nodes=len(shards), shuffle=False, callback=keep, **options)
    return result, states


def plain_nodes(model, shards, optimizer, *, h=None, outer=None, loss=cross_entropy, steps=6, schedule=lambda _: 1):
    """Each node's last weights, from separate modules and optimizers on batches of 4.

    Gradients are averaged if `h` is None. Otherwise weights are, every `h` steps, through `outer` if given.
    """
    models, anchor = [copy.deepcopy(model) for _ in shards], copy.deepcopy(model)
    optimizers = [optimizer(each) for each in models]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, schedule) for each in optimizers]
    outer = outer(anchor.parameters()) if outer else torch.optim.SGD(anchor.parameters(), lr=1)
    tensors = list(zip(*(each.parameters() for each in models), strict=True))
    for done in range(steps):
        for each, shard in zip(models, shards, strict=True):
            each.zero_grad()
            loss(each, shard[4 * done : 4 * done + 4]).backward()
        for copies in tensors if h is None else []:
            if grads := [tensor.grad for tensor in copies if tensor.grad is not None]:
                for tensor in copies:
                    tensor.grad = sum(grads) / len(copies)
        for each in [*optimizers, *schedulers]:
            each.step()
        if h and (done + 1) % h == 0:
            for shared, copies in zip(anchor.parameters(), tensors, strict=True):
                shared.grad = (shared - sum(copies) / len(copies)).detach()
            outer.step()
            for each in models:
                for tensor, shared in zip(each.parameters(), anchor.parameters(), strict=True):
                    tensor.data.copy_(shared)
    return [each.state_dict() for each in models]


def on_all(optimizer):
    """`plain_nodes` gives its optimizer function the module, so that it can make groups."""
    return lambda model: optimizer(model.parameters())


def shards_of(nodes=4, shape=(FEATURES,)):
    """Six batches of 4 for each node."""
    return [points(24, seed=node, shape=shape) for node in range(nodes)]


@contextlib.contextmanager
def batched_as_on_a_gpu():
    """Inside it, runs on the CPU take the executor that a GPU takes, with three nodes in each call."""
    paths = frozenset({"batched", "channels_last", "pools_first"})

    def allowed_paths(options, device):
        return paths if options.fast_paths else frozenset()

    with (
        mock.patch("farflung.training.engines.allowed_paths", allowed_paths),
        mock.patch("farflung.engine.engine.group_on_a_device", return_value=3),
    ):
        yield


EXECUTORS = {"traced": contextlib.nullcontext, "batched": batched_as_on_a_gpu}


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def read_summary(folder):
    return json.loads((folder / "summary.json").read_text())


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
