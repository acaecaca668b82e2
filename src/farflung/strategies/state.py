"""Stages' state as plain trees of tensors and numbers, and back."""

from typing import Any

from torch import Tensor

from farflung.comm.ledger import InFlight, Ledger
from farflung.comm.transport import Pending
from farflung.errors import BadInputError

_ARRIVED = "<arrived>"


def export_shared(value: Any) -> Any:
    """Waits for messages in flight, and asks objects for their `state_dict`."""
    if isinstance(value, InFlight) and not value.awaited:
        return {_ARRIVED: value.peek(), "round": [value.step, value.ticket]}
    if isinstance(value, Pending):
        return {_ARRIVED: value.wait()}
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, dict):
        return {key: export_shared(item) for key, item in value.items()}
    return type(value)(map(export_shared, value)) if type(value) in (list, tuple) else value


def import_shared(current: Any, saved: Any, ledger: Ledger) -> Any:
    """`saved`, written into `current` where it fits, so that views of a tensor stay valid."""
    if hasattr(current, "load_state_dict"):
        current.load_state_dict(saved)
        return current
    if isinstance(saved, Tensor):
        return current.copy_(saved) if _fits(current, saved.shape, saved) else saved.clone()
    if isinstance(saved, dict) and _ARRIVED in saved:
        arrived = saved[_ARRIVED].clone()
        return InFlight(lambda: arrived, ledger, *saved["round"]) if "round" in saved else Pending(lambda: arrived)
    if isinstance(saved, dict):
        return {key: import_shared(_child(current, key), item, ledger) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(import_shared(_child(current, index), item, ledger) for index, item in enumerate(saved))
    return saved


def export_row(value: Any, row: int, rows: int) -> Any:
    """One node's slice of a tree of [K, ...] tensors. An object may hand out and take back its own rows."""
    if hasattr(value, "export_row"):
        return value.export_row(row)
    if isinstance(value, Pending):
        return {_ARRIVED: export_row(value.wait(), row, rows)}
    if isinstance(value, dict):
        return {key: export_row(item, row, rows) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(export_row(item, row, rows) for item in value)
    if value is None or (isinstance(value, Tensor) and value.shape[:1] == (rows,)):
        return None if value is None else value[row]
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise BadInputError(
        f"A stage's per_node state must be tensors with a first axis of {rows} nodes, but it holds {found}. "
        "Put what is the same on all nodes in shared."
    )


def import_row(current: Any, saved: Any, row: int, rows: int) -> Any:
    """`current` with one node's slice replaced, grown to the form of `saved` where it differs."""
    if hasattr(current, "import_row"):
        current.import_row(row, saved)
        return current
    if isinstance(saved, Tensor):
        whole = current if _fits(current, (rows, *saved.shape), saved) else saved.new_empty(rows, *saved.shape)
        whole[row] = saved
        return whole
    if isinstance(saved, dict) and _ARRIVED in saved:
        arrived = import_row(current.wait() if isinstance(current, Pending) else None, saved[_ARRIVED], row, rows)
        return Pending(lambda: arrived)
    if isinstance(saved, dict):
        return {key: import_row(_child(current, key), item, row, rows) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(import_row(_child(current, index), item, row, rows) for index, item in enumerate(saved))
    return saved


def _fits(current: Any, shape: tuple[int, ...], saved: Tensor) -> bool:
    return isinstance(current, Tensor) and current.shape == shape and current.dtype == saved.dtype


def _child(tree: Any, key: Any) -> Any:
    if isinstance(tree, dict):
        return tree.get(key)
    return tree[key] if isinstance(tree, list | tuple) and isinstance(key, int) and key < len(tree) else None
