"""Computes a step in the plain loop for a few nodes, to compare with what the fast paths give."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from farflung._util.randomness import generator
from farflung.engine.losses import Score
from farflung.nodes.nodes import Nodes

_NOISE_MARGIN = 4
# Rounding can tip a ReLU or a maximum, which leaves the loss alone and moves a gradient by a share of its size:
# up to the first on any node, and rarely, so on one node only, up to the second.
_COMMON_KINK, _LARGEST_KINK = 0.01, 0.25


class _Outcome(NamedTuple):
    """One node's step. `values` change smoothly with rounding, and `grads` need not."""

    values: dict[str, Tensor]
    grads: dict[str, Tensor]


class Check:
    """Runs each chosen node as it is, and with its weights shaken by a little more than rounding would.

    How far those differ shows how much this model amplifies rounding, and the tolerance grows with it. The shake goes
    both ways, since only one of them tips a ReLU that is on its edge.

    Args:
        run: one node's pass in the plain loop.
        undo: takes back all that the pass has changed, but the weights.
        precision: the coarsest type that the model computes in.
    """

    def __init__(
        self, nodes: Nodes, step: int, run: Callable[[int], Score], undo: Callable[[int], None], precision: torch.dtype
    ) -> None:
        self._nodes, self._eps, self.writes_weights = nodes, torch.finfo(precision).eps, False
        self._expected: dict[int, _Outcome] = {}
        self._noise: dict[int, dict[str, float]] = {}
        nodes.take_narrow()
        for row in checked_rows(nodes.rows, step):
            weights = nodes.weights(row).clone()
            try:
                plain = self._outcome(row, run(row), 0)
                self._expected[row] = _Outcome(*({k: v.clone() for k, v in part.items()} for part in plain))
                nodes.take_narrow()
                self.writes_weights |= not torch.equal(nodes.weights(row), weights)
                shake, moves = weights * self._shakes(weights, step), []
                for sign in (1, -1):
                    undo(row)
                    self._set_weights(row, weights + sign * shake)
                    moves.append(_distances(self._outcome(row, run(row), 0), self._expected[row]))
                self._noise[row] = {name: max(move[name] for move in moves) for name in moves[0]}
            finally:
                undo(row)
                self._set_weights(row, weights)

    def mismatch(self, scores: Score) -> str | None:
        """What differs, now that the fast paths have run the step."""
        eps, rough = self._eps, []
        for row, expected in self._expected.items():
            if not all(value.isfinite().all() for value in (expected.values["the loss"], *expected.grads.values())):
                continue  # An overflow, or a batch without labels.
            found_now = self._outcome(row, scores, self._nodes.rows.index(row))
            distances, noise = _distances(found_now, expected), self._noise[row]
            excess = {name: distances[name] - _NOISE_MARGIN * noise[name] for name in noise}
            norms = {name: _norm(grad) for name, grad in expected.grads.items()}
            # A single number may stay put by chance. Where the whole gradient is chaotic, none can be trusted.
            chaos = _NOISE_MARGIN * (max(noise[name] for name in norms) / (max(norms.values()) or 1)) ** 2
            where = f"on node {self._nodes.ids[row]}"
            for name, value in expected.values.items():
                # A buffer may hold a sum over whole images, which BatchNorm adds up naively in channels-last.
                rounding = eps ** (1 / 2 if name.startswith("the buffer") else 2 / 3)
                if not excess[name] <= (rounding + chaos) * (_norm(value) + 0.1):
                    return f"{name} differs by {distances[name]:.2g} {where}"
            floor = 0.01 * max(norms.values()) + eps**0.5
            share, name = max((excess[name] / (norm + floor) - chaos, name) for name, norm in norms.items())
            found = f"{name} differs by {distances[name] / (norms[name] or 1):.2g} of its size {where}"
            if not share <= (eps**0.5 if eps < 1e-10 else _LARGEST_KINK):  # In float64, nothing tips.
                return found
            rough += [found] * (share > max(eps**0.5, _COMMON_KINK))
        return rough[0] if len(rough) > 1 else None

    def _outcome(self, row: int, scores: Score, index: int) -> _Outcome:
        nodes = self._nodes
        values = {"the loss": scores.loss[index], "the count": scores.labels[index]}
        values |= {f"the buffer {name}": buffer.detach() for name, buffer in nodes.modules[row].named_buffers()}
        grads = zip(nodes.layout.names, nodes.layout.views(nodes.grads[row]), strict=True)
        return _Outcome(values, {f"the gradient of {name}": grad for name, grad in grads})

    def _shakes(self, weights: Tensor, step: int) -> Tensor:
        pattern = torch.rand(1021, generator=generator("check", step), dtype=torch.float32) * 2 - 1
        return (pattern * self._eps**0.8).to(weights).repeat(len(weights) // len(pattern) + 1)[: len(weights)]

    def _set_weights(self, row: int, weights: Tensor) -> None:
        self._nodes.weights(row).copy_(weights)
        self._nodes.round_narrow()


def checked_rows(rows: Sequence[int], step: int) -> list[int]:
    """One changes from check to check. The other is the last, which sees most of any state that nodes share."""
    return sorted({rows[step.bit_length() * 7 % max(1, len(rows) - 1)], rows[-1]})


def _distances(found: _Outcome, expected: _Outcome) -> dict[str, float]:
    ours = found.values | found.grads
    return {name: _distance(ours.get(name), value) for name, value in (expected.values | expected.grads).items()}


def _distance(found: Tensor | None, expected: Tensor) -> float:
    if found is None or found.shape != expected.shape:
        return torch.inf
    found, expected = _wide(found), _wide(expected)
    same = (found == expected) | (found.isnan() & expected.isnan())
    return _norm(torch.where(same, 0, found - expected).nan_to_num(torch.inf, torch.inf, torch.inf), False)


def _norm(tensor: Tensor, finite_only: bool = True) -> float:
    wide = _wide(tensor)
    return float(torch.linalg.vector_norm(wide.nan_to_num(0, 0, 0) if finite_only else wide))


def _wide(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.to(torch.promote_types(real.dtype, torch.float32))
