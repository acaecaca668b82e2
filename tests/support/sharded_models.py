"""Models that stress sharding. Worker processes import them from here."""

import random

import torch
from torch import nn
from torch.nn import functional


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 5, 3, padding=1),
        nn.BatchNorm2d(5),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Dropout2d(0.2),
        nn.Conv2d(5, 3, 2, bias=False),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(12, 7),
        nn.ReLU(inplace=True),
        nn.Linear(7, 3),
    )


def normalized():
    """Draws no random numbers, and has no weight whose gradient is zero but for rounding."""
    features = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(27, 13), nn.Tanh(), nn.Linear(13, 7), nn.Tanh(), nn.Linear(7, 3))


def with_odd_weights(build=convolutional):
    model = build()
    [layer for layer in model if hasattr(layer, "weight")][2].weight.requires_grad_(False)
    model[1].bias.requires_grad_(False)
    model.register_parameter("unused", nn.Parameter(torch.tensor(1.0)))
    tied = nn.Linear(3, 3), nn.Linear(3, 3)
    tied[1].weight = tied[0].weight
    return model.extend(tied)


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(9, 9)

    def forward(self, x):
        return self.layer(x).tanh()


class Normalizing(Expert):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(super().forward(x).view(-1, 3, 3)).flatten(1)


class Routed(nn.Module):
    """Each sample chooses one of three experts, so that devices run different layers. The fourth is never chosen."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(50, 9)
        self.experts = nn.ModuleList(Normalizing() for _ in range(4))
        self.head = nn.Linear(9, 3)

    def forward(self, images):
        features = self.stem(images.flatten(1))
        choices = images.flatten(1)[:, :3].argmax(1)
        routed = torch.zeros_like(features)
        for choice in choices.unique().tolist():
            routed[choices == choice] = self.experts[choice](features[choices == choice])
        return self.head(routed)


class Cases(nn.Module):
    """Many small computations in one model. Each has its input as a weight, so its gradient is compared too."""

    def __init__(self, cases):
        super().__init__()
        self.inputs = nn.ParameterList(torch.randn(shape) for shape, _ in cases)
        self.stems = nn.ModuleList(nn.Conv2d(shape[1], shape[1], 1) for shape, _ in cases)
        self.bodies = nn.ModuleList(body if isinstance(body, nn.Module) else Lambda(body) for _, body in cases)

    def forward(self):
        outputs = (body(stem(x)) for x, stem, body in zip(self.inputs, self.stems, self.bodies, strict=True))
        return sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs)


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def random_windows(seed, count):
    """Convolutions and poolings of random geometry, on inputs so small that some devices get nothing."""
    draw, cases = random.Random(seed), []

    def pair(low, high):
        return draw.randint(low, high), draw.randint(low, high)

    while len(cases) < count:
        groups, kernel, kind = draw.randint(1, 3), pair(1, 4), len(cases) % 4
        shape = (draw.randint(1, 5), groups * draw.randint(1, 2), *pair(1, 9))
        half = tuple(draw.randint(0, side // 2) for side in kernel)
        ceil_mode, outputs = draw.random() < 0.5, groups * draw.randint(1, 3)
        if kind == 0:
            layer = nn.Conv2d(
                shape[1], outputs, kernel, pair(1, 3), pair(0, 3), pair(1, 2), groups, draw.random() < 0.5
            )
        elif kind == 1:
            mode = draw.choice(["zeros", "zeros", "circular"])
            layer = nn.Conv2d(shape[1], outputs, kernel, 1, "same", pair(1, 2), groups, padding_mode=mode)
        elif kind == 2:  # All negative, so that padding with zeros would win.
            pool = nn.MaxPool2d(kernel, pair(1, 3), half, pair(1, 2), ceil_mode=ceil_mode)
            layer = nn.Sequential(Lambda(lambda x: x - 10), pool)
        else:
            layer = nn.AvgPool2d(kernel, pair(1, 3), half, ceil_mode, draw.random() < 0.5, draw.choice([None, None, 3]))
        try:
            output = layer(torch.randn(shape))
        except RuntimeError:
            continue
        if output.isfinite().all():
            normalised = [nn.BatchNorm2d(output.shape[1])] * (output.numel() > 2 * output.shape[1])
            cases.append((shape, nn.Sequential(layer, *normalised) if draw.random() < 0.5 else layer))
    return cases


def plain(x):
    return torch.arange(1.0, x.numel() + 1, dtype=x.dtype).view(x.shape).sin() + 2


def assign(x):
    x[:, 0] = 0
    return x


def add_to_a_slice(x):
    x[1:, :, 2:] += x[:-1, :, :-2].clone()
    return x * x


def change_a_view(x):
    x[1:, :, 1].mul_(3)
    return x + 1


def change_what_is_viewed(x):
    row = x[1, :, 1]
    x.mul_(3)
    return row


def change_through_data(x):
    x.data[0].add_(1)
    return x.square()


def change_a_flattened(x):
    x.flatten(1).relu_()
    return x


def write_into_a_plain(x):
    result = plain(x)
    result[:, 1:] -= x[:, 1:]
    return result.mul_(x.detach())


def drop_a_permuted(x):
    return functional.dropout(x.permute(0, 2, 3, 1) * 2, 0.5).permute(0, 3, 1, 2).reshape(len(x), -1)


def attend(x, layer):
    tokens = x.flatten(2).transpose(1, 2)
    return layer(tokens, tokens, tokens)[0]


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


def clip_with_a_hook(x, layer):
    pooled = x.mean((0, 2, 3))
    pooled.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return layer(pooled)


def operations():
    functions = [
        *(assign, add_to_a_slice, change_a_view, change_what_is_viewed, change_through_data, change_a_flattened),
        *(write_into_a_plain, drop_a_permuted),
        lambda x: x - plain(x),
        lambda x: plain(x) - x,
        lambda x: x / plain(x),
        lambda x: plain(x) / (x * x + 1),
        lambda x: 1 - 2 / (x**2 + 1),
        lambda x: x * plain(x[:1, :, :, :1]),
        lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: x - x.mean(1, keepdim=True) + x.sum(0) * x.mean(),
        lambda x: x - x.flip(0, 2),
        lambda x: torch.cat([x, plain(x), x.tanh()], 1),
        lambda x: torch.cat([x, x], 2),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).softmax(1).log_softmax(2),
        lambda x: x.view(-1, 7) @ plain(x[0, 0].T),
        lambda x: x @ x.transpose(2, 3),
        lambda x: x[..., None, 1:3].squeeze(3).unbind(1)[2],
        lambda x: x.float().double().contiguous().clone(),
        lambda x: functional.interpolate(x, scale_factor=2),
        lambda x: functional.adaptive_avg_pool2d(x, (3, 2)),
        lambda x: torch.where(x > 0, x, x.exp()),
        lambda x: x * Clipped.apply(x.mean((0, 2, 3), keepdim=True)),
        lambda x: x.requires_grad_(True),
        Lambda(clip_with_a_hook, nn.Linear(4, 5)),
        Lambda(attend, nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True)),
        Lambda(lambda x, layer: layer(x) + layer.weight.square().sum(), nn.Conv2d(4, 4, 1)),
        Lambda(lambda x, layer: layer(x) @ layer.weight, nn.Linear(7, 2)),
        nn.Sequential(nn.ConvTranspose2d(4, 3, 3, 2), nn.GroupNorm(1, 3), nn.PReLU(), nn.InstanceNorm2d(3)),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 5, 3, 2, 1), nn.ReLU(True), nn.BatchNorm1d(5), nn.MaxPool1d(2)),
        nn.Sequential(nn.Flatten(), nn.Linear(140, 6), nn.Dropout(0.5, True), nn.BatchNorm1d(6), nn.LayerNorm(6)),
        nn.BatchNorm2d(4).eval(),
        nn.BatchNorm2d(4, momentum=None, affine=False),
        nn.Conv2d(4, 3, 7, stride=2, padding=3),
    ]
    return [((5, 4, 5, 7), function) for function in functions]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def penalised(x):
    return torch.autograd.grad(x.square().sum(), x, create_graph=True)[0]
