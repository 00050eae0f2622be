"""Lesson 01's `tree_broadcast`, with one known mistake put in, and another right answer."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import define
from tests.exercises.test_debugging import graded

pytestmark = pytest.mark.slow

NAME = "tree_broadcast"
LOOP = "    while have < N:"
FROM_THE_ROOT = """    if place:
        dist.recv(held, src)
    for other in range(1, 1 if place else N):
        dist.send(held, (src + other) % N)
    while False:"""
TWO_CHILDREN_EACH = """    if place:
        dist.recv(held, ((place - 1) // 2 + src) % N)
    for child in (2 * place + 1, 2 * place + 2):
        if child < N:
            dist.send(held, (child + src) % N)
    while False:"""
ONCE_MORE = """    if place == 0:
        dist.send(held, (src + 1) % N)
    if place == 1:
        dist.recv(held, src)
    return held"""
MISTAKES = [
    ("return held", "return x", "still has its own tensor"),
    ("    place =", "    src = 0\n    place =", "The root is `src`"),
    ("x.clone()", "x", "changed its inputs"),
    (" and place + have < N", "", "did not finish"),
    (LOOP, "    dist.broadcast(held, src)\n    while False:", "only sends and receives"),
    (LOOP, FROM_THE_ROOT, "takes 3 hops, and 2 are enough"),
    (LOOP, TWO_CHILDREN_EACH, "takes 4 hops, and 3 are enough"),
    ("    return held", ONCE_MORE, "2 messages in all"),
]
# It halves the ranks in place of doubling them, and does not say whom it receives from.
OTHER_ANSWER = """
def tree_broadcast(x, src):
    r, N, x = dist.get_rank(), dist.get_world_size(), x.clone()
    team = [src] + [other for other in range(N) if other != src]
    if r != src:
        dist.recv(x)
    while len(team) > 1:
        first, second = team[: len(team) // 2], team[len(team) // 2 :]
        if r == first[0]:
            dist.isend(x, second[0]).wait()
        team = first if r in first else second
    return x
"""


@pytest.mark.parametrize(("right", "wrong", "hint"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_each_mistake_gets_its_own_hint(right, wrong, hint):
    feedback = graded(NAME, right, wrong)
    assert feedback.status == "failed" and hint in feedback.message


def test_another_right_answer_passes():
    feedback = check(define(OTHER_ANSWER, NAME))
    assert feedback, feedback
