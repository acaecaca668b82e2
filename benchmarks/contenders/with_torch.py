"""The contenders that need only torch and farflung: `python with_torch.py NAME FILE`."""

import copy
import sys
import time

import torch
from torch.nn import functional
from workload import BATCH, H, load, report

UNSTEADY = 2


def timed(steps, take_step):
    for step in range(UNSTEADY + steps):
        if step == UNSTEADY:
            began = time.perf_counter()
        take_step(step)
    return (time.perf_counter() - began) / steps


def train_on(module, optimizer, images, labels, step):
    optimizer.zero_grad()
    functional.cross_entropy(module(images[step % len(images)]), labels[step % len(labels)]).backward()
    optimizer.step()


def plain_loop(model, images, labels, steps):
    """Separate modules, each with a default AdamW, that never communicate."""
    modules = [copy.deepcopy(model) for _ in images]
    nodes = [(m, torch.optim.AdamW(m.parameters()), x, y) for m, x, y in zip(modules, images, labels, strict=True)]
    return timed(steps, lambda step: [train_on(*node, step) for node in nodes])


def floor(model, images, labels, steps):
    """Forward and backward only, channels-last and with the allocator tuned, on one core, divided by the cores."""
    from farflung.nodes.channels_last import use_channels_last
    from farflung.threads import Threads

    def take_step(step):
        for x, y in zip(images[:, step % H], labels[:, step % H], strict=True):
            model.zero_grad()
            functional.cross_entropy(model(x), y).backward()

    cores = torch.get_num_threads()
    use_channels_last([model])
    with Threads():
        return timed(steps // cores, take_step) / cores


def stock_ddp(model, images, labels, steps):
    """Under torchrun, with a process per node."""
    torch.distributed.init_process_group("gloo")
    module, rank = torch.nn.parallel.DistributedDataParallel(model), torch.distributed.get_rank()
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    seconds = timed(H, lambda step: train_on(module, optimizer, images[rank], labels[rank], step))
    torch.distributed.destroy_process_group()
    return seconds


def with_farflung(model, images, labels, steps):
    import farflung

    data = torch.utils.data.TensorDataset(images.flatten(0, 2), labels.flatten())
    options = {"num_nodes": len(images), "batch_size": BATCH, "max_steps": UNSTEADY + steps, "progress": False}
    return farflung.train(model, data, strategy=farflung.FedAvg(h=H), **options).summary["seconds_per_step"]


if __name__ == "__main__":
    contenders = {"plain loop": plain_loop, "floor": floor, "stock DDP": stock_ddp, "farflung": with_farflung}
    report(contenders[sys.argv[1]](*load()))
