"""Sends the rows of metrics to TensorBoard and to Weights & Biases."""

import contextlib
import json
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from farflung.config.options import Options
from farflung.config.recipes import flatten_settings
from farflung.errors import BadInputError, import_extra


class Loggers:
    """The packages are imported at once, so that a missing one stops the run before it starts."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._exits = contextlib.ExitStack()
        self._writers: list[Callable[[int, dict[str, float]], None]] = []
        if options.tensorboard:
            import_extra("tensorboard", "tensorboard", "The option tensorboard")
        logs = options.wandb in ("online", "offline")
        self._wandb = import_extra("wandb", "wandb", "The option wandb") if logs else None

    def start(self, settings: dict[str, Any], done: int) -> None:
        name = self._options.run_name or name_run(settings)
        flat = flatten_settings(settings)
        if self._options.tensorboard and self._options.out:
            self._start_tensorboard(name, flat, done)
        if self._wandb:
            self._start_wandb(self._wandb, name, flat)

    def log(self, row: Mapping[str, Any]) -> None:
        for write in self._writers:
            write(row["step"], {name: value for name, value in _numbers(row) if name != "step"})

    def close(self, failed: bool) -> None:
        self._exit_code = int(failed)
        self._exits.close()

    def _start_tensorboard(self, name: str, settings: dict[str, Any], done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        assert self._options.out
        folder = self._options.out / "tensorboard" / re.sub(r"^\.|[^\w.=+-]", "_", name)[:200]
        # Steps that an earlier attempt logged after the checkpoint are hidden from the reader.
        writer = self._exits.enter_context(SummaryWriter(str(folder), purge_step=done + 1 if done else 0))
        lines = [f"    {key}: {json.dumps(value)}" for key, value in settings.items()]
        writer.add_text("settings", "\n".join(lines), done)

        def write(step: int, numbers: dict[str, float]) -> None:
            for key, value in numbers.items():
                writer.add_scalar(key, value, step)

        self._writers.append(write)

    def _start_wandb(self, wandb: Any, name: str, settings: dict[str, Any]) -> None:
        options = self._options
        identity = secrets.token_hex(6)
        if options.out:  # A resumed run goes on under the same id.
            record = options.out / ".wandb-id"
            identity = record.read_text() if record.exists() else identity
            record.write_text(identity)
        try:
            run = wandb.init(
                mode=options.wandb,
                project=options.wandb_project,
                entity=options.wandb_entity,
                tags=options.wandb_tags,
                name=name,
                id=identity,
                resume="allow" if options.wandb == "online" else None,
                config=settings,
                dir=str(options.out) if options.out else (tempfile.gettempdir() if options.wandb == "online" else None),
                settings=wandb.Settings(console="off", silent=not options.progress),
            )
        except (wandb.errors.Error, ValueError) as error:
            raise BadInputError(f"Weights & Biases did not start: {error} Log in, or set wandb to offline.") from None
        self._exits.callback(lambda: run.finish(exit_code=self._exit_code))
        self._writers.append(lambda step, numbers: run.log(numbers, step=step))


def name_run(settings: Mapping[str, Any]) -> str:
    """Such as `diloco-h50-lenet5-n8-b32-lr0.003-seed0`."""
    strategy = settings["strategy"]
    model = settings["model"]
    parts = [
        strategy["name"],
        *(f"{key}{strategy[key]}" for key in ("h", "p") if key in strategy),
        *([model["name"].rstrip("/").rpartition("/")[2]] if isinstance(model, dict) else []),
        f"n{settings['num_nodes']}-b{settings['batch_size']}-lr{settings['lr']:g}-seed{settings['seed']}",
    ]
    return "-".join(parts)


def _numbers(tree: Any, path: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(tree, Mapping | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _numbers(value, f"{path}/{key}" if path else str(key))
    elif isinstance(tree, int | float):
        yield path, tree
