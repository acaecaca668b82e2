"""How DGC's density falls, and that runs which stored the three earlier options keep their densities."""

import itertools
from types import SimpleNamespace

import pytest

import farflung
from farflung.runfolder.migrations.dgc import with_one_warmup
from farflung.strategies.core import RunSettings

DENSITY = 0.001


def densities(warmup, steps, **plan):
    strategy = farflung.DGC(density=DENSITY, warmup=warmup)
    contexts = (SimpleNamespace(step=step, plan=RunSettings(**plan)) for step in range(1, steps + 1))
    return [strategy.density_at(ctx) for ctx in contexts]


@pytest.mark.parametrize(
    ("warmup", "exponents"),
    [
        (0, [1, 1]),
        ("0epochs", [1, 1]),
        (8, [0.2, 0.2, 0.4, 0.4, 0.6, 0.6, 0.8, 0.8, 1]),
        ("8", [0.2, 0.2, 0.4, 0.4, 0.6, 0.6, 0.8, 0.8, 1]),
        ("1 epoch", [0.5, 0.5, 0.5, 1]),
        ("2epochs", [1 / 3] * 3 + [2 / 3] * 3 + [1]),
        ([1, 3, 4], [0.25, 0.5, 0.5, 0.75, 1]),
        ("1,3,4", [0.25, 0.5, 0.5, 0.75, 1]),
    ],
)
def test_the_density_falls_in_phases(warmup, exponents):
    found = densities(warmup, len(exponents), steps_per_epoch=3)
    assert found == pytest.approx([DENSITY**exponent for exponent in exponents])


@pytest.mark.parametrize("epoch", [1, 100_000])
@pytest.mark.parametrize(("schedule_steps", "warmup"), [(200, 50), (1000, 250), (None, 25)])
def test_the_default_goes_by_the_runs_length(schedule_steps, warmup, epoch):
    found = densities(None, 500, schedule_steps=schedule_steps, steps_per_epoch=epoch)
    assert found == densities(warmup, 500)


@pytest.mark.parametrize("warmup", [-1, 0.5, "soon", "1.5epochs", [4, 2], [0]])
def test_a_bad_warm_up_is_refused(warmup):
    with pytest.raises(farflung.BadInputError, match=r"strategy\.warmup"):
        farflung.DGC(warmup=warmup)


def released_density(step, epochs, own_epoch, steps, runs_epoch):
    epoch = (step - 1) // (own_epoch or runs_epoch or 100)
    if steps is not None:
        epoch = (step - 1) * epochs // steps if steps else epochs
    return DENSITY ** min(1, (epoch + 1) / (epochs + 1))


@pytest.mark.parametrize("spell", [lambda value: value, lambda value: "null" if value is None else str(value)])
def test_stored_settings_keep_their_densities(spell):
    lengths = [(None, None), (1, None), (7, None), (None, 0), (None, 2), (None, 10), (None, 101)]
    for epochs, (own_epoch, steps), runs_epoch in itertools.product((0, 1, 3, 4, 7), lengths, (None, 5)):
        if steps and not epochs:
            continue  # That was refused.
        old = {"warmup_epochs": epochs, "steps_per_epoch": own_epoch, "warmup_steps": steps}
        settings = with_one_warmup({"strategy": "dgc"} | {f"strategy.{key}": spell(old[key]) for key in old})

        assert settings.keys() == {"strategy", "strategy.warmup"}
        expected = [released_density(step, epochs, own_epoch, steps, runs_epoch) for step in range(1, 720)]
        assert densities(settings["strategy.warmup"], 719, schedule_steps=50, steps_per_epoch=runs_epoch) == expected


def test_settings_that_are_silent_on_the_warm_up_get_the_old_default():
    assert with_one_warmup({"strategy": "dgc", "warmup_steps": 2}) == {
        "strategy": "dgc",
        "warmup_steps": 2,
        "strategy.warmup": "4epochs",
    }


@pytest.mark.parametrize(
    "settings", [{"strategy": "qsr", "strategy.warmup_steps": 5}, {"strategy": "dgc", "strategy.warmup": None}]
)
def test_other_settings_stay(settings):
    assert with_one_warmup(settings) == settings
