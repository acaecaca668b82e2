import contextlib
import time

import pytest
import torch
from helpers import assert_same, points
from resuming import network

import farflung
from farflung.comm.transport import LocalTransport
from farflung.comm.world import World
from farflung.config.options import Options
from farflung.monitoring.observer import Observer
from farflung.rounds.membership import Membership
from farflung.training.job import Job
from farflung.training.trainer import Trainer


def trainer_of(options, exits):
    world = World(LocalTransport(), torch.device("cpu"), torch.get_num_threads())
    return Trainer(Job(Options(**options), time.time()), world, Membership(), Observer(), exits)


@pytest.mark.parametrize("strategy", [farflung.DDP(), farflung.DiLoCo(h=5, compress="int8")], ids=["ddp", "diloco"])
def test_one_trainer_goes_on_from_the_state_of_another(strategy):
    options = {"model": network(), "train_data": points(48), "strategy": strategy, "max_steps": 12, "device": "cpu"}
    with contextlib.ExitStack() as exits:
        first, second = trainer_of(options, exits), trainer_of(options, exits)
        for _ in range(7):
            first.step()
        second.load_state_dict(first.state_dict())
        assert second.steps_done == 7
        outcome = second.run()
    assert_same(outcome.model.weights, dict(farflung.train(**options, progress=False).model.state_dict()), 0)
