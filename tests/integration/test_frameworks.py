"""`wrap` under Hugging Face's Trainer, accelerate and Lightning, on two processes, against the plain loop.

The rounds have 4 steps, so the saves after steps 3 and 6 are in mid-round.
"""

import copy
import gc
import shutil
import warnings
from functools import partial

import pytest
import torch
from helpers import CLASSES, FEATURES, assert_same, cross_entropy, on_all, plain_nodes, points, seeded, shards_of
from ranks import run_on_ranks
from safetensors.torch import load_file
from torch import distributed, nn
from torch.utils.data import DataLoader, SequentialSampler

import farflung
from farflung.frameworks import checkpointing

pytestmark = pytest.mark.slow

ADAMW = partial(torch.optim.AdamW, lr=0.05)
STRATEGY = farflung.DiLoCo(h=4, outer_lr=0.7, outer_momentum=0.9)
OUTER = partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def network():
    def build():
        return nn.Sequential(nn.Linear(FEATURES, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, CLASSES))

    return seeded(build)


def rate(done):
    return 0.9**done


def nodes_after(steps):
    return plain_nodes(network(), shards_of(2), on_all(ADAMW), h=4, outer=OUTER, steps=steps, schedule=rate)


def consensus_after(steps):
    first, second = nodes_after(steps)
    return {name: ((first[name] + second[name]) / 2).to(first[name].dtype) for name in first}


def wrapped(model, strategy=STRATEGY):
    optimizer = farflung.wrap(model, ADAMW(model.parameters()), strategy)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)


def plain(weights):
    return {name.removeprefix("module.").removeprefix("inner."): each.clone() for name, each in weights.items()}


def own_weights(optimizer):
    return plain(optimizer.state_dict()["model"])


def assert_trained(optimizer, rank):
    assert_same(own_weights(optimizer), nodes_after(6)[rank])
    assert optimizer.bytes_sent_per_node == sum(parameter.nbytes for parameter in network().parameters())


def dealt_in_turn():
    """The samples in the order in which accelerate hands each node its own shard."""
    shards = shards_of(2)
    return [shard[start + index] for start in range(0, 24, 4) for shard in shards for index in range(4)]


def with_accelerate(folder, rank):
    from accelerate import Accelerator

    gc.freeze()

    def run(saves=(), resume=None, trains=True, **options):
        accelerator = Accelerator(cpu=True, **options)
        model = network()
        optimizer, scheduler = wrapped(model)
        accelerator.register_for_checkpointing(scheduler)
        parallel, prepared, loader = accelerator.prepare(model, optimizer, DataLoader(dealt_in_turn(), batch_size=4))
        if resume:
            accelerator.load_state(resume)
        if not trains:
            return None
        for batch in list(loader)[optimizer.steps :]:
            prepared.zero_grad()
            accelerator.backward(cross_entropy(parallel, batch))
            prepared.step()
            scheduler.step()
            if optimizer.steps in saves:
                accelerator.save_state(folder / str(optimizer.steps))
        accelerator.wait_for_everyone()
        assert_trained(optimizer, rank)
        return plain(model.state_dict())

    unbroken = run()
    assert_same(run(saves=[3]), unbroken, 0)
    assert_same(plain(load_file(folder / "3" / "model.safetensors")), consensus_after(3))
    assert_same(run(resume=folder / "3"), unbroken, 0)
    assert_same(run(resume=folder / "3", device_placement=False), unbroken, 0)

    checkpointing.PATIENCE_SECONDS = 0.1
    if rank == 0:
        with pytest.warns(UserWarning, match="Not every process has come to this save"):
            run(saves=[2])
        run(resume=folder / "2", trains=False)
    else:
        run()
        with pytest.raises(farflung.BadInputError, match=r"node-1\.safetensors is missing"):
            run(resume=folder / "2", trains=False)


def with_trainer(folder, rank):
    import transformers
    from transformers import Trainer, TrainerCallback, TrainingArguments

    gc.freeze()
    # On several CPU processes, transformers 4.56 loads any optimizer to "cpu:0", which torch.load does not know.
    torch.serialization.register_package(99, lambda _: None, lambda data, place: data if place == "cpu:0" else None)

    class Scoring(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, inputs, labels):
            return {"loss": cross_entropy(self.inner, (inputs, labels))}

    class InOrder(Trainer):
        def _get_train_sampler(self, *arguments):
            return SequentialSampler(self.train_dataset)

    class Watching(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **given):
            self.first_weights = vars(self).get("first_weights") or plain(model.state_dict())
            self.counts_all_tokens = args.average_tokens_across_devices

    class SavingAtStep2(TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            control.should_save = state.global_step == 2

    samples = [{"inputs": inputs, "labels": label} for inputs, label in dealt_in_turn()]

    def make(name, strategy=STRATEGY, **options):
        usual = {"use_cpu": True, "per_device_train_batch_size": 4, "max_steps": 6, "max_grad_norm": 0}
        usual |= {"save_steps": 3, "report_to": "none", "disable_tqdm": True}
        arguments = TrainingArguments(str(folder / name), **usual | options)
        model = Scoring()
        optimizers = wrapped(model, strategy)
        trainer = InOrder(model, arguments, train_dataset=samples, eval_dataset=samples, optimizers=optimizers)
        return trainer, optimizers[0]

    def run(name, resume=None, callback=None, **options):
        trainer, optimizer = make(name, **options)
        if callback:
            trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=resume and str(folder / resume))
        distributed.barrier()
        assert_trained(optimizer, rank)
        return trainer, (plain(trainer.model.state_dict()), own_weights(optimizer))

    def saved(name):
        return plain(load_file(folder / name / "model.safetensors"))

    trainer, unbroken = run("unbroken", save_strategy="no")
    assert_same(unbroken[0], consensus_after(6))
    if rank == 0:
        trainer.save_model()
        assert_same(saved("unbroken"), unbroken[0], 0)

    # A second `train` goes on from each node's own weights.
    watching = Watching()
    trainer.add_callback(watching)
    trainer.train()
    assert_same(watching.first_weights, unbroken[1], 0)
    assert not watching.counts_all_tokens
    assert trainer.args.average_tokens_across_devices

    assert_same(run("saving")[1], unbroken, 0)
    assert_same(saved("saving/checkpoint-3"), consensus_after(3))
    assert_same(run("resumed", resume="saving/checkpoint-3")[1], unbroken, 0)
    assert_same(run("finished", resume="saving/checkpoint-6")[1], unbroken, 0)

    # The best model is the one of step 3, whose loss is the higher.
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "save_total_limit": 1}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    for name, options in {"steps": {"save_total_limit": 2}, "best": {"save_strategy": "best"}}.items():
        trainer, (weights, own) = run(name, **best | options)
        loads_best = name == "steps" or int(transformers.__version__.split(".")[0]) >= 5  # Version 4 forgets to.
        assert_same(weights, consensus_after(3 if loads_best else 6))
        assert_same(own, unbroken[1], 0)
        trainer.model.inner.load_state_dict(consensus_after(3))
        loss = cross_entropy(trainer.model.inner.eval(), torch.utils.data.default_collate(dealt_in_turn()))
        assert trainer.state.best_metric == pytest.approx(loss.item())
        assert_same(run("resumed", resume=f"{name}/checkpoint-3")[1], unbroken, 0)
    assert [each.name for each in (folder / "best").iterdir()] == ["checkpoint-3"]

    # Without a shared disk, a copy of the checkpoint of rank 0 is enough.
    run(f"host{rank}")
    shutil.copytree(folder / "host0" / "checkpoint-3", folder / f"copy{rank}")
    assert_same(run(f"host{rank}", resume=f"copy{rank}")[1], unbroken, 0)

    run("asked", callback=SavingAtStep2(), save_strategy="no")
    assert_same(saved("asked/checkpoint-2"), consensus_after(2))
    assert_same(run("resumed", resume="asked/checkpoint-2")[1], unbroken, 0)

    run("light", save_only_model=True)
    assert_same(saved("light/checkpoint-3"), consensus_after(3))
    assert not [*folder.glob("light/*/farflung-*")]
    with pytest.warns(UserWarning, match="has no optimizer"):
        make("resumed")[0].train(resume_from_checkpoint=str(folder / "light/checkpoint-3"))

    with pytest.warns(UserWarning, match="Set max_grad_norm=0"):
        make("ddp", farflung.DDP(), max_grad_norm=1, save_strategy="no")[0].train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*max_grad_norm")
        make("clipped", max_grad_norm=1, save_strategy="no")[0].train()


def with_lightning(folder, rank):
    import lightning
    from lightning.pytorch.accelerators import XLAAccelerator
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

    gc.freeze()
    XLAAccelerator.is_available = staticmethod(lambda: False)  # With torch-xla installed, it would look for TPUs.

    class Module(lightning.LightningModule):
        def __init__(self, fails_at=None):
            super().__init__()
            self.inner = network()
            self.fails_at = fails_at
            self.validated = []

        def train_dataloader(self):
            """An epoch has 3 steps, since Lightning resumes a plain loader only from its start."""
            samples = list(shards_of(2)[rank])
            return DataLoader(samples[12 * self.current_epoch :][:12] or samples, batch_size=4)

        def training_step(self, batch):
            if self.global_step == self.fails_at:
                raise ZeroDivisionError
            return cross_entropy(self.inner, batch)

        def val_dataloader(self):
            return DataLoader(points(4), batch_size=4)

        def validation_step(self, batch):
            self.validated.append(copy.deepcopy(self.inner.state_dict()))

        def configure_optimizers(self):
            optimizer, scheduler = wrapped(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def make(*callbacks, validates=False):
        usual = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
        usual |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        usual |= {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}
        return lightning.Trainer(
            callbacks=list(callbacks), enable_checkpointing=bool(callbacks), limit_val_batches=int(validates), **usual
        )

    def run(trainer, resume=None):
        module = Module()
        trainer.fit(module, ckpt_path=resume and folder / resume)
        assert_trained(trainer.optimizers[0], rank)
        return plain(module.state_dict()), own_weights(trainer.optimizers[0])

    def saved(name):
        return plain(torch.load(folder / name, weights_only=True)["state_dict"])

    trainer = make()
    unbroken = run(trainer)
    assert_same(unbroken[0], consensus_after(6))
    trainer.save_checkpoint(folder / "end.ckpt")
    assert_same(saved("end.ckpt"), unbroken[0], 0)
    assert_same(plain(trainer.lightning_module.state_dict()), unbroken[0], 0)
    assert_same(run(make(), resume="end.ckpt"), unbroken, 0)

    whole = ModelCheckpoint(folder, "whole-{step}", save_top_k=-1)
    light = ModelCheckpoint(folder, "light-{step}", save_top_k=-1, save_weights_only=True, every_n_train_steps=1)
    trainer = make(whole, light, validates=True)
    assert_same(run(trainer), unbroken, 0)
    assert_same(trainer.lightning_module.validated, [consensus_after(3), consensus_after(6)])
    assert_same(saved("whole-step=3.ckpt"), consensus_after(3))
    assert_same(saved("light-step=2.ckpt"), consensus_after(2))
    assert_same(run(make(), resume="whole-step=3.ckpt"), unbroken, 0)

    with pytest.warns(UserWarning, match="only node 0's state"), pytest.raises(ZeroDivisionError):
        make(OnExceptionCheckpoint(folder, "failed")).fit(Module(fails_at=2))
    assert_same(saved("failed.ckpt"), nodes_after(2)[0])


@pytest.mark.parametrize("framework", [with_accelerate, with_trainer, with_lightning])
def test_it_trains_as_the_plain_loop_saves_the_consensus_and_resumes_every_node(framework, tmp_path):
    run_on_ranks(partial(framework, tmp_path), agent="frameworks")
