"""Refuses a run that would not fit in memory, before the nodes are allocated."""

import contextlib

import torch

from farflung._util.accelerators import has_own_memory
from farflung._util.randomness import CPU
from farflung._util.threads import Threads
from farflung._util.trees import tensor_bytes
from farflung.comm.comm import Comm
from farflung.comm.torchrun import current_launch
from farflung.comm.transport import LocalTransport
from farflung.errors import BadInputError, format_bytes
from farflung.nodes.layout import FlatLayout
from farflung.nodes.nodes import Nodes
from farflung.planning.dry_run import stage_memory
from farflung.planning.rehearsal import Rehearsal
from farflung.strategies.core import Context, RunSettings
from farflung.strategies.pipeline import Pipeline
from farflung.training.job import Job
from farflung.training.room import available_memory

BYTES_PER_PROCESS = 400_000_000  # Python with torch loaded.
_PER_MODULE = 4_000  # The Python objects behind one layer of one node.
_COMMON_COPIES = 5  # The first weights, the consensus, and the buffers that a mean passes through.
_REHEARSED_COPIES = 6  # Of the weights, in a rehearsal with two nodes.
_ROUNDING = 1.05  # The allocator's, and small tensors.
_OVERRIDE = "To try it anyway, set memory_check to false."
_GENEROUS_COPIES = 64  # More copies of the weights per node than even Shampoo is likely to keep.


def check_host_memory(job: Job, nodes_here: int, processes_here: int) -> None:
    """Checks that this machine can hold `nodes_here` nodes in `processes_here` processes.

    A sharded node counts once for each of its devices.
    """
    if not job.options.memory_check or has_own_memory(job.device):
        return
    mesh, devices = job.layout.mesh, job.layout.devices
    row, rounded = _weight_bytes(job)
    clients = nodes_here
    nodes_here = min(nodes_here, job.sampling.size * processes_here) if job.sampling else nodes_here
    objects = _PER_MODULE * sum(1 for _ in job.model.modules()) + tensor_bytes([*job.model.buffers()])
    available = available_memory(CPU)
    launches = job.layout.processes > 1 and current_launch() is None
    per_process = _COMMON_COPIES * row + BYTES_PER_PROCESS * (launches and job.device.type == "cpu")
    at_once = min(nodes_here, max(torch.get_num_threads(), processes_here)) if job.device.type == "cpu" else 1
    activations = at_once * _activation_bytes(job, row) // (devices if mesh and mesh.splits_inputs else 1)
    if clients * (_GENEROUS_COPIES * row + objects) + processes_here * per_process + activations < available:
        return

    # Measuring takes one node's worth of memory, which may itself be too much.
    optimizer, own, shared = _state_bytes(job) if _COMMON_COPIES * row < available else (2 * row, 0, 0)
    per_node = row + own + objects + (0 if job.strategy.identical else row + rounded + optimizer)
    per_process += shared + (2 * row + rounded + optimizer if job.strategy.identical else 0)
    if mesh and mesh.splits_weights:
        per_node, per_process = per_node // devices, BYTES_PER_PROCESS * launches + row + per_process // devices
    fixed = processes_here * per_process + activations
    if fixed < available < (fixed := fixed + (clients - nodes_here) * own):
        raise BadInputError(
            f"{clients:,} clients keep {format_bytes(own)} of state each, but {format_bytes(available)} of "
            f"{job.device.type} memory is free. Use fewer, or a strategy without a codec or control variates."
        )
    needed = fixed + nodes_here * per_node
    if needed <= available:
        return
    fitting = (available - fixed) // per_node
    if fitting >= processes_here:
        advice = f"About {fitting // devices:,} nodes would fit; or use a smaller model, or more machines."
    elif needed - activations < available:
        size = job.options.samples_per_pass
        size = max(1, size * (available - needed + activations) // activations)
        advice = f"Activations take {format_bytes(activations)}. A micro_batch_size of about {size} would fit."
    elif processes_here > 1 and per_process + per_node + activations < available:
        advice = f"About {(available - activations) // (per_process + per_node)} processes of one node would fit."
    else:
        advice = "Not even one node would fit. Use a smaller model, or a machine with more memory."
    raise BadInputError(
        f"{max(1, nodes_here // devices):,} nodes need about {format_bytes(needed)} "
        f"({format_bytes(per_node * devices)} each), "
        f"but {format_bytes(available)} of {job.device.type} memory is free. {advice} {_OVERRIDE}"
    )


def check_device_memory(job: Job, device: torch.device, rank: int, sharers: int) -> None:
    """Checks that this process's nodes fit in its share of its GPU."""
    if not job.options.memory_check:
        return
    available, held = available_memory(device) // sharers, len(job.layout.nodes_of(rank))
    held = min(held, job.sampling.size) if job.sampling else held
    kept, scratch = _on_a_device(job, device, held, available)
    if (needed := round(_ROUNDING * (kept + scratch))) > available:
        advice = "fewer nodes on each GPU" if kept > scratch and held > 1 else "a smaller micro_batch_size or model"
        raise BadInputError(
            f"{held:,} nodes need about {format_bytes(needed)}, of which {format_bytes(scratch)} is for activations "
            f"and scratch, but {format_bytes(available)} of {device} memory is free. Use {advice}. {_OVERRIDE}"
        )


def _weight_bytes(job: Job) -> tuple[int, int]:
    """The bytes of one row, and of the rounded copies that a module has of its narrower tensors."""
    layout = FlatLayout(job.model)
    narrow = [each for each in layout.parameters_of(job.model).values() if each.dtype != layout.row_dtype]
    return layout.size * layout.row_dtype.itemsize, tensor_bytes(narrow)


def _on_a_device(job: Job, device: torch.device, held: int, available: int) -> tuple[int, int]:
    """What the nodes keep throughout, and the most that is needed beside it."""
    options, mesh, identical = job.options, job.layout.mesh, job.strategy.identical
    row, rounded = _weight_bytes(job)
    of_weights = job.layout.devices if mesh and mesh.splits_weights else 1
    of_inputs = job.layout.devices if mesh and mesh.splits_inputs else 1
    frozen = tensor_bytes([each for each in job.model.parameters() if not each.requires_grad])
    common = frozen + (2 * held + 1) * tensor_bytes([*job.model.buffers()])
    common += rounded  # The consensus model's. The nodes' own are counted with the stages.
    if common + (_REHEARSED_COPIES if held > 1 else _REHEARSED_COPIES // 2) * row > available:
        return (common + (held + (1 if identical else held)) * row) // of_weights, row // of_weights
    rehearsal = Rehearsal(job, device, held)
    passes = max(rehearsal.step(), rehearsal.evaluation()) // of_inputs
    if common + (held + 1) * _GENEROUS_COPIES * row + job.num_nodes * 4 * row + passes < available // 2:
        return 0, 0
    state, optimizer_scratch = rehearsal.optimizer()
    stages, peak = _stage_bytes(job, held, row)
    resting = (len(job.layout.nodes_of(0)) - held) * _state_bytes(job)[1] if job.sampling else 0
    scratch = max(optimizer_scratch, peak - stages, rehearsal.diagnostics() if options.diagnostics_interval else 0)
    kept = common + stages + resting + state * (1 if identical else held)
    return kept // of_weights, max(passes, scratch // of_weights)


def _stage_bytes(job: Job, held: int, row: int) -> tuple[int, int]:
    """What the nodes keep under the strategy, and their peak, through two rounds."""
    length, sizes = job.length(), job.datasets.shard_sizes
    steps = min(length.max_steps, 2 * (getattr(job.strategy, "h", None) or 16) + 2)
    rates = [job.lr * length.schedule(step) for step in range(steps)]
    nodes, plan = job.sampling.size if job.sampling else job.num_nodes, length.for_stages(job.options, sizes)
    try:
        return stage_memory(job.strategy, job.model, held, nodes, plan, job.optimizer, rates)
    except (RuntimeError, TypeError):  # The stages read values, so only their state can be measured.
        own, shared = _state_bytes(job)[1:]
        return (kept := held * (2 * row + own) + shared), kept + 2 * held * row


def _state_bytes(job: Job) -> tuple[int, int, int]:
    """One node's optimizer state, and the stages' per-node and shared state, measured on a single node."""
    nodes, threads, factory = Nodes(job.model, range(1), identical=False), Threads(), job.optimizer
    make = factory.for_names(nodes.layout.names) if factory else None
    ctx = Context(nodes, Comm(1, LocalTransport(), threads), threads, RunSettings(), make)
    optimizer = own = shared = 0
    if make:
        ctx.apply_optimizer()
        optimizer = tensor_bytes(ctx.optimizers.state(0))
    with contextlib.suppress(BadInputError):  # A strategy may be tied to its node count, as by a graph.
        pipeline = Pipeline(job.strategy, ctx)
        own, shared = tensor_bytes(pipeline.export_row(0)["stages"]), tensor_bytes(pipeline.export_shared()["stages"])
    return optimizer, own, shared


def _activation_bytes(job: Job, row: int) -> int:
    """Small passes are not measured."""
    large = job.options.samples_per_pass * row >= 400_000_000 and _COMMON_COPIES * row < available_memory(CPU)
    return Rehearsal(job, CPU, 1).one_pass() if large else 0
