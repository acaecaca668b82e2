"""Turns options into the objects that they stand for, and refuses bad ones before anything starts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from farflung.choices import describe
from farflung.comm.torchrun import Launch
from farflung.errors import BadInputError
from farflung.models.catalog import MODELS, needs_of
from farflung.models.needs import Needs
from farflung.network.descriptions import Pricing
from farflung.nodes.layout import trainable
from farflung.nodes.optimizer_state import export_state
from farflung.optim.recipe import OptimizerRecipe, is_elementwise, peak_rate
from farflung.strategies.base import Strategy
from farflung.strategies.catalog import describe_strategy, make_strategy
from farflung.training.options import Options
from farflung.training.preparing.checks import check_data, check_options
from farflung.training.preparing.datasets import Datasets, open_datasets
from farflung.training.preparing.first_model import first_model
from farflung.training.processes.agreement import model_facts
from farflung.training.processes.devices import choose_backend, choose_device
from farflung.training.processes.spread import Spread, check_sharding, choose_spread
from farflung.training.schedules import SCHEDULES

# These do not bear on the result, or cannot be written down.
_UNRECORDED = ("out", "progress", "resume", "from_step", "callback", "train_data", "val_data")


@dataclasses.dataclass(frozen=True)
class Job:
    """All that a process needs to take part in a run.

    Attributes:
        model: a private copy with the first weights, on the CPU.
        settings: the options as plain data, for the run's record.
        facts: what else, of the model and the optimizer, must be the same on every host and on resume.
        started: when the user asked for the run, in seconds since the epoch.
    """

    options: Options
    spread: Spread
    strategy: Strategy
    optimizer: OptimizerRecipe | None
    lr: float
    pricing: Pricing
    model: nn.Module
    datasets: Datasets
    dtype: torch.dtype
    default_dtype: torch.dtype
    device: torch.device
    backend: str
    settings: dict[str, Any]
    facts: dict[str, Any]
    started: float

    @property
    def num_nodes(self) -> int:
        return self.spread.num_nodes

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())


def prepare(options: Options, started: float, launch: Launch | None = None) -> Job:
    spread = choose_spread(options, launch)
    check_options(options)
    num_nodes = spread.num_nodes
    options = with_node_batch_size(options, num_nodes)
    pricing = _pricing(options, num_nodes)
    schedule = options.schedule if callable(options.schedule) else SCHEDULES.choose(options.schedule)
    check_outages(options, num_nodes)
    strategy = make_strategy(options.strategy)
    optimizer = optimizer_recipe(options, strategy)
    choice = MODELS.choose(options.model) if isinstance(options.model, str | Mapping) else None
    datasets = open_datasets(options, num_nodes, needs_of(choice) if choice else Needs())
    model, model_description = first_model(options, choice, datasets)
    check_data(options, datasets, model)
    weights = trainable(model)
    dtype = next(iter(weights.values())).dtype
    facts: dict[str, Any] = model_facts(model)
    whole_optimizer = None
    if optimizer:
        trial = optimizer.build(list(weights.values()), list(weights))
        whole_optimizer = None if is_elementwise(trial) else type(trial).__name__
        lr = peak_rate(trial)
        for number, group in enumerate(export_state(trial, {})["groups"]):
            facts |= {f"{key} of parameter group {number}": describe(value) for key, value in group.items()}
    else:
        lr = strategy.default_lr if options.lr is None else options.lr
    if spread.mesh:
        check_sharding(spread.mesh, model, strategy, whole_optimizer)
    if options.autocast and dtype != torch.float32:
        raise BadInputError(f"autocast works on float32 weights, not {dtype}. Leave out dtype or autocast.")
    device = choose_device(options.device, dtype)
    backend = choose_backend(options.backend, device, launch.local_size if launch else spread.processes)
    names = [field.name for field in dataclasses.fields(options) if field.name not in _UNRECORDED]
    settings = {name: describe(getattr(options, name)) for name in names} | {
        "strategy": describe_strategy(strategy),
        "optimizer": optimizer and optimizer.description,
        "model": model_description,
        "data": datasets.description,
        "data_dir": datasets.data_dir and str(datasets.data_dir),
        "init_from": options.init_from and str(options.init_from.absolute()),
        "partition": datasets.partition,
        "schedule": describe(schedule),
        "network": describe(pricing.network),
        "num_nodes": num_nodes,
        "lr": lr,
        "dtype": str(dtype).removeprefix("torch."),
    }
    options = dataclasses.replace(options, model=model)  # Or each worker would get the user's copy too.
    datasets = dataclasses.replace(datasets, options=options)
    return Job(
        options=options,
        spread=spread,
        strategy=strategy,
        optimizer=optimizer,
        lr=lr,
        pricing=pricing,
        model=model,
        datasets=datasets,
        dtype=dtype,
        default_dtype=torch.get_default_dtype(),
        device=device,
        backend=backend,
        settings=settings,
        facts=facts,
        started=started,
    )


def check_outages(options: Options, num_nodes: int) -> None:
    if options.outages and max(options.outages) >= num_nodes:
        raise BadInputError(f"outages names node {max(options.outages)}, but the ids run from 0 to {num_nodes - 1}.")


def _pricing(options: Options, num_nodes: int) -> Pricing:
    pricing = Pricing.of(vars(options))
    if pricing.names_links:
        pricing.links(num_nodes)
    elif pricing.latency or pricing.step_time:
        name = "latency" if pricing.latency else "step_time"
        raise BadInputError(f"{name} helps to price the run on a network. Give bandwidth or network too.")
    return pricing


def with_node_batch_size(options: Options, num_nodes: int) -> Options:
    if options.total_batch_size is None:
        return options
    if options.total_batch_size % num_nodes:
        raise BadInputError(
            f"total_batch_size {options.total_batch_size} does not divide among {num_nodes} nodes. Make it a multiple."
        )
    return dataclasses.replace(options, batch_size=options.total_batch_size // num_nodes, total_batch_size=None)


def optimizer_recipe(options: Options, strategy: Strategy) -> OptimizerRecipe | None:
    if not strategy.own_update:
        return OptimizerRecipe(options.optimizer or "adamw", options.lr, strategy.default_lr, options.param_groups)
    for name in ("optimizer", "param_groups"):
        if getattr(options, name) is not None:
            raise BadInputError(
                f"The strategy {describe_strategy(strategy)['name']} has an update rule of its own, so {name} "
                "does not apply. Leave it out, and set lr and the strategy's options."
            )
    return None
