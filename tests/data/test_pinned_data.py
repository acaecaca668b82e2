"""Runs of earlier releases go on with their samples, once their old handling of data is written into their settings."""

import pytest
import yaml

from farflung.runfolder.migrations.data import as_recipe, pin_both_releases


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"data": "mnist", "val_interval": 100}, (0, "all")),
        ({"data": "mnist", "val_interval": None, "skip_test": True}, (0, None)),
        ({"data": "text", "val_interval": 0, "skip_test": True}, (None, "all")),
        ({"data": "text", "skip_test": True}, (None, "all")),
    ],
)
def test_the_old_split_and_the_full_evaluation_are_pinned(stored, expected, as_text):
    if as_text:
        stored = yaml.load(yaml.safe_dump(stored), yaml.BaseLoader)
    pinned = pin_both_releases(stored)
    assert (pinned.get("val_split"), pinned.get("val_size")) == expected


def test_a_recipe_keeps_the_options_of_a_validation_that_it_still_has():
    stored = {"val_interval": 5, "val_size": 20}
    assert as_recipe(pin_both_releases(stored)) == {"val_split": 0}
    for more in ({"val_split": 0.1}, {"data": "text"}):
        assert as_recipe(pin_both_releases(stored | more)).items() >= stored.items()
