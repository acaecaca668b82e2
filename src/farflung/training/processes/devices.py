"""Which device a process trains on, and how."""

import contextlib
import os
from collections.abc import Iterator

import torch

from farflung.errors import BadInputError


def choose_device(name: str, dtype: torch.dtype) -> torch.device:
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() and dtype != torch.float64 else "cpu")
    kind, colon, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not (kind == "cuda" and index.isdecimal())):
        raise BadInputError(f"device cannot be {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}[kind]
    if int(index or 0) >= present:
        raise BadInputError(f"This machine has no device {name}. Leave device out to take the best there is.")
    if kind == "mps" and dtype == torch.float64:
        raise BadInputError("mps has no float64. Use the device cpu, or the dtype float32.")
    return torch.device(name.lower())


def choose_backend(asked: str | None, device: torch.device, local_processes: int) -> str:
    """NCCL where each process has a GPU to itself, and gloo elsewhere."""
    gpus = 0 if device.type != "cuda" else torch.cuda.device_count() if device.index is None else 1
    if asked == "nccl" and gpus < local_processes:
        raise BadInputError(
            f"nccl needs a GPU for each of this host's {local_processes} processes, but the run has {gpus}. "
            "Use the backend gloo, or fewer processes."
        )
    return asked or ("nccl" if gpus >= local_processes else "gloo")


def device_of_process(device: torch.device, local_rank: int) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return device


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats its results only with this.
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode("error")
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark
