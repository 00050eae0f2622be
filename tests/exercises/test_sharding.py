"""Lesson 04's `flat_to_whole_tensors`, with one known mistake put in, and another right answer."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import define
from tests.exercises.test_debugging import graded

pytestmark = pytest.mark.slow

NAME = "flat_to_whole_tensors"
ARRIVED = "    arrived = "
EVERYTHING = "    dist.all_gather([shard.clone() for _ in range(N)], shard)\n"
LENGTHS = "    dist.all_to_all_single(torch.zeros(N), torch.tensor(leaving_sizes).float())\n"
MISTAKES = [
    ("torch.cat(pieces)", "data", "in the order of the ranks"),
    ("return arrived", "return pieces[r]", "nothing has arrived"),
    ("return arrived", "return arrived[comes_from != r]", "is missing"),
    (ARRIVED, EVERYTHING + ARRIVED, "only to its new owner"),
    (ARRIVED, LENGTHS + ARRIVED, "without asking"),
    ("return arrived", "arrived", "must be a list of 3 tensors"),
]
# It sends each piece of each tensor by itself. All ranks go through them in one order.
OTHER_ANSWER = """
def flat_to_whole_tensors(shard, sizes, owners):
    r, k, start, mine = dist.get_rank(), len(shard), 0, [torch.zeros(0)]
    for size, owner in zip(sizes, owners):
        for holder in range(start // k, (start + size - 1) // k + 1):
            first, last = max(start - holder * k, 0), min(start + size - holder * k, k)
            piece = shard[first:last].clone()
            if r == holder != owner:
                dist.send(piece, owner)
            if r == owner != holder:
                dist.recv(piece, holder)
            if r == owner:
                mine.append(piece)
        start += size
    return torch.cat(mine)
"""


@pytest.mark.parametrize(("right", "wrong", "hint"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_each_mistake_gets_its_own_hint(right, wrong, hint):
    feedback = graded(NAME, right, wrong)
    assert feedback.status == "failed" and hint in feedback.message


def test_another_right_answer_passes():
    feedback = check(define(OTHER_ANSWER, NAME))
    assert feedback, feedback
