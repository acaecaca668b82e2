"""`wrap` under Hugging Face's Trainer, accelerate and Lightning, on two processes, against the plain loop."""

from functools import partial

import pytest
import torch
from children import on_ranks
from helpers import assert_same, cross_entropy, on_all, perceptron, plain_nodes, shards_of
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

import farflung

ADAMW, STRATEGY = partial(torch.optim.AdamW, lr=0.05), farflung.DiLoCo(h=4, outer_lr=0.7, outer_momentum=0.9)
OUTER = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def dealt_in_turn():
    """The samples in the order in which accelerate hands each node its own shard."""
    shards = shards_of(2)
    return [shard[start + index] for start in range(0, 24, 4) for shard in shards for index in range(4)]


def with_accelerate(folder, rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = perceptron()
    optimizer = farflung.wrap(model, ADAMW(model.parameters()), STRATEGY)
    parallel, prepared, loader = accelerator.prepare(model, optimizer, DataLoader(dealt_in_turn(), batch_size=4))
    for batch in loader:
        prepared.zero_grad()
        accelerator.backward(cross_entropy(parallel, batch))
        prepared.step()
    return model, optimizer


def with_trainer(folder, rank):
    from transformers import Trainer, TrainingArguments

    class Scoring(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = perceptron()

        def forward(self, inputs, labels):
            return {"loss": cross_entropy(self.inner, (inputs, labels))}

    class InOrder(Trainer):
        def _get_train_sampler(self, *arguments):
            return SequentialSampler(self.train_dataset)

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=6,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        average_tokens_across_devices=False,
        save_strategy="no",
        report_to="none",
    )
    model, samples = Scoring(), [{"inputs": inputs, "labels": label} for inputs, label in dealt_in_turn()]
    optimizer = farflung.wrap(model, ADAMW(model.parameters()), STRATEGY)
    trainer = InOrder(model, arguments, train_dataset=samples, optimizers=(optimizer, None))
    trainer.train()
    trainer.save_model()
    return model.inner, optimizer


def with_lightning(folder, rank):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = perceptron()

        def training_step(self, batch):
            return cross_entropy(self.inner, batch)

        def configure_optimizers(self):
            return farflung.wrap(self, ADAMW(self.parameters()), STRATEGY)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, use_distributed_sampler=False, **quiet
    )
    trainer.fit(module := Module(), DataLoader(shards_of(2)[rank], batch_size=4))
    return module.inner, trainer.optimizers[0]


@pytest.mark.slow
@pytest.mark.parametrize("framework", [with_accelerate, with_trainer, with_lightning])
def test_each_node_equals_the_plain_loop(framework, tmp_path):
    def run(rank):
        model, optimizer = framework(str(tmp_path), rank)
        return model.state_dict(), optimizer.bytes_sent_per_node

    outcomes = on_ranks(run, agent="frameworks")
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    expected = plain_nodes(perceptron(), shards_of(2), on_all(ADAMW), h=4, outer=OUTER)
    row = sum(parameter.nbytes for parameter in perceptron().parameters())
    assert_same(outcomes, [(node, float(row)) for node in expected])
