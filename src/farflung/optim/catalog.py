"""Optimizers by name."""

import functools

import torch

from farflung.choices import Catalog
from farflung.optim.muon import MuonWithAdamW
from farflung.optim.shampoo.optimizer import Shampoo

OPTIMIZERS = Catalog(
    "optimizer",
    {
        "adamw": torch.optim.AdamW,
        "adam": torch.optim.Adam,
        "sgd": torch.optim.SGD,
        "adagrad": torch.optim.Adagrad,
        "muon": MuonWithAdamW,
        "shampoo": Shampoo,
        "soap": functools.partial(Shampoo, method="qr_corrected"),
    },
    supplied=("params", "lr"),
)
