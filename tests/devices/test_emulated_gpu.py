"""What only an emulated GPU can show: the host's waits, the live bytes, and what NCCL is given."""

import gc
import os

import pytest
import torch
from children import in_child, on_ranks
from emulated_gpu import DeviceFault, Gpus
from helpers import perceptron, points, train
from torch import nn

import farflung
from farflung.models.gpt import GPT


def emulated(scenario):
    if isinstance(outcome := in_child(lambda: scenario(Gpus.install())), BaseException):
        raise outcome
    return outcome


def test_the_emulation_catches_a_tensor_that_was_left_on_the_host():
    with pytest.raises(DeviceFault):
        emulated(lambda gpus: torch.ones(2, device="cuda") + torch.ones(2))


@pytest.mark.slow
def test_the_host_never_waits_between_logged_steps():
    text = [{"input_ids": each, "labels": each} for each in torch.randint(11, (64, 8))]
    workloads = [
        {
            "model": "cnn",
            "data": "fashion-mnist-sample",
            "augment": "crop-flip",
            "mixup": 0.5,
            "val_size": 8,
            "val_interval": 50,
            "autocast": "bf16",
        },
        {"model": GPT(11, 8, width=8, depth=1), "train_data": text, "micro_batch_size": 2},
        {"model": GPT(11, 8, width=8, depth=1), "train_data": text},
    ]

    def scenario(gpus):
        def waits(steps, **options):
            gpus.waits.clear()
            sizes = {"num_nodes": 4, "batch_size": 4, "max_steps": steps, "log_interval": 50}
            farflung.train(device="cuda", clip_norm=1, progress=False, **sizes, **options)
            # What was put off is read when the last step is logged.
            return sorted(each.split("code ")[-1] for each in gpus.waits if "readback.py" not in each)

        for workload in workloads:
            for strategy in ("ddp", farflung.DiLoCo(h=2)):
                assert waits(12, strategy=strategy, **workload) == waits(4, strategy=strategy, **workload)

    emulated(scenario)


MEMORY_CASES = {
    "weights": {"model": "mlp", "num_nodes": 16, "strategy": {"name": "diloco", "h": 2}},
    "one node": {"model": "mlp", "num_nodes": 1, "optimizer": "adamw", "strategy": {"name": "diloco", "h": 100}},
    "shared weights": {"model": "mlp", "num_nodes": 16, "diagnostics_interval": 2},
    "codec": {"model": "mlp", "num_nodes": 8, "strategy": {"name": "diloco", "h": 2, "compress": "int4"}},
    "gossip": {"model": "mlp", "num_nodes": 8, "strategy": "dpsgd", "optimizer": "sgd"},
    "demo": {"model": "mlp", "num_nodes": 8, "strategy": "demo"},
    "shampoo": {"model": "mlp", "num_nodes": 1, "optimizer": {"name": "shampoo", "precondition_frequency": 4}},
    "sampled clients": {
        "model": "mlp",
        "num_nodes": 8,
        "max_steps": 12,
        "strategy": {"name": "fedavg", "h": 1, "participation": 0.5, "compress": "topk"},
    },
    "batched images": {"model": "cnn", "num_nodes": 4, "batch_size": 32},
    "autocast": {"model": "cnn", "num_nodes": 2, "batch_size": 64, "autocast": "bf16", "engine": "loop"},
    "recomputation": {"model": "resnet20", "num_nodes": 2, "batch_size": 16, "activation_checkpointing": True},
    "evaluation": {"model": "cnn", "num_nodes": 2, "val_batch_size": 400, "val_size": 400},
}


@pytest.mark.parametrize("case", MEMORY_CASES)
@pytest.mark.slow
def test_the_memory_estimate_lies_between_the_peak_and_a_quarter_more(case):
    options = {"device": "cuda", "max_steps": 4, "batch_size": 8, "val_size": 8, "progress": False}
    options |= {"data": "fashion-mnist-sample", "val_nodes": 0} | MEMORY_CASES[case]

    def scenario(gpus):
        gpus.free = 0
        farflung.train(memory_check=False, **options)
        peak = gpus.free = gpus.peak
        gc.collect()
        with pytest.raises(farflung.BadInputError, match="set memory_check to false"):
            farflung.train(**options)
        gpus.free, gpus.cached = peak, peak // 4
        farflung.train(**options | {"max_steps": 2})

    emulated(scenario)


def test_a_run_that_no_gpu_could_hold_is_refused_before_one_is_opened():
    def scenario(gpus):
        gpus.total = 10_000_000
        with pytest.raises(
            farflung.BadInputError, match=r"16 nodes need at least .* a cuda device of this machine has"
        ):
            farflung.train("mlp", device="cuda", num_nodes=32, processes=2, progress=False)
        return gpus.opened

    assert emulated(scenario) == set()


def test_each_process_takes_its_own_gpu_and_nccl_follows_the_interface():
    def scenario(rank):
        gpus, os.environ["LOCAL_RANK"] = Gpus.install(), "0"  # As under two launchers on one host.
        train(perceptron(), points(64), device="cuda")
        names = ("NCCL_SOCKET_IFNAME", "TORCH_NCCL_BLOCKING_WAIT")
        return gpus.opened, {tuple(map(each.get, names)) for each in gpus.groups.values()}

    assert on_ranks(scenario) == [({0}, {("=lo", "1")}), ({1}, {("=lo", "1")})]


def test_a_single_visible_gpu_for_each_task_is_enough_for_nccl():
    def scenario(rank):
        gpus, os.environ["CUDA_VISIBLE_DEVICES"] = Gpus.install(1), str(rank)
        train(perceptron(), points(64), device="cuda")
        return len(gpus.groups)

    assert on_ranks(scenario) == [1, 1]


def test_running_out_of_memory_in_a_collective_is_no_lost_peer():
    def scenario(rank):
        def full(*call, **options):
            raise torch.OutOfMemoryError("CUDA out of memory")

        Gpus.install()
        torch.distributed.all_reduce = full
        train(perceptron(), points(64), device="cuda")

    assert all("out of memory" in str(each) and "peer" not in str(each) for each in on_ranks(scenario))


def test_validation_seeds_the_gpu():
    def noisy(model, batch):
        return nn.functional.cross_entropy(model(batch[0] + torch.randn_like(batch[0])), batch[1])

    def scenario(gpus):
        result = train(perceptron(), points(64), points(16), device="cuda", loss=noisy, lr=0.0, val_interval=2)
        return {row["val_loss"] for row in result.metrics if "val_loss" in row}

    assert len(emulated(scenario)) == 1
