"""Stands in for psutil on a machine without it. A run in one process only asks how much memory is free."""

from pathlib import Path
from types import SimpleNamespace


def virtual_memory():
    return SimpleNamespace(available=_bytes("meminfo", "MemAvailable"))


class Process:
    def memory_info(self):
        return SimpleNamespace(rss=_bytes("self/status", "VmRSS"), vms=_bytes("self/status", "VmSize"))


def _bytes(file, key):
    lines = Path("/proc", file).read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))
