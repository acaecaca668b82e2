"""Takes a run from its options to its result, in whichever layout they ask for."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import nn

from farflung.comm.distributed import DistributedTransport
from farflung.comm.torchrun import Launch, current_launch, join
from farflung.comm.transport import Transport
from farflung.nodes.randomness import preserved_globals
from farflung.training.options import Options
from farflung.training.outcome import Outcome
from farflung.training.preparing.job import Job, prepare
from farflung.training.preparing.memory import check_memory
from farflung.training.processes.agreement import data_facts, require_hosts_agree
from farflung.training.processes.devices import device_of_process
from farflung.training.processes.launcher import Workers
from farflung.training.processes.team import Team, together
from farflung.training.reporting.loggers import Loggers
from farflung.training.reporting.observer import Observer
from farflung.training.reporting.progress import Display
from farflung.training.run import run_job
from farflung.training.storage.folder import flatten_settings
from farflung.training.storage.traffic_file import TrafficRecord
from farflung.version import __version__


@dataclasses.dataclass(frozen=True)
class Trained:
    """What a run leaves in memory. `settings` and `rows` are those of `config.yaml` and `metrics.jsonl`."""

    model: nn.Module
    summary: dict[str, Any]
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    traffic: TrafficRecord


def execute(options: Options, started: float, workers: Workers | None = None, brief: bool = False) -> Trained:
    """With `workers`, the run uses those processes and does not start its own."""
    launch = current_launch()
    loggers = Loggers(options) if launch is None or launch.rank == 0 else None
    display = Display(options.progress, options.callback, launch is None or launch.local_rank == 0, loggers, brief)
    options = dataclasses.replace(options, callback=None)  # It stays here, in the user's process.
    with preserved_globals(), torch.inference_mode(False), contextlib.closing(display):
        if launch:
            job, outcome = _run_under_torchrun(options, started, launch, display)
        else:
            job = prepare(options, started)
            processes = job.spread.processes
            check_memory(job, job.num_nodes * job.spread.devices, processes)
            if processes == 1:
                outcome = run_here(job, Transport(), None, display)
            else:
                with contextlib.nullcontext(workers) if workers else Workers(processes) as running:
                    outcome = running.run(job, display)
    display.summarise(outcome.summary, options.out)
    for parameter in job.model.parameters():
        if 0 in parameter.stride():  # Sharding has freed it.
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype)
    job.model.load_state_dict(outcome.weights, strict=False)
    return Trained(job.model.eval(), outcome.summary, flatten_settings(display.settings), display.rows, outcome.traffic)


def run_here(
    job: Job, transport: Transport, local_rank: int | None, observer: Observer, launch: Launch | None = None
) -> Outcome:
    """Runs this process's part of `job`, on its own GPU if there are GPUs."""
    on_gpu = job.device.type == "cuda"
    if local_rank is None:
        local_rank = torch.cuda.current_device() if on_gpu else 0
    device = device_of_process(job.device, local_rank)
    with preserved_globals(device), torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        transport.open(job.backend, device)
        outcome = run_job(job, Team(transport, device, torch.get_num_threads(), launch), observer)
        transport.close()
    return outcome


def _run_under_torchrun(options: Options, started: float, launch: Launch, observer: Observer) -> tuple[Job, Outcome]:
    transport = Transport()
    if launch.size > 1:
        join(launch, options.timeout)
        transport = DistributedTransport(options.timeout)
    job = together(transport, lambda: prepare(options, started, launch))
    facts = {"farflung's version": __version__, "resume": options.resume, "from_step": options.from_step}
    facts |= {"whether there is a run folder": options.out is not None, **flatten_settings(job.settings)}
    require_hosts_agree(transport, facts | job.facts | data_facts(job.datasets, across_hosts=launch.size > 1))
    held = len(job.spread.nodes_of(launch.rank))
    together(transport, lambda: check_memory(job, held * launch.local_size, launch.local_size))
    return job, run_here(job, transport, launch.local_rank, observer, launch)
