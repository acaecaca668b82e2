"""What a loss function must give, and how that becomes a score."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from farflung.errors import BadInputError

Loss = Callable[[nn.Module, Any], Tensor | tuple[Tensor, Tensor | float]]
"""`loss(model, batch)` gives the mean loss, or that and the number of labels it is a mean over."""


class Score(NamedTuple):
    """A batch's mean loss, the count that it is a mean over, and its accuracy, which is NaN where unknown."""

    loss: Tensor
    labels: Tensor
    accuracy: Tensor

    def sums(self) -> tuple[Tensor, Tensor]:
        """Loss and accuracy times the count. A mean over no labels is NaN, and so may its gradient be."""
        if self.labels:
            return self.loss * self.labels, self.accuracy * self.labels
        return torch.zeros_like(self.loss), torch.zeros_like(self.accuracy)


class SafeScore(Score):
    """Has no labels only if its gradient is zero anyway, so a GPU need not be asked for the count."""

    def sums(self) -> tuple[Tensor, Tensor]:
        loss, accuracy = (mean.where(self.labels > 0, 0) * self.labels for mean in (self.loss, self.accuracy))
        return loss, accuracy


def check_loss(loss: Loss) -> None:
    if getattr(loss, "__module__", "").startswith("torch.nn."):
        name = getattr(loss, "__name__", f"{type(loss).__name__}()")
        raise BadInputError(
            "loss is called with the model and a batch. "
            f"Write loss=lambda model, batch: {name}(model(batch[0]), batch[1])."
        )


def score(loss: Loss, model: nn.Module, batch: Any, samples: int) -> Score:
    """Calls `loss`. The count is the number of samples unless it gives one."""
    result: Any = loss(model, batch)
    if isinstance(result, Score):
        return result
    mean, count = result if isinstance(result, tuple) and len(result) == 2 else (result, samples)
    if not isinstance(mean, Tensor) or mean.numel() != 1:
        found = f"shape {list(mean.shape)}" if isinstance(mean, Tensor) else type(mean).__name__
        raise BadInputError(f"The loss must be a tensor with one number, or (that, count), but it gave {found}.")
    if not (isinstance(count, numbers.Real) or (isinstance(count, Tensor) and count.numel() == 1)):
        raise BadInputError("The loss's second value must be one number, its count of labels. Or give the loss alone.")
    if mean.ndim:
        mean = mean.reshape(())
    unknown = torch.full((), torch.nan, dtype=torch.float32, device=mean.device)
    if isinstance(count, Tensor):
        return Score(mean, count.detach().reshape(()), unknown)
    return (SafeScore if count else Score)(mean, torch.full_like(unknown, float(count)), unknown)


def backward_steps(loss: Tensor) -> Iterator[Any]:
    """Each node of the autograd graph behind `loss`, once."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            yield step
