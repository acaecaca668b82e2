"""`wrap` in the loops that people write."""

import copy
import gc
import warnings
from functools import partial

import pytest
import safetensors.torch
import schedulefree
import torch
from children import on_ranks
from closed_forms import IN_LOCK_STEP
from helpers import assert_same, cross_entropy, on_all, perceptron, plain_nodes, points, shards_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import farflung
from farflung import FedAvg
from farflung.optim.muon import MuonWithAdamW

SGD = partial(torch.optim.SGD, lr=0.1)


def loop(model, optimizer, steps=range(6), before=lambda done: None):
    shard = shards_of()[getattr(optimizer, "node", 0)]
    for done in steps:
        before(done)
        optimizer.zero_grad()
        cross_entropy(model, shard[4 * done : 4 * done + 4]).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def wrapped(strategy, make=SGD, model=None, **options):
    model = model or perceptron()
    return model, farflung.wrap(model, make(model.parameters()), strategy, **options)


def plain(make=SGD, model=None):
    model = model or perceptron()
    return model, make(model.parameters())


def outcomes_of(function):
    outcomes = on_ranks(function)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def test_the_model_is_saved_and_loaded_as_a_plain_one_is(tmp_path):
    model, optimizer = wrapped("sparta")  # It keeps no weights of its own, which the model's file would lack.
    trained = loop(model, optimizer, range(3))
    safetensors.torch.save_model(model, tmp_path / "model")
    ahead = loop(model, optimizer, range(3, 6))
    safetensors.torch.load_model(model, tmp_path / "model")
    assert_same(model.state_dict(), trained, 0)
    assert_same(loop(model, optimizer, range(3, 6)), ahead, 0)


def test_weights_that_were_cut_loose_are_taken_over():
    def run(model, optimizer):
        def cut(done):
            model.to("cpu:0")[0].weight.data = model[0].weight.data.clamp(-0.2, 0.2)

        return loop(model, optimizer, before=cut)

    assert_same(run(*wrapped(FedAvg(h=2))), run(*plain()))
    model, optimizer = wrapped("ddp")
    model.float()
    with pytest.raises(farflung.RunFailedError, match="Move and cast the model first"):
        optimizer.step()


def test_an_optimizer_keeps_its_modes_and_mixed_weights_their_types():
    def run(model, optimizer):
        optimizer.train()
        loop(model, optimizer)
        optimizer.eval()
        return model.state_dict()

    make = partial(schedulefree.AdamWScheduleFree, lr=0.05)
    assert_same(run(*wrapped("ddp", make)), run(*plain(make)))

    def mixed():
        model = perceptron()
        model[2].float().register_forward_pre_hook(lambda layer, inputs: inputs[0].float())
        return model

    assert_same(loop(*wrapped(FedAvg(h=2), model=mixed())), loop(*plain(model=mixed())), 1e-6)


@pytest.mark.parametrize("make", [torch.optim.LBFGS, torch.optim.SparseAdam])
def test_an_optimizer_that_cannot_work_is_refused(make):
    with pytest.raises(farflung.BadInputError, match="cannot be used"):
        wrapped("fedavg", make)


def test_two_optimizers_may_not_divide_one_wrapped_model_but_it_may_be_wrapped_again():
    model = perceptron()
    first = farflung.wrap(model, SGD(model[0].parameters()))
    with pytest.raises(farflung.BadInputError, match="Two wrapped optimizers"):
        farflung.wrap(model, SGD(model[2].parameters()))
    assert_same(loop(*wrapped("fedavg", model=model)), loop(*plain()))
    with pytest.raises(farflung.BadInputError, match="wrapped again"):
        first.step()


@pytest.mark.parametrize("name", ["demo", "dgc", "qg-dsgdm"])
def test_groups_keep_their_rates_and_decays_under_a_strategys_own_rule(name):
    """Each layer gets the same gradients, so it must move as it does when it is trained alone."""

    def run(rules, **options):
        model = nn.ParameterList(torch.linspace(1, 2, 6).double().view(2, 3) for _ in rules)
        groups = [{"params": [each], **rule} for each, rule in zip(model, rules, strict=True)]
        optimizer = farflung.wrap(model, SGD(groups), {"name": name, **options})
        for inputs, _ in points(5):
            optimizer.zero_grad()
            sum((each.flatten() @ inputs).sin() for each in model).backward()
            optimizer.step()
        return [each.data for each in model]

    rules = [{"lr": 0.1, "weight_decay": 0.5}, {"lr": 0.01, "weight_decay": 0}]
    assert_same(run(rules), [run([rule], weight_decay=rule["weight_decay"])[0] for rule in rules])


def test_a_step_on_the_inner_optimizer_is_refused_before_it_moves_a_weight():
    model = perceptron()
    inner = SGD(model.parameters())
    farflung.wrap(model, inner, "fedavg")  # The result is dropped, as if wrap worked in place.
    gc.collect()
    with pytest.raises(farflung.BadInputError, match="the optimizer that wrap returned"):
        loop(model, inner)
    assert_same(model.state_dict(), perceptron().state_dict(), 0)
    assert_same(loop(model, farflung.wrap(model, inner, "fedavg")), loop(*plain()))


def test_a_strategy_that_would_ignore_the_rate_of_a_group_is_refused():
    def one_rate(ctx):
        ctx.params -= ctx.lr * ctx.grads

    def own_rates_in_even_steps(ctx):
        if ctx.step % 2 == 0:
            for span, lr, _ in ctx.groups():
                ctx.params[:, span] -= lr * ctx.grads[:, span]

    def run(stage, rate):
        class Own(farflung.Strategy):
            own_update = True

            def stages(self):
                return [stage]

        model = perceptron()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": rate}]
        return loop(model, farflung.wrap(model, SGD(groups), Own()))

    assert_same(run(one_rate, 0.1), loop(*plain()))
    assert_same(run(own_rates_in_even_steps, 0.0)["2.weight"], perceptron()[2].weight.data, 0)
    with pytest.raises(farflung.BadInputError, match=r"ctx\.groups"):
        run(one_rate, 0.01)


def frozen_at_first():
    model = perceptron()
    model[0].requires_grad_(False)
    return model


def thawing(model):
    return lambda done: model[0].requires_grad_(done >= 3)


def test_a_thawed_layer_trains_as_in_plain_pytorch_and_its_state_loads():
    make, strategy = partial(SGD, momentum=0.9), farflung.DiLoCo(h=2, outer_lr=1, outer_momentum=0)
    model, optimizer = plain(make, frozen_at_first())
    expected = loop(model, optimizer, before=thawing(model))
    model, optimizer = wrapped(strategy, make, frozen_at_first())
    loop(model, optimizer, range(5), thawing(model))
    saved, (model, optimizer) = copy.deepcopy(optimizer.state_dict()), wrapped(strategy, make, frozen_at_first())
    optimizer.load_state_dict(saved)
    assert_same(loop(model, optimizer, [5], thawing(model)), expected)


def test_a_group_can_be_added_for_a_thawed_layer():
    def run(model, wrap):
        optimizer = wrap(model, SGD(model[2].parameters()))
        loop(model, optimizer, range(3))
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.5})
        return loop(model, optimizer, range(3, 6))

    assert_same(run(frozen_at_first(), farflung.wrap), run(frozen_at_first(), lambda model, optimizer: optimizer))


@pytest.mark.slow
def test_every_strategy_syncs_a_thawed_layer():
    special = {"qsr": {"h": 2, "alpha": 0}, "sparta": {"p": 1, "delay": 1}, "streaming-diloco": {"h": 2, "delay": 1}}

    def run(rank):
        found = {}
        for name, kind in [*IN_LOCK_STEP.items(), ("shampoo", farflung.DDP)]:
            strategy = kind(**special.get(name, {"h": 2} if hasattr(kind, "h") else {}))
            make = partial(farflung.Shampoo, precondition_frequency=1) if name == "shampoo" else SGD
            make = MuonWithAdamW if name == "muloco" else make
            model, optimizer = wrapped(strategy, make, frozen_at_first(), schedule_steps=6)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*starts afresh")
                loop(model, optimizer, range(3))
                before = optimizer.bytes_sent_per_node
                weights = loop(model, optimizer, range(3, 6), thawing(model))
            found[name] = weights["0.weight"], optimizer.bytes_sent_per_node > 2 * before, optimizer.consensus()
        return found

    ours, theirs = outcomes_of(run)
    for name, (weight, grew, consensus) in ours.items():
        assert grew, name
        assert not torch.equal(weight, perceptron()[0].weight), name
        assert_same(consensus, theirs[name][2], 0)
        if name not in ("sparta", "streaming-diloco", "dpsgd"):  # These never make the nodes equal.
            assert_same(weight, theirs[name][0])


@pytest.mark.slow
def test_a_node_whose_gradient_overflows_skips_its_step_and_still_takes_part():
    def run(rank):
        found = {}
        for name, strategy in {"ddp": "ddp", "fedavg": FedAvg(h=1)}.items():
            (model, optimizer), scaler = wrapped(strategy), torch.amp.GradScaler("cpu")
            scaler.scale(cross_entropy(model, shards_of()[rank][:4]) * (torch.inf if rank else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            found[name] = model.state_dict(), scaler.get_scale()
        return found

    alone, start = loop(*plain(), range(1)), perceptron().state_dict()
    for found, scale in zip(outcomes_of(run), (2.0**16, 2.0**15), strict=True):
        assert_same(found["ddp"], (alone, scale))
        assert_same(found["fedavg"], ({key: (alone[key] + start[key]) / 2 for key in start}, scale))


@pytest.mark.slow
def test_distributed_data_parallel_sends_nothing_beside_the_strategy():
    def run(rank):
        found = []
        for order in ("wrap first", "wrap the inner one", "wrap the outer one"):
            model = perceptron()
            optimizer = wrapped(FedAvg(h=4), model=model)[1] if order == "wrap first" else None
            parallel = DistributedDataParallel(model)
            optimizer = optimizer or wrapped(FedAvg(h=4), model=model if "inner" in order else parallel)[1]
            with pytest.warns(UserWarning, match="sends nothing"):
                loop(parallel, optimizer)
            found.append(model.state_dict())
            assert optimizer.consensus()
        optimizer = wrapped("ddp", model=(model := perceptron())[0])[1]
        with pytest.raises(farflung.BadInputError, match="Pass the whole model"):
            loop(DistributedDataParallel(model), optimizer)
        return found

    expected = plain_nodes(perceptron(), shards_of(2), on_all(SGD), h=4)
    assert_same(outcomes_of(run), [[node] * 3 for node in expected])
