"""Lesson 13's `eight_bit_mean`, with one known mistake put in, and written in other ways."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import SOLUTIONS, define

pytestmark = pytest.mark.slow

NAME = "eight_bit_mean"
OWED = "N * (chunk - codes * scale)"
BY_ALL_TO_ALL = """scales = x.new_empty(N)
    dist.all_to_all_single(scales, scale.repeat(N))
    chunk = scales @ arrived.view(N, -1).double() / N"""
MISTAKES = [
    (OWED, "0", "own rounding left out is lost"),
    (OWED, "chunk - codes * scale", "divide this residual by N"),
    (
        "return (gather(codes) * gather(scale)).flatten(), residual",
        "mean = (gather(codes) * gather(scale)).flatten()\n    return mean, x - mean",
        "whole disagreement",
    ),
    (".mean(dim=0)", ".sum(dim=0)", "the sum, and not the mean"),
    ("torch.int8", "torch.int32", "as int8"),
    ("flatten(), residual", "flatten()", "must return a tuple"),
]
OTHER_ANSWERS = {
    "scales by all-to-all": (
        "chunk = (arrived.view(N, -1) * gather(scale)).mean(dim=0)",
        BY_ALL_TO_ALL,
    ),
}


def graded(old, new):
    assert SOLUTIONS[NAME].count(old) == 1
    return check(define(SOLUTIONS[NAME].replace(old, new), NAME))


@pytest.mark.parametrize(("right", "wrong", "hint"), MISTAKES, ids=[hint for *_, hint in MISTAKES])
def test_each_mistake_gets_its_own_hint(right, wrong, hint):
    feedback = graded(right, wrong)
    assert feedback.status == "failed" and hint in feedback.message


@pytest.mark.parametrize("way", OTHER_ANSWERS)
def test_another_right_answer_passes(way):
    feedback = graded(*OTHER_ANSWERS[way])
    assert feedback, feedback
