"""How well the consensus model and the nodes' own do on held-out data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from farflung.comm.comm import Comm
from farflung.data.batching import Batcher
from farflung.data.held_out import HeldOut
from farflung.errors import BadInputError
from farflung.nodes.channels_last import use_channels_last
from farflung.nodes.consensus import Consensus
from farflung.nodes.default_loss import IGNORED_LABEL, classes_second, shifts_labels
from farflung.nodes.losses import Loss, score


class _Sums(NamedTuple):
    loss: float = 0.0
    labels: float = 0.0
    top1: float = 0.0
    top5: float = 0.0
    judged: float = 0.0
    samples: float = 0.0

    @classmethod
    def of(cls, parts: list["_Sums"]) -> "_Sums":
        return cls(*map(sum, zip(*parts, strict=True)))

    def means(self, prefix: str) -> dict[str, Any]:
        loss = self.loss / self.labels if self.labels else None
        return {f"{prefix}_loss": loss, f"{prefix}_accuracy": self.top1 / self.judged if self.judged else None}


class Evaluator:
    def __init__(
        self, consensus: Consensus, identical: bool, comm: Comm, loss: Loss, batcher: Batcher, batch_size: int
    ) -> None:
        self._consensus, self._model, self._comm = consensus, consensus.model, comm
        self._loss, self._batcher, self._batch_size = loss, batcher, batch_size
        self._needs_grad = False
        self._all_alike = identical and next(self._model.buffers(), None) is None

    def evaluate(
        self, data: HeldOut, prefix: str, most_nodes: int, each_node: bool, channels_last: bool
    ) -> dict[str, Any]:
        """The consensus model's metrics, and those of the nodes' own: their mean, and with `each_node` each one's."""
        comm = self._comm
        self._consensus.load_mean()
        sums = _Sums(*comm.start_total(self._sums(data, comm.share_of_work, channels_last), "evaluation").wait())
        if not sums.samples:
            raise BadInputError("val_data gave no samples.")
        metrics = sums.means(prefix) | {f"{prefix}_samples": round(sums.samples)}
        metrics[f"{prefix}_top5_accuracy"] = sums.top5 / sums.judged if sums.judged else None
        if shifts_labels(self._model) and sums.labels:
            metrics[f"{prefix}_perplexity"] = math.exp(min(sums.loss / sums.labels, 700))
        if count := min(most_nodes, comm.num_nodes):
            chosen = [index * comm.num_nodes // count for index in range(count)]
            own = [sums] * count if self._all_alike else self._nodes_sums(data, chosen, channels_last)
            metrics |= _Sums.of(own).means(f"node_{prefix}")
            if each_node:
                metrics[f"{prefix}_by_node"] = {str(n): part.means(prefix) for n, part in zip(chosen, own, strict=True)}
        return metrics

    def _nodes_sums(self, data: HeldOut, chosen: list[int], channels_last: bool) -> list[_Sums]:
        comm, latest, numbers = self._comm, None, list[float]()
        for node in chosen:
            # Right after a sync all nodes hold the same model, and one pass serves them all.
            if node in comm.ids and (self._consensus.load_node(node - comm.ids.start) or latest is None):
                latest = self._sums(data, slice(None), channels_last)
            numbers += latest if latest and node in comm.ids else _Sums()
        totals, width = comm.start_total(numbers, "evaluation").wait(), len(_Sums())
        return [_Sums(*totals[start : start + width]) for start in range(0, len(totals), width)]

    def _sums(self, data: HeldOut, share: slice, channels_last: bool) -> _Sums:
        if channels_last:
            undo = use_channels_last([self._model])
            try:
                return self._sums(data, share, channels_last=False)
            except RuntimeError:  # The model's evaluation branch may not take that format.
                pass
            finally:
                undo()
        outputs: list[Any] = []
        parts = []
        with torch.no_grad(), self._model.register_forward_hook(lambda *call: outputs.append(call[-1])):
            for batch, samples in data.batches(self._batch_size, self._batcher, share):
                loss, count = self._loss_of(batch, samples, outputs)
                answers = _right_answers(outputs[0], batch, shifts_labels(self._model)) if len(outputs) == 1 else None
                parts.append(_Sums(loss * count if count else 0, count, *(answers or (0, 0, 0)), samples))
        return _Sums.of(parts)

    def _loss_of(self, batch: Any, samples: int, outputs: list[Any]) -> tuple[float, float]:
        outputs.clear()
        try:
            with torch.set_grad_enabled(self._needs_grad):
                result = score(self._loss, self._model, batch, samples)
        except RuntimeError as error:
            if self._needs_grad or "require grad" not in str(error):
                raise
            self._needs_grad = True  # The loss takes derivatives itself, as a gradient penalty does.
            return self._loss_of(batch, samples, outputs)
        return result.loss.item(), result.labels.item()


def _right_answers(output: Any, batch: Any, shifted: bool) -> tuple[int, int, int] | None:
    """How many labels are the model's first choice, how many are in its first five, and of how many."""
    pair = isinstance(batch, list | tuple) and len(batch) == 2
    targets = batch.get("labels") if isinstance(batch, Mapping) else batch[1] if pair else None
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return None
    if shifted and isinstance(output, Mapping):
        logits, targets = output["logits"][:, :-1].movedim(-1, 1), targets[:, 1:]
    elif pair or targets.ndim == 1:  # Another sequence model may shift its labels, and only it knows how.
        logits = classes_second(output, targets)
    else:
        return None
    if logits is None:
        return None
    top5 = (logits.topk(min(5, logits.shape[1]), dim=1).indices == targets[:, None]).sum()
    return int((logits.argmax(1) == targets).sum()), int(top5), int((targets != IGNORED_LABEL).sum())
