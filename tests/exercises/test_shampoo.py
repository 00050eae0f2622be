"""Lesson 05's `share_roots`, with one known mistake put in, and written in other ways."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import SOLUTIONS, define

pytestmark = pytest.mark.slow

NAME = "share_roots"
MIRROR = "M.triu() + M.triu(1).T"
ONE_ALL_TO_ALL = """    order = [i for theirs in owned for i in theirs]
    own = torch.cat([factors[0].new_zeros(0), *(roots[i][upper[i]] for i in owned[rank])])
    sizes = [sum(int(upper[i].sum()) for i in theirs) for theirs in owned]
    arrived = own.new_empty(sum(sizes))
    dist.all_to_all_single(arrived, own.repeat(N), sizes, [len(own)] * N)
    for i, part in zip(order, arrived.split([int(upper[i].sum()) for i in order])):
        roots[i][upper[i]] = part
    for owner, theirs in []:"""
MISTAKES = [
    (MIRROR, "M.triu()", "Mirror it"),
    (MIRROR, "M.triu().T", "Only one triangle"),
    (MIRROR, "M.triu() + M.triu().T", "diagonal is doubled"),
    ("-0.25", "-0.5", "power −1/2"),
    ("in owned[rank]", "in range(len(factors))", "exactly once"),
    ("-len(factors[i])", "i", "costliest should be assigned first"),
    ("** 3", "** 2", "cube of its side"),
    (
        "    for i in owned[rank]:",
        "    dist.barrier()\n    for i in owned[rank]:",
        "wait for each other",
    ),
    ("    return [", "    dist.barrier()\n    return [", "took 4 collectives"),
    (".triu().bool()", ".bool()", "read off another part"),
    ("for M in roots]", "for M in roots[1:]]", "list of all the roots"),
]
OTHER_ANSWERS = {
    "one all-to-all": ("    for owner, theirs in enumerate(owned):", ONE_ALL_TO_ALL),
    "the lesson's inverse_root": ("values**-0.25", "(values + 1e-8) ** -0.25"),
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
