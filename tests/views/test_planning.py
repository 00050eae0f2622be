"""The numbers that lesson 09's widgets show."""

import re

import pytest

from course_lib.views import (
    planning,
)


def planned(model, tokens=4096, N=64, gpu="A100, 80 GB"):
    text = planning.draw_plan(model, tokens, N, gpu, "the GPU's own", "Ethernet").text
    return text, {row[0]: row[1:] for row in (re.split("  +", line) for line in text.splitlines())}


def test_what_does_not_fit_has_no_speed():
    _, rows = planned("6.7 B", N=512)
    for method in ("data parallel", "local SGD", "AdaCons"):
        assert rows[method][1:] == ["does not fit", "none", "none", "none"]
    for method in ("ZeRO-2", "Shampoo"):
        assert "modelled" in rows[method][1] and rows[method][-1] == "none"
    assert "No method fits" in planned("405 B")[0]


def test_the_planners_models_have_the_sizes_on_their_labels():
    for label, model in planning.MODELS.items():
        assert model.parameters == pytest.approx(1e9 * float(label.split()[0]), rel=0.04)


@pytest.mark.parametrize(
    ("gpu", "speed"), [("RTX 4090, 24 GB", 32), ("A100, 80 GB", 300), ("H100, 80 GB", 450)]
)
def test_each_gpu_has_its_own_link(gpu, speed):
    assert f"joined at {speed} GB/s" in planned("0.12 B", gpu=gpu)[0]
