"""The loss that a run uses when the user gives none."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from farflung.errors import BadInputError
from farflung.nodes.losses import SafeScore, Score

IGNORED_LABEL = -100
# Each module's first soft targets are checked. To check all would make the host wait for a GPU once per node.
_SEEN_PROBABILITIES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def default_loss(model: nn.Module, batch: Any, label_smoothing: float = 0.0) -> Any:
    """Cross-entropy for (inputs, targets), and `model(**batch).loss` for a dict."""
    if isinstance(batch, Mapping):
        if label_smoothing:
            raise BadInputError("label_smoothing cannot reach a loss that the model computes itself. Leave it out.")
        return _own_loss(model, batch)
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor)):
        raise BadInputError("A sample must be (input, target) or a dict. For others, pass loss=fn(model, batch).")
    inputs, targets = batch
    logits = classes_second(model(inputs), targets)
    if logits is None:
        raise BadInputError(
            f"The model's output has no single axis of class scores for {targets.dtype} targets of shape "
            f"{list(targets.shape)}. The default loss is cross-entropy; for another, pass loss=fn(model, batch)."
        )
    if not targets.is_floating_point():
        targets = classes = targets.long()
    elif model not in _SEEN_PROBABILITIES and ((targets < 0).any() or ((targets.sum(1) - 1).abs() > 0.02).any()):
        raise BadInputError(
            "The targets are not class probabilities, so the default cross-entropy does not suit them. "
            "For regression or several labels per sample, pass loss=fn(model, batch)."
        )
    else:
        _SEEN_PROBABILITIES.add(model)
        classes = targets.argmax(1)
    score = _with_accuracy(functional.cross_entropy(logits, targets, label_smoothing=label_smoothing), logits, classes)
    return SafeScore(*score)


def shifts_labels(model: nn.Module) -> bool:
    """Whether it is a causal language model, which predicts each label from the tokens before it."""
    names = (kind.__name__ for kind in type(model).__mro__)
    return getattr(model, "shifts_labels", False) or any(
        name.endswith(("ForCausalLM", "LMHeadModel")) for name in names
    )


def _own_loss(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, Tensor):
        raise BadInputError("For a dict batch, model(**batch) must have a .loss. Or pass loss=fn(model, batch).")
    if (labels := batch.get("labels")) is None:
        return loss
    if shifts_labels(model):
        return loss, (labels[..., 1:] != IGNORED_LABEL).sum()
    if labels.ndim == 1 and (logits := classes_second(output, labels)) is not None:
        return _with_accuracy(loss, logits, labels)
    return loss, (labels != IGNORED_LABEL).sum()


def _with_accuracy(loss: Tensor, logits: Tensor, classes: Tensor) -> Score:
    labels = (classes != IGNORED_LABEL).sum()
    return Score(loss, labels, (logits.detach().argmax(1) == classes).sum() / labels)


def classes_second(output: Any, targets: Tensor) -> Tensor | None:
    """A model's class scores as [batch, classes, ...], or None unless exactly one axis can be the classes."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim < 2:
        return None
    if targets.is_floating_point():
        fitting = [logits] if logits.shape == targets.shape else []
    else:
        layouts = [logits, logits.movedim(-1, 1)] if logits.ndim > 2 else [logits]
        fitting = [scores for scores in layouts if scores.shape[:1] + scores.shape[2:] == targets.shape]
    return fitting[0] if len(fitting) == 1 and fitting[0].shape[1] > 1 else None
