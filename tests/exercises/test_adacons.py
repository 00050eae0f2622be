"""Lesson 07's `geometric_median`, with one known mistake put in, and written in other ways."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import SOLUTIONS, define

pytestmark = pytest.mark.slow

NAME = "geometric_median"
GATHERED_DOTS = """parts = [torch.empty_like(dots) for _ in range(N)]
    dist.all_gather(parts, dots)
    dots = sum(parts)"""
GATHER = """rows = [torch.empty_like(g) for _ in range(N)]
    dist.all_gather(rows, g)
    columns = torch.stack(rows).chunk(N, dim=1)[dist.get_rank()]"""
MISTAKES = [
    ("range(iterations)", "range(0)", "That is the mean"),
    ("range(iterations)", "range(iterations - 1)", "one iteration too few"),
    ("squares.sqrt()", "squares", "not from their squares"),
    (" / alphas.sum()", "", "by their sum"),
    ("    dist.all_reduce(dots)\n", "", "own shard alone"),
    (
        "        alphas = 1 /",
        "        dist.all_reduce(squares.clone())\n        alphas = 1 /",
        "made 6 calls",
    ),
    ("dist.all_to_all_single(columns.view(-1), g)", GATHER, "nobody can gather"),
]
OTHER_ANSWERS = {
    "the dot products gathered": ("dist.all_reduce(dots)", GATHERED_DOTS),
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
