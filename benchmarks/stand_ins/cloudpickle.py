"""Stands in for cloudpickle on a machine without it. A run in one process sends no code anywhere."""

from pickle import Pickler, dumps, loads

__all__ = ["Pickler", "dumps", "loads"]
