"""A program that was written from the last release's manual must keep working."""

import json

import pytest

from tests.released.interface import PINS, breaks, commands, describe

RELEASED = json.loads(PINS.read_bytes())
# Defaults that have changed on purpose. CHANGELOG.md gives the upgrade steps.
CHANGED = {
    "unsort='published'": "unsort='inverse'",
    "keyword master_weights=False": "keyword master_weights=None",
}


def test_every_released_name_takes_the_arguments_that_it_took():
    pins = {
        name: pin and [CHANGED.get(p, p) for p in pin] for name, pin in RELEASED["names"].items()
    }
    for member in ("", ".unscale_", ".update"):  # these are now torch's own, which we passed on to
        pins[f"course_lib.optimizers:GradScaler{member}"] = None
    problems = {name: breaks(pin, describe(name)) for name, pin in pins.items()}
    assert {name: found for name, found in problems.items() if found} == {}


def test_every_released_flag_and_make_target_is_there():
    assert set(RELEASED["commands"]) - set(commands()) == set()


@pytest.mark.parametrize(
    ("current", "compatible"),
    [
        (["x", "n=1", "keyword fast=False"], True),
        (["x=0", "n=1", "more=2", "fast=False", "**"], True),
        (["y", "n=1", "keyword fast=False"], False),
        (["n=1", "x", "keyword fast=False"], False),
        (["x", "n=2", "keyword fast=False"], False),
        (["x", "n", "keyword fast=False"], False),
        (["x", "n=1"], False),
        (["x", "n=1", "keyword fast=False", "keyword more"], False),
        (None, False),
    ],
)
def test_which_changes_count_as_breaks(current, compatible):
    assert (breaks(["x", "n=1", "keyword fast=False"], current) == []) == compatible


def test_a_missing_name_is_noticed():
    with pytest.raises(AttributeError):
        describe("course_lib:Cluster.nonesuch")
