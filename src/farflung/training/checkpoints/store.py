"""One checkpoint's folder: checksummed files under a manifest."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from farflung.errors import BadInputError, require_format
from farflung.training.checkpoints.trees import decode, encode
from farflung.training.storage.files import write_tensors, write_text

FORMAT_VERSION = 1
MANIFEST, SHARED, WEIGHTS = "manifest.json", "shared", "model.safetensors"
_PART = re.compile(r"nodes-(\d+)-(\d+)\.(json|safetensors)")


class DamagedError(BadInputError):
    """A checkpoint's file is not what was written."""


def part_name(ids: range) -> str:
    return f"nodes-{ids[0]:05}-{ids[-1]:05}"


def nodes_in(file_name: str) -> range | None:
    match = _PART.fullmatch(file_name)
    return range(int(match[1]), int(match[2]) + 1) if match else None


def checkpoints_in(folder: Path) -> dict[int, "Checkpoint"]:
    """The finished checkpoints by step, oldest first."""
    steps = sorted(int(path.name[5:]) for path in folder.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return {step: Checkpoint.at(folder, step) for step in steps}


@dataclasses.dataclass
class Checkpoint:
    path: Path

    @classmethod
    def at(cls, folder: Path, step: int) -> "Checkpoint":
        return cls(folder / f"step-{step:08}")

    def write_trees(self, name: str, trees: Mapping[str, Any], device: torch.device) -> dict[str, str]:
        """Writes `name`.json and `name`.safetensors, and gives their checksums."""
        tensors: dict[str, Tensor] = {}
        index = {key: encode(tree, key, tensors, device) for key, tree in trees.items()}
        write_text(self.path / f"{name}.json", json.dumps(index))
        write_tensors(self.path / f"{name}.safetensors", tensors)
        return {file: self.checksum(file) for file in (f"{name}.json", f"{name}.safetensors")}

    @contextlib.contextmanager
    def reading_trees(self, name: str, device: torch.device) -> Iterator[Callable[[str], Any]]:
        """Gives a function that reads one tree by its key, so that only one need be in memory."""
        index = json.loads((self.path / f"{name}.json").read_bytes())
        with safetensors.safe_open(self.path / f"{name}.safetensors", "pt") as file:
            yield lambda key: decode(index[key], file.get_tensor, device)

    def write_manifest(self, content: Mapping[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, **content}
        write_text(self.path / MANIFEST, _manifest_text(content))

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        try:
            text = path.read_bytes().decode()
            content: dict[str, Any] = {key: value for key, value in json.loads(text).items() if key != "sha256"}
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
        except (OSError, ValueError, AttributeError, RecursionError):
            raise DamagedError(f"{path} is cut short or garbled") from None
        if text != _manifest_text(content):
            raise DamagedError(f"{path} does not match its checksum")
        require_format(self.path, content["format_version"], FORMAT_VERSION)
        if not all(
            nodes_in(name) or name in (WEIGHTS, f"{SHARED}.json", f"{SHARED}.safetensors") for name in content["files"]
        ):
            raise DamagedError(f"{path} lists a file that no checkpoint has")
        return content

    def checksum(self, name: str) -> str:
        with (self.path / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def verify(self, name: str) -> None:
        try:
            intact = self.checksum(name) == self.manifest["files"][name]
        except OSError as error:
            raise DamagedError(f"{self.path / name} cannot be read ({error.strerror})") from None
        if not intact:
            raise DamagedError(f"{self.path / name} does not match its checksum")

    def files_for(self, ids: range) -> list[str]:
        """The files that a process with these nodes reads."""
        spans = {name: nodes_in(name) or ids for name in self.manifest["files"]}
        return [name for name, span in spans.items() if span.start < ids.stop and ids.start < span.stop]


def _manifest_text(content: Mapping[str, Any]) -> str:
    checksum = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps({**content, "sha256": checksum}, indent=1) + "\n"
