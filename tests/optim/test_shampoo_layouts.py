"""Shampoo on several nodes: dealt out under DDP, and as each node's own optimizer."""

import copy
import functools
import shutil

import pytest
import torch
from helpers import assert_same, cross_entropy, on_all, perceptron, plain_nodes, points, shards_of, train_nodes
from safetensors.torch import load_file
from test_reference import CASES, FOLDER, Network, shampoo, under
from torch.utils.data import TensorDataset

import farflung
from farflung import testing
from farflung.errors import BadInputError
from farflung.models.resnet import resnet20
from farflung.testing.problem import STEPS, plain_model, require_same_weights, run, stateful_model

pytestmark = pytest.mark.slow

SHAMPOO_CASES = {case["name"].removeprefix("shampoo_"): case for case in CASES if case["algorithm"] == "shampoo"}
EAGER = {"precondition_frequency": 2, "max_preconditioner_dim": 16}
SHAMPOO, SOAP = {"name": "shampoo", **EAGER}, {"name": "soap", **EAGER}


@pytest.fixture(scope="module")
def layouts():
    with testing.Layouts() as layouts:
        yield layouts


def check_case(name, workers, group_size, gather):
    """Four nodes equal one optimizer on the mean gradient, and send what the closed form says."""
    case = SHAMPOO_CASES[name]
    stored = load_file(FOLDER / "problem.safetensors") | load_file(FOLDER / case["file"])
    make, rates = shampoo(case["hyperparameters"], stored)["optimizer"], stored["lr"].tolist()
    inputs, labels, peak = stored["x"][: len(rates), :4], stored["y"][: len(rates), :4], max(rates)
    model = Network(under("init.", stored))
    result = run(
        farflung.DDP(shampoo_group_size=group_size, shampoo_gather=gather),
        workers,
        model=copy.deepcopy(model),
        train_data=lambda node, _: TensorDataset(inputs[:, node].flatten(0, 1), labels[:, node].flatten()),
        val_data=None,
        optimizer=make,
        batch_size=labels.shape[2],
        max_steps=len(rates),
        shuffle=False,
        lr=peak,
        schedule=lambda done: rates[done] / peak,
    )
    optimizer = make(model.parameters())
    for images, classes, rate in zip(inputs, labels, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        cross_entropy(model, (images.flatten(0, 1), classes.flatten())).backward()
        optimizer.step()
    assert_same(result.nodes, [model.state_dict()] * 4)
    row = sum(parameter.nbytes for parameter in model.parameters())
    assert result.summary["bytes_sent_per_node"] == len(rates) * row * (2 * 3 / 4 + (group_size - 1) / group_size)


@pytest.mark.parametrize("name", SHAMPOO_CASES)
def test_sharded_in_one_process_it_equals_one_optimizer(name):
    for group_size, gather in ((4, "updates"), (2, "parameters")):
        check_case(name, None, group_size, gather)


@pytest.mark.parametrize("gather", ["updates", "parameters"])
@pytest.mark.parametrize(
    ("group_size", "name"), [(1, "newton_adam_graft"), (2, "qr_corrected_plain"), (4, "eigen_adam_graft_beta3")]
)
def test_sharded_in_any_layout_it_equals_one_optimizer(group_size, name, gather, layouts):
    for workers in (None, *layouts.workers):
        check_case(name, workers, group_size, gather)


def test_nodes_that_are_dealt_no_block_take_part(layouts):
    options = {"model": lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(50, 3)), "max_steps": 4}
    options["optimizer"] = {"name": "shampoo", "precondition_frequency": 2, "epsilon": 1e-4}
    whole = run(farflung.DDP(shampoo_group_size=1), **options)
    require_same_weights(whole, run(farflung.DDP(), layouts.workers[2], **options), 1e-10, "with empty hands")


@pytest.mark.parametrize(
    ("dtype", "itemsize", "gather"), [("fp32", 4, "parameters"), ("bf16", 2, "updates"), ("fp16", 2, "parameters")]
)
def test_a_lossy_gather_sends_less_and_keeps_the_nodes_identical(dtype, itemsize, gather, layouts):
    options = {"model": plain_model, "optimizer": SHAMPOO | {"epsilon": 1e-4}, "max_steps": 4}
    strategy = farflung.DDP(shampoo_gather=gather, shampoo_gather_dtype=dtype)
    exact, alone = run(farflung.DDP(), **options), run(strategy, **options)
    numbers = sum(tensor.numel() for tensor in alone.consensus.values())
    assert alone.summary["bytes_sent_per_node"] == 4 * numbers * (2 * 8 + itemsize) * 3 / 4
    assert 0 < max((alone.consensus[name] - tensor).abs().max() for name, tensor in exact.consensus.items()) < 1e-3
    for workers in layouts.workers:
        spread = run(strategy, workers, **options)
        assert_same(spread.nodes, [alone.consensus] * 4, 0)
        assert spread.traffic == alone.traffic


def test_no_node_holds_much_more_than_its_share_of_resnet20s_preconditioner(layouts, tmp_path):
    options = {"optimizer": "shampoo", "dtype": "float32", "val_data": None, "batch_size": 2, "max_steps": 1}
    model = resnet20()
    data = TensorDataset(points(8, shape=(3, 8, 8)).tensors[0].float(), torch.arange(8))
    run(farflung.DDP(), layouts.workers[2], model=model, train_data=data, out=tmp_path, **options)

    def preconditioner_bytes(tensors):
        return sum(tensor.nbytes for key, tensor in tensors.items() if "factor" in key or "transform" in key)

    shares = [preconditioner_bytes(load_file(file)) for file in tmp_path.glob("checkpoints/*/nodes-*.safetensors")]
    alone = farflung.Shampoo(model.parameters())
    cross_entropy(model, data.tensors).backward()
    alone.step()
    stacks = [stack for state in alone.state.values() for key, stack in state.items() if key != "step"]
    assert len(shares) == 4
    assert sum(shares) == sum(map(preconditioner_bytes, stacks)) > 0
    assert max(shares) <= 1.3 / 4 * sum(shares)


@pytest.mark.parametrize("model", [stateful_model, plain_model])
@pytest.mark.parametrize(("optimizer", "group_size"), [(SHAMPOO, 4), (SOAP, 2)], ids=["shampoo", "soap"])
def test_resume_is_bit_identical_in_any_layout(model, optimizer, group_size, layouts, tmp_path):
    strategy = farflung.DDP(shampoo_group_size=group_size)
    options = {"model": model, "optimizer": optimizer, "dtype": "float32", "val_data": None}
    unbroken = run(strategy, layouts.workers[0], **options)
    run(strategy, layouts.workers[0], max_steps=7, schedule_steps=STEPS, out=tmp_path / "stopped", **options)
    for count, workers in enumerate((None, *layouts.workers), 1):
        folder = shutil.copytree(tmp_path / "stopped", tmp_path / str(count))
        resumed = run(strategy, workers, out=folder, resume=True, **options)
        assert_same(resumed.nodes, unbroken.nodes, 0)
        assert resumed.traffic == unbroken.traffic


INNER = pytest.mark.parametrize("method", ["eigen", "qr_corrected"])


def inner(method):
    """Small blocks have factors of full rank, whose eigenvectors are not arbitrary."""
    options = {"max_preconditioner_dim": 2, "precondition_frequency": 1, "start_preconditioning_step": 4}
    return functools.partial(farflung.Shampoo, lr=0.01, method=method, epsilon=1e-4, **options)


@INNER
@pytest.mark.parametrize(
    ("strategy", "outer"),
    [
        (farflung.FedAvg(h=4), None),
        (
            farflung.DiLoCo(h=4, outer_lr=0.7, outer_momentum=0.9),
            functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        ),
    ],
    ids=["fedavg", "diloco"],
)
def test_as_an_inner_optimizer_it_equals_one_per_node(strategy, outer, method):
    model, shards = perceptron(), shards_of(3)
    _, nodes = train_nodes(model, shards, strategy=strategy, optimizer=inner(method))
    assert_same(nodes, plain_nodes(model, shards, on_all(inner(method)), h=4, outer=outer))


@INNER
def test_under_gossip_it_equals_one_per_node(method):
    """Each node's state is that of a separate optimizer which is given only that node's gradients."""
    pairs = []

    def shadowed(parameters, **options):
        twins = [parameter.detach().clone() for parameter in parameters]
        ours, shadow = inner(method)(parameters, **options), inner(method)(twins)

        def follow(*_):
            for twin, parameter in zip(twins, parameters, strict=True):
                twin.grad = parameter.grad.clone()
            shadow.step()

        ours.register_step_pre_hook(follow)
        pairs.append((ours, shadow))
        return ours

    train_nodes(perceptron(), shards_of(4), strategy=farflung.DPSGD(), optimizer=shadowed)
    states = [[each.state_dict()["state"] for each in pair] for pair in pairs if pair[0].state]
    assert len({float(ours[0]["2x2"]["factor0"].sum()) for ours, _ in states}) == 4
    for ours, shadow in states:
        assert ours[0]["step"] == 6
        assert_same(ours, shadow, 0)


@pytest.mark.parametrize("optimizer", [SHAMPOO, SOAP], ids=["shampoo", "soap"])
@pytest.mark.parametrize(
    "strategy", [farflung.DiLoCo(h=4), farflung.FedAvg(h=4), farflung.DPSGD()], ids=["diloco", "fedavg", "dpsgd"]
)
def test_as_an_inner_optimizer_it_resumes(strategy, optimizer, tmp_path):
    options = {"model": plain_model, "optimizer": optimizer, "val_data": None, "schedule_steps": 6}
    run(strategy, max_steps=3, out=tmp_path, **options)
    resumed = run(strategy, max_steps=6, out=tmp_path, resume=True, **options)
    assert_same(resumed.nodes, run(strategy, max_steps=6, **options).nodes, 0)


def own_loop(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        cross_entropy(model, points(4, seed=step).tensors).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


@INNER
@pytest.mark.parametrize("strategy", ["ddp", "fedavg"])
def test_wrapped_it_equals_the_bare_optimizer_and_returns_to_saved_states(strategy, method):
    model, bare = perceptron(), perceptron()
    wrapped = farflung.wrap(model, inner(method)(model.parameters()), strategy)
    saved = {0: copy.deepcopy(wrapped.state_dict())}
    own_loop(model, wrapped, range(5))
    saved[5] = copy.deepcopy(wrapped.state_dict())
    expected = own_loop(model, wrapped, range(5, 8))
    assert_same(expected, own_loop(bare, inner(method)(bare.parameters()), range(8)))
    for step, state in saved.items():
        wrapped.load_state_dict(state)
        assert_same(own_loop(model, wrapped, range(step, 8)), expected, 0)


def test_ddp_does_not_drop_the_state_of_a_used_optimizer():
    model = perceptron()
    optimizer = farflung.Shampoo(model.parameters())
    own_loop(model, optimizer, [0])
    with pytest.raises(BadInputError, match="already has state"):
        farflung.wrap(model, optimizer, "ddp")
