"""Weights of 16 bits keep the updates that are too small for them."""

import contextlib
import copy
from functools import partial

import pytest
import schedulefree
import torch
from helpers import FEATURES, assert_same, cross_entropy, perceptron, points, train
from torch import nn
from torch.utils.data import TensorDataset

import farflung
from farflung.nodes.layout import FlatLayout

STRATEGIES = {
    "ddp": "ddp",
    "own update": "demo",
    "mean": farflung.FedAvg(h=2),
    "outer step": farflung.DiLoCo(h=2, outer_lr=0.5, outer_momentum=0.5),
    "delayed": farflung.DiLoCo(h=3, delay=1, outer_lr=0.5, outer_momentum=0.5),
    "sampled": farflung.FedAvg(h=2, participation=0.5, compress="int8"),
    "gossip": "dpsgd",
    "asynchronous": farflung.FedBuff(h=2),
}
EACH = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
ONES = TensorDataset(torch.ones(16, FEATURES))


def at_one(dtype):
    """Below 1, bfloat16 has steps of 0.004."""
    model = nn.Linear(FEATURES, 2, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    return model


def total(model, batch):
    return model(batch[0]).sum(1).mean()


def assert_follows(narrow, wide):
    assert (wide < 0.98).all()
    assert narrow.itemsize == 2
    assert_same(narrow.float(), wide, 2**-8)


@EACH
def test_small_updates_add_up_as_in_float32(strategy):
    run = partial(train, train_data=ONES, loss=total, strategy=strategy, lr=5e-4, max_steps=60)
    assert_follows(*(run(at_one(dtype)).model.weight for dtype in (torch.bfloat16, torch.float32)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD])
def test_small_updates_add_up_in_your_own_loop(kind, dtype):
    def trained(dtype):
        model = at_one(dtype)
        inner = kind(model.parameters(), lr=1.5e-3 if kind is torch.optim.Adagrad else 2e-4)
        optimizer = farflung.wrap(model, inner, farflung.FedAvg(h=5))
        for _ in range(120):
            optimizer.zero_grad()
            total(model, [ONES.tensors[0].to(dtype)]).backward()
            optimizer.step()
        return model.weight

    assert_follows(trained(dtype), trained(torch.float32))


@EACH
def test_a_resume_keeps_what_rounding_has_cut_off(strategy, tmp_path):
    run = partial(train, perceptron(), points(32), dtype="bfloat16", strategy=strategy, lr=3e-4, max_steps=12)
    run(max_steps=3, out=tmp_path)
    assert_same(run(out=tmp_path, resume=True).model.state_dict(), run().model.state_dict(), 0)


@contextlib.contextmanager
def rows_of_16_bits():
    build = FlatLayout.__init__

    def narrow(self, *arguments):
        build(self, *arguments)
        self.row_dtype = self.dtype

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FlatLayout, "__init__", narrow)
        patch.setattr("farflung.runfolder.checkpoint.FORMAT_VERSION", 2)
        patch.setattr("farflung.config.recipes.FORMAT_VERSION", 1)
        yield


@EACH
def test_a_checkpoint_with_all_its_state_in_16_bits_goes_on(strategy, tmp_path):
    run = partial(train, train_data=ONES, loss=total, strategy=strategy, lr=5e-4, max_steps=60)
    with rows_of_16_bits():
        run(at_one(torch.bfloat16), max_steps=3, out=tmp_path)
    resumed = run(at_one(torch.bfloat16), out=tmp_path, resume=True)
    assert_follows(resumed.model.weight, run(at_one(torch.float32)).model.weight)


@pytest.mark.parametrize("strategy", ["ddp", farflung.DiLoCo(h=2), farflung.DiLoCo(h=2, aggregate="median")])
def test_gradients_and_changes_travel_in_16_bits(strategy):
    run = partial(train, perceptron(), points(32), strategy=strategy)
    narrow, wide = (run(dtype=dtype).summary["bytes_sent_per_node"] for dtype in ("bfloat16", "float32"))
    assert narrow == wide / 2


def test_a_forward_pass_may_change_narrow_weights():
    def clamping(model, batch):
        model[0].weight.data.clamp_(-0.125, 0.125)
        return cross_entropy(model, batch)

    result = train(
        perceptron(), points(32), dtype="bfloat16", strategy=farflung.FedAvg(h=2), loss=clamping, lr=1e-5, engine="loop"
    )
    assert result.model[0].weight.abs().max() == 0.125


@pytest.mark.parametrize("kind", [torch.optim.AdamW, schedulefree.AdamWScheduleFree])
def test_your_own_loop_resumes_with_what_rounding_has_cut_off(kind):
    def trained(steps, state=None):
        model = at_one(torch.bfloat16)
        optimizer = farflung.wrap(model, kind(model.parameters(), lr=5e-4), farflung.DiLoCo(h=4))
        if state:
            optimizer.load_state_dict(state)
        if hasattr(optimizer, "train"):
            optimizer.train()
        for _ in range(steps):
            total(model, [ONES.tensors[0].bfloat16()]).backward()
            optimizer.step()
        state = copy.deepcopy(optimizer.state_dict())
        if hasattr(optimizer, "eval"):
            optimizer.eval()
        return state

    assert_same(trained(7, trained(3))["model"], trained(10)["model"], 0)
    assert (trained(3)["model"]["weight"] < 1).all()
