"""Random models with the odd habits of real ones, and their comparison with a hand-written loop in float64."""

import contextlib
import random
import types
import warnings
from functools import partial

import torch
from helpers import CLASSES, EXECUTORS, seeded, shards_of, train
from python_state import STATES
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import farflung
from farflung._util.randomness import seed_globals
from farflung._util.threads import operation_threads

WIDTH, CHANNELS, SIDE, STEPS, H = 8, 4, 4, 6, 4
TOLERANCE = 1e-9
WAYS = [(1, "traced"), (2, "traced"), (2, "batched")]  # Threads, and the executor.


class Apply(nn.Module):
    """Runs `function(self, inputs)`, and holds whatever that needs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, inputs):
        return self.function(self, inputs)


class Tally:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return 1 + 1 / self.calls


def linear():
    return nn.Linear(WIDTH, WIDTH)


def conv(**options):
    return nn.Conv2d(CHANNELS, CHANNELS, 3, **{"padding": 1} | options)


def plain(function):
    return lambda: Apply(lambda _, x: function(x))


def around(layer, function, **makers):
    return lambda: Apply(function, layer=layer(), **{name: make() for name, make in makers.items()})


def changed(layer, change):
    def make():
        change(made := layer())
        return made

    return make


def written_through(view):
    """Whether the write reaches the input depends on whether `view` had to copy."""

    def write(x):
        view(x := x * 1)[..., ::2] *= 0.5
        return x

    return plain(write)


def hooked_activation(x):
    if (x := x * 1).requires_grad:
        x.register_hook(lambda gradient: gradient * 0.5)
    return x


def doubling(parameter):
    parameter.grad.mul_(2)


def remembering(self, x):
    self.memory.mean, before = x.detach().mean(), self.memory.mean
    return x - before


def clamping(self, x):
    self.layer.weight.data.mul_(0.99)
    return self.layer(x)


def shared_dict():
    kept, layer = {}, nn.Tanh()
    layer.register_forward_hook(lambda module, inputs, output: kept.__setitem__("hidden", output))
    return Apply(lambda self, x: self.layer(x).sin() + kept["hidden"], layer=layer)


def habits(layer):
    """What can be done with any layer that keeps its input's shape."""
    return [
        layer,
        layer,
        changed(layer, lambda made: made.weight.requires_grad_(False)),
        changed(layer, lambda made: setattr(made.weight, "tagged", True)),
        changed(layer, lambda made: made.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))),
        changed(layer, lambda made: made.bias.register_post_accumulate_grad_hook(doubling)),
        changed(layer, lambda made: made.register_forward_hook(lambda module, inputs, output: output * 0.9)),
        changed(layer, lambda made: made.register_forward_pre_hook(lambda module, inputs: (inputs[0].tanh(),))),
        changed(layer, nn.utils.parametrizations.weight_norm),
        changed(layer, nn.utils.parametrizations.spectral_norm),
        around(layer, lambda self, x: x + self.layer(self.layer(x).tanh())),
        around(layer, lambda self, x: self.layer(x).relu_().add(x)),
        around(layer, lambda self, x: self.layer(x) * (2 if isinstance(self.layer.weight, nn.Parameter) else 1)),
        around(layer, lambda self, x: self.layer(x) if x.sum() > 0 else x),
        around(layer, lambda self, x: self.layer(x) + self.layer(x).detach()),
        around(layer, lambda self, x: checkpoint(self.layer, x, use_reentrant=False)),
        around(layer, lambda self, x: self.layer(x) * self.tally(), tally=Tally),
        around(layer, lambda self, x: self.layer(x) + torch.rand((), generator=self.own), own=torch.Generator),
        around(layer, clamping),
        lambda: Apply(remembering, memory=types.SimpleNamespace(mean=0)),
        nn.Tanh,
        nn.GELU,
        nn.Dropout,
        plain(lambda x: x + 0.1 * torch.randn_like(x)),
        plain(lambda x: (x * 1).relu_()),
        plain(lambda x: x.flip(0)),
        plain(lambda x: x - x.mean(0)),
        plain(lambda x: x * (1 if x.is_contiguous() else 2)),
        plain(lambda x: x * x.ndim / x.shape[0]),
        plain(hooked_activation),
        written_through(lambda x: x.reshape(len(x), -1)),
        written_through(lambda x: x.contiguous()),
        written_through(lambda x: x.movedim(1, -1).contiguous()),
        shared_dict,
    ]


DENSE = [
    *habits(linear),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    plain(lambda x: x.view(-1, 2, WIDTH // 2).transpose(1, 2).reshape(-1, WIDTH)),
    plain(lambda x: functional.normalize(x, p=1, dim=1)),
    around(linear, lambda self, x: functional.linear(x, weight=self.layer.weight.T, bias=self.layer.bias)),
    around(linear, lambda self, x: functional.linear(x, self.layer.weight)),
]
SPATIAL = [
    *habits(conv),
    partial(conv, groups=2, bias=False),
    partial(conv, padding=2, dilation=2, padding_mode="circular"),
    lambda: nn.BatchNorm2d(CHANNELS),
    lambda: nn.GroupNorm(2, CHANNELS),
    lambda: nn.Sequential(conv(), nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)),
    plain(lambda x: x.view(len(x), -1).view(x.shape)),
    plain(lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    plain(lambda x: functional.avg_pool2d(x, 3, stride=1, padding=1, divisor_override=4)),
    plain(lambda x: functional.interpolate(functional.adaptive_avg_pool2d(x, 2), SIDE)),
    around(conv, lambda self, x: functional.conv2d(x, self.layer.weight, padding="same", dilation=2)),
]


def penalised(kept):
    def loss(model, batch):
        penalty = sum(each.square().sum() for each in model.parameters() if kept(each))
        return functional.cross_entropy(model(batch[0]), batch[1]) + 0.01 * penalty

    return loss


def with_options(**options):
    return lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1], **options)


def weighted_regression(function):
    def loss(model, batch):
        targets = torch.eye(CLASSES, dtype=torch.float64)[batch[1]]
        return function(model(batch[0]), targets, weight=1 + 3 * targets)

    return loss


def annealed():
    tally = Tally()
    return lambda model, batch: with_options()(model, batch) * tally()


LOSSES = [
    *[with_options] * 4,
    partial(with_options, label_smoothing=0.1),
    partial(with_options, reduction="sum", ignore_index=1),
    partial(with_options, weight=torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)),
    partial(weighted_regression, functional.mse_loss),
    partial(weighted_regression, functional.l1_loss),
    partial(weighted_regression, functional.huber_loss),
    partial(penalised, lambda parameter: not hasattr(parameter, "tagged")),
    partial(penalised, lambda parameter: isinstance(parameter, nn.Parameter)),
    annealed,
]


@contextlib.contextmanager
def with_state(make_loss, states):
    """Gives a loss that depends on fresh `states`, and a function that makes the changes that follow a step.

    Each state comes with the steps after which it changes.
    """
    with contextlib.ExitStack() as patches:
        inner = make_loss()
        made = [make(patches) for make, _ in states]
        factors = [factor for factor, _ in made]

        def loss(model, batch):
            value = inner(model, batch)
            for factor in factors:
                value = value * factor(model[-1](batch[0].flatten(1)[:, :1].expand(-1, WIDTH)))
            return value

        def after(step):
            for (_, change), (_, steps) in zip(made, states, strict=True):
                if step in steps:
                    change()

        yield loss, after


def random_job(seed):
    """Functions that make the model and the loss anew, and the shape of an input."""
    chance = random.Random(seed)
    spatial = chance.choices(SPATIAL, k=chance.choice([0, 0, 1, 2]))
    dense = chance.choices(DENSE, k=chance.choice([0, 0, 1, 2]))
    kinds = chance.sample(STATES, chance.choice([0, 1, 1, 2]))
    states = [(kind, chance.sample(range(1, STEPS), chance.choice([1, 2]))) for kind in kinds]

    def build():
        stem = [nn.Conv2d(2, CHANNELS, 1), *(make() for make in spatial), nn.Flatten()] if spatial else []
        entry = nn.Linear(CHANNELS * SIDE**2 if spatial else 6, WIDTH)
        return nn.Sequential(*stem, entry, *(make() for make in dense), nn.Tanh(), nn.Linear(WIDTH, CLASSES))

    losses = partial(with_state, chance.choice(LOSSES), states)
    return partial(seeded, build, seed), losses, (2, SIDE, SIDE) if spatial else (6,)


def by_hand(build, loss, after, shards):
    """FedAvg with momentum SGD, on a separately built model for each node."""
    models = [build() for _ in shards]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9) for model in models]
    for done in range(STEPS):
        for node, (model, optimizer, shard) in enumerate(zip(models, optimizers, shards, strict=True)):
            seed_globals(0, "model", node, done + 1, 0)
            optimizer.zero_grad()
            loss(model, shard[4 * done : 4 * done + 4]).backward()
            optimizer.step()
        for copies in zip(*(model.parameters() for model in models), strict=True) if (done + 1) % H == 0 else ():
            mean = torch.stack([each.data for each in copies]).mean(0)
            for each in copies:
                each.data.copy_(mean)
        after(done + 1)
    return [model.state_dict() for model in models]


def with_farflung(build, loss, after, shards):
    """Gives each node's last weights, and the engine's record."""
    weights = []

    def callback(info):
        weights[:] = map(info.weights, range(len(shards)))
        after(info.step)

    options = {"strategy": farflung.FedAvg(h=H), "optimizer": partial(torch.optim.SGD, lr=0.05, momentum=0.9)}
    options |= {"num_nodes": len(shards), "shuffle": False, "loss": loss, "callback": callback}
    return weights, train(build(), lambda node, _: shards[node], **options).summary["engine"]


def compare(build, losses, shape, threads, executor="traced"):
    """Gives a job's largest difference from the hand-written loop, and the engine's record."""
    shards = shards_of(3 if threads == 1 else 5, shape)
    with warnings.catch_warnings(action="ignore"), operation_threads(threads), EXECUTORS[executor]():
        with losses() as (loss, after):
            expected = by_hand(build, loss, after, shards)
        with losses() as (loss, after):
            found, engine = with_farflung(build, loss, after, shards)
    pairs = zip(found, expected, strict=True)
    gaps = [(got[key] - right[key]).abs().max().double() for got, right in pairs for key in right]
    return float(torch.stack(gaps).max()), engine
