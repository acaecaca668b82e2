"""Learning-rate schedules, and lengths given in epochs or for all nodes together."""

import math

import pytest
import torch
from helpers import perceptron, points, train

import farflung

COSINE = [(1 + math.cos(math.pi * done / 8)) / 2 for done in range(8)]


def rates(**options):
    """Shards of 8 in batches of 4, so an epoch is 2 steps."""
    seen = []
    train(perceptron(), points(32), lr=1.0, callback=lambda info: seen.append(info.lr), **{"epochs": 4} | options)
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "constant"}, [1] * 8),
        ({"schedule": "linear"}, [1 - done / 8 for done in range(8)]),
        ({"schedule": {"name": "linear", "floor": 0.2}}, [1 - done / 10 for done in range(8)]),
        ({"schedule": {"name": "cosine", "floor": 0.1}}, [0.1 + 0.9 * share for share in COSINE]),
        ({"schedule": "rounded-cosine"}, [1, 1, 1, 1 / 2, 1 / 2, 1 / 4, 1 / 8, 1 / 32]),
        ({"schedule": {"name": "rounded-cosine", "base": 10}}, [1] * 5 + [0.1] * 3),
        ({"schedule": "steps"}, [1] * 4 + [0.1] * 2 + [0.01] * 2),
        ({"schedule": {"name": "steps", "epochs": [1, 2.5], "divisor": 2}}, [1] * 2 + [0.5] * 3 + [0.25] * 3),
        ({"schedule": {"name": "steps", "fractions": [0.25]}}, [1] * 2 + [0.1] * 6),
        ({"schedule": {"name": "every", "epochs": 1, "divisor": 5}}, [5 ** -(done // 2) for done in range(8)]),
        ({"schedule": "linear", "schedule_epochs": 2}, [1, 0.75, 0.5, 0.25, 4 / 8, 3 / 8, 2 / 8, 1 / 8]),
        ({"schedule": "cosine", "schedule_steps": 2}, [1, 0.5, *COSINE[2:]]),
        ({"schedule": {"name": "wsd", "decay": 0.5}, "schedule_steps": 2}, [1] * 5 + [0.75, 0.5, 0.25]),
        ({"schedule": {"name": "linear", "floor": 0.2}, "schedule_steps": 2}, [1, 0.6] + [0.2] * 6),
        ({"schedule": lambda done: max(0, 4 - done), "schedule_steps": 4}, [4, 3, 2, 1, 2, 2, 1, 1]),
        (
            {"schedule": "linear", "schedule_steps": 2, "schedule_extensions": [4]},
            [1, 1 / 2, 2 / 4, 1 / 4, 4 / 8, 3 / 8, 2 / 8, 1 / 8],
        ),
        ({"warmup_epochs": 2}, [0.25, 0.5, 0.75] + [1] * 5),
        ({"schedule": "linear", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": {"name": "every", "epochs": 3}, "steps_per_epoch": 1}, [1, 1, 1, 0.1]),
    ],
)
def test_rates(options, expected):
    assert rates(**options) == pytest.approx(expected)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 2), (9, 5)])
def test_of_epochs_and_max_steps_the_shorter_counts(epochs, steps):
    assert train(perceptron(), points(32), epochs=epochs, max_steps=5).summary["steps"] == steps


def test_a_total_batch_is_split_among_the_nodes():
    whole = train(perceptron(), points(64), batch_size=None, total_batch_size=8).model
    torch.testing.assert_close(whole.state_dict(), train(perceptron(), points(64), batch_size=2).model.state_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": None, "total_batch_size": 10}, "does not divide"),
        ({"total_batch_size": 16}, "batch_size and total_batch_size"),
        ({"warmup_steps": 1, "warmup_epochs": 1}, "warmup_steps and warmup_epochs"),
        ({"schedule": {"name": "steps", "epochs": [1], "fractions": [0.5]}}, "Give one"),
        ({"schedule": {"name": "constant", "floor": 0.1}}, "an option of cosine"),
        ({"schedule": "cosin"}, "Did you mean cosine"),
    ],
)
def test_refused(options, cause):
    with pytest.raises(farflung.BadInputError, match=cause):
        rates(**options)


def test_an_outer_schedule_is_extended_too():
    def weights(max_steps):
        strategy = farflung.DiLoCo(h=2, outer_lr=1, outer_momentum=0.5, outer_schedule="linear")
        return train(perceptron(), points(32), strategy=strategy, schedule_steps=4, max_steps=max_steps).model[0].weight

    assert not weights(8).allclose(weights(4))


def test_rounds_that_go_by_the_rate_end_with_the_extension():
    result = train(
        perceptron(), points(32), strategy=farflung.QSR(alpha=9), schedule_steps=4, max_steps=11, log_interval=1
    )
    assert [row["h"] for row in result.metrics] == [4] * 4 + [7] * 7
    assert result.summary["syncs"] == 2
