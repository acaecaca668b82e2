"""What every contender is given: a file that `speed.py` has just written. It needs only torch."""

import json
import os
import sys

import torch

BATCH, H = 32, 20


def load():
    """The model, the images and labels as [node, batch number, sample, ...], and the steps to time."""
    given = torch.load(sys.argv[-1], weights_only=False)
    return given["model"], given["images"], given["labels"], given["steps"]


def report(seconds_per_step):
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"seconds_per_step": seconds_per_step}), flush=True)
