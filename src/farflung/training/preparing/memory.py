"""Refuses a run that would not fit in memory, before the nodes are allocated."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from farflung.comm.comm import Comm
from farflung.comm.torchrun import current_launch
from farflung.comm.transport import Transport
from farflung.data.batching import Batcher
from farflung.errors import BadInputError
from farflung.nodes.copies import replicate
from farflung.nodes.default_loss import default_loss
from farflung.nodes.layout import Layout
from farflung.nodes.nodes import Nodes
from farflung.phrases import format_bytes
from farflung.strategies.context import Context, Plan
from farflung.strategies.pipeline import Pipeline
from farflung.threads import Threads
from farflung.training.preparing.job import Job

_PER_PROCESS = 400_000_000  # Python with torch loaded.
_PER_MODULE = 4_000  # The Python objects behind one layer of one node.
_COMMON_COPIES = 5  # The first weights, the consensus, and the buffers that a mean passes through.
_GENEROUS_COPIES = 64  # More copies of the weights per node than even Shampoo is likely to keep.


def check_memory(job: Job, nodes_here: int, processes_here: int) -> None:
    """Checks that this machine can hold `nodes_here` nodes in `processes_here` processes.

    A sharded node counts once for each of its devices.
    """
    mesh, devices = job.spread.mesh, job.spread.devices
    row = Layout(job.model).size * job.dtype.itemsize
    objects = _PER_MODULE * sum(1 for _ in job.model.modules()) + tensor_bytes(job.model.buffers())
    available = _available(job.device, processes_here)
    launches = job.spread.processes > 1 and current_launch() is None
    per_process = _COMMON_COPIES * row + _PER_PROCESS * (launches and job.device.type == "cpu")
    lanes = min(nodes_here, max(torch.get_num_threads(), processes_here)) if job.device.type == "cpu" else 1
    activations = lanes * _activation_bytes(job, row) // (devices if mesh and mesh.splits_inputs else 1)
    if nodes_here * (_GENEROUS_COPIES * row + objects) + processes_here * per_process + activations < available:
        return

    # Measuring takes one node's worth of memory, which may itself be too much.
    optimizer, own, shared = _state_bytes(job) if _COMMON_COPIES * row < available else (2 * row, 0, 0)
    per_node = row + own + objects + (0 if job.strategy.identical else row + optimizer)
    per_process += shared + (2 * row + optimizer if job.strategy.identical else 0)
    if mesh and mesh.splits_weights:
        per_node, per_process = per_node // devices, _PER_PROCESS * launches + row + per_process // devices
    fixed = processes_here * per_process + activations
    needed = fixed + nodes_here * per_node
    if needed <= available:
        return
    fitting = (available - fixed) // per_node
    if fitting >= processes_here:
        advice = f"About {fitting // devices:,} nodes would fit; or use a smaller model, or more machines."
    elif needed - activations < available:
        size = job.options.micro_batch_size or job.options.batch_size
        size = max(1, size * (available - needed + activations) // activations)
        advice = f"Activations take {format_bytes(activations)}. A micro_batch_size of about {size} would fit."
    elif processes_here > 1 and per_process + per_node + activations < available:
        advice = f"About {(available - activations) // (per_process + per_node)} processes of one node would fit."
    else:
        advice = "Not even one node would fit. Use a smaller model, or a machine with more memory."
    raise BadInputError(
        f"{max(1, nodes_here // devices):,} nodes need about {format_bytes(needed)} "
        f"({format_bytes(per_node * devices)} each), "
        f"but {format_bytes(available)} of {job.device.type} memory is free. {advice}"
    )


def _available(device: torch.device, processes: int) -> int:
    if device.type == "cuda":
        gpus = range(min(processes, torch.cuda.device_count())) if device.index is None else [device.index]
        return sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    free = psutil.virtual_memory().available
    # A container's limit does not show in the machine's figures.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def _state_bytes(job: Job) -> tuple[int, int, int]:
    """One node's optimizer state, and the stages' per-node and shared state, measured on a single node."""
    nodes, threads, recipe = Nodes(job.model, range(1), identical=False), Threads(), job.optimizer
    make = recipe.for_names(nodes.layout.names) if recipe else None
    ctx = Context(nodes, Comm(1, Transport(), threads), threads, Plan(), make)
    optimizer = own = shared = 0
    if make:
        ctx.apply_optimizer()
        optimizer = tensor_bytes(ctx.optimizers.state(0))
    with contextlib.suppress(BadInputError):  # A strategy may be tied to its node count, as by a graph.
        pipeline = Pipeline(job.strategy, ctx)
        own, shared = tensor_bytes(pipeline.export_row(0)["stages"]), tensor_bytes(pipeline.export_shared()["stages"])
    return optimizer, own, shared


def _activation_bytes(job: Job, row: int) -> int:
    """What one backward pass keeps, scaled up from two and three samples. Small passes are not measured."""
    options, shards = job.options, job.datasets.train
    if not isinstance(shards, list):
        return 0
    size = min(options.micro_batch_size or options.batch_size, len(shards[0]))
    if size < 3 or size * row < 400_000_000:
        return 0
    batcher, model = Batcher(torch.device("cpu"), job.dtype, options.collate), replicate(job.model)

    def kept(samples: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            (options.loss or default_loss)(model, batcher.read(shards[0], shards[0].indices[:samples]))
        return sum(storages.values())

    return max(0, kept(3) - kept(2)) * size


def tensor_bytes(tree: Any) -> int:
    if isinstance(tree, Tensor):
        return tree.nbytes
    if isinstance(tree, dict):
        return tensor_bytes(tree.values())
    return sum(map(tensor_bytes, tree)) if isinstance(tree, Iterable) and not isinstance(tree, str) else 0
