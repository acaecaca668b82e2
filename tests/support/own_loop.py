"""A hand-written loop around `farflung.wrap`. test_clusters.py starts it under torchrun."""

import os
import sys
from pathlib import Path

import torch
from helpers import cross_entropy, perceptron, shards_of

import farflung

STRATEGIES = {"ddp": farflung.DDP(), "diloco": farflung.DiLoCo(h=2, outer_lr=0.7, outer_momentum=0.9)}


def rate(done):
    return 0.8**done


def start(model, strategy):
    optimizer = farflung.wrap(model, torch.optim.AdamW(model.parameters(), lr=0.05), strategy, clip_norm=0.5)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)


def own_loop(model, optimizer, scheduler, steps):
    shard = shards_of(optimizer.num_nodes)[optimizer.node]
    for done in steps:
        optimizer.zero_grad(set_to_none=done % 2 == 0)
        cross_entropy(model, shard[4 * done : 4 * done + 4]).backward()
        optimizer.step()
        scheduler.step()
    traffic = [optimizer.syncs, optimizer.bytes_sent_per_node]
    return {"weights": dict(model.state_dict()), "consensus": optimizer.consensus(), "traffic": traffic}


def compare(strategy, node, file):
    model = perceptron()
    model[0].weight.data += node  # Only node 0's first weights may count.
    found = {"whole": own_loop(*start(model, strategy), range(6))}

    parts = start(perceptron(), strategy)
    own_loop(*parts, range(3))
    torch.save([part.state_dict() for part in parts], file)
    for when in ("before", "after"):
        model, saved = perceptron(), torch.load(file, weights_only=True)
        if when == "before":
            model.load_state_dict(saved[0])
        parts = start(model, strategy)
        for part, state in list(zip(parts, saved, strict=True))[when == "before" :]:
            part.load_state_dict(state)
        found[f"model loaded {when} wrap"] = own_loop(*parts, range(3, 6))
    return found


if __name__ == "__main__":
    folder, node = Path(sys.argv[1]), int(os.environ["RANK"])
    found = {name: compare(strategy, node, folder / f"state-{node}.pt") for name, strategy in STRATEGIES.items()}
    torch.save(found, folder / f"found-{node}.pt")
