"""The run folder's files."""

import contextlib
import itertools
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from farflung.errors import BadInputError
from farflung.training.checkpoints.store import checkpoints_in
from farflung.training.storage.files import flush, to_json, write_tensors, write_text, writing

FORMAT_VERSION = 1

CONFIG, METRICS, SUMMARY, MODEL, CHECKPOINTS = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "model.safetensors",
    "checkpoints",
)
PARTITION, TRAFFIC, ASKED = "partition.json", "traffic.jsonl", ".asked.json"
_MOST_CONFIG_BYTES = 256_000


class RunFolder:
    """Processes that see the same folder have one `keeper` among them. The others' writes here do nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self.keeper = False

    def holds_a_run(self) -> bool:
        return any((self.path / name).exists() for name in (CONFIG, METRICS, SUMMARY, MODEL, CHECKPOINTS))

    def require_no_result(self) -> None:
        """Starting from the first step would write over weights that no checkpoint holds."""
        if (self.path / MODEL).exists():
            raise BadInputError(
                f"{self.path} holds trained weights, but no checkpoint to resume from. "
                f"Start a new run from them with --init-from {self.path} (init_from= in Python)."
            )

    def read_config(self) -> dict[str, Any]:
        """The stored settings, or nothing if there are none."""
        try:
            with (self.path / CONFIG).open("rb") as file:
                config = yaml.safe_load(file.read(_MOST_CONFIG_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, yaml.YAMLError, RecursionError):
            config = None
        if not isinstance(config, dict):
            raise BadInputError(f"{self.path / CONFIG} is damaged. Restore it, or start a new run with init_from.")
        return config

    def write_config(self, settings: Mapping[str, Any]) -> None:
        if self.keeper:
            recipe: dict[str, Any] = {"format_version": FORMAT_VERSION, **flatten_settings(settings)}
            # In a recipe's paths, a single dollar sign starts an environment variable.
            recipe |= {key: recipe[key].replace("$", "$$") for key in ("data_dir", "init_from") if recipe[key]}
            write_text(self.path / CONFIG, yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))

    def write_partition(self, class_counts: list[list[int]] | None) -> None:
        if self.keeper and class_counts:
            write_text(self.path / PARTITION, to_json({"format_version": FORMAT_VERSION, "class_counts": class_counts}))

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        self._append(METRICS, to_json(row))

    def append_traffic(self, lines: str) -> None:
        self._append(TRAFFIC, lines)

    def _append(self, name: str, text: str) -> None:
        if self.keeper and text:
            with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
                file.write(text)

    def flush_logs(self) -> None:
        for path in self._logs():
            flush(path)

    def _logs(self) -> list[Path]:
        return [path for name in (METRICS, TRAFFIC) if (path := self.path / name).exists()]

    def write_result(self, weights: Mapping[str, Tensor], summary: Mapping[str, Any]) -> None:
        if self.keeper:
            write_tensors(self.path / MODEL, weights)
            write_text(self.path / SUMMARY, to_json(summary, indent=2))

    def rewind(self, step: int) -> None:
        """Puts the folder back to where it stood after `step`. Later checkpoints are set aside, not deleted."""
        if not self.keeper:
            return
        with writing(self.path):
            for leftover in self.checkpoints.glob(".*.partial"):
                shutil.rmtree(leftover)
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            if later := [checkpoint.path for at, checkpoint in checkpoints_in(self.checkpoints).items() if at > step]:
                aside = next(
                    path for n in itertools.count(1) if not (path := self.checkpoints / f"set-aside-{n}").exists()
                )
                aside.mkdir()
                for name in (METRICS, TRAFFIC, SUMMARY, MODEL):
                    if (self.path / name).exists():
                        shutil.copy(self.path / name, aside)
                for path in reversed(later):
                    path.rename(aside / path.name)
            for name in (SUMMARY, MODEL):
                (self.path / name).unlink(missing_ok=True)
            for path in self._logs():
                lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
                write_text(path, "".join(line for line in lines if step and _step_of(line) <= step))

    def abandon(self) -> None:
        """Frees the folder after a run that failed before its first step, so that it can be tried again."""
        if self.keeper:
            for name in (CONFIG, METRICS, TRAFFIC):
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()


def _step_of(line: str) -> float:
    """Infinite for a line that a crash has cut short."""
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, TypeError, KeyError):
        return math.inf


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested choices as the command line spells them: `strategy: diloco`, then `strategy.h: 50`."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and isinstance(value.get("name"), str):
            flat[prefix + key] = value["name"]
            flat |= flatten_settings({k: v for k, v in value.items() if k != "name"}, f"{prefix}{key}.")
        elif value is not None or key not in ("loss", "collate"):
            flat[prefix + key] = value
    return flat
