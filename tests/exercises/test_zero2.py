"""Lesson 03's `lars_step`, with one known mistake put in, and another right answer."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import define
from tests.exercises.test_debugging import graded

pytestmark = pytest.mark.slow

NAME = "lars_step"
SUM = "    dist.all_reduce(squares)\n"
ROOTS_FIRST = "    squares = squares.sqrt()\n" + SUM + "    squares = squares**2\n"
PADDING_AS_A_TENSOR = "    sizes = [*sizes, -sum(sizes) % dist.get_world_size()]\n    pieces = []"
WHOLE_SHARDS = """    message = torch.cat([squares.flatten(), w_shard])
    dist.all_reduce(message)
    squares = message[: squares.numel()].view(2, -1)
"""
MISTAKES = [
    (SUM, "", "its own pieces"),
    (SUM, SUM + "    squares = squares.sum(1, keepdim=True).expand_as(squares)\n", "whole model"),
    ("squares.sqrt()", "squares", "take the root"),
    (SUM, ROOTS_FIRST, "Norms do not add up"),
    ("    pieces = []", PADDING_AS_A_TENSOR, "padding has become NaN"),
    ("dist.all_reduce(squares)", "[dist.all_reduce(row) for row in squares]", "made 2 calls"),
    (SUM, WHOLE_SHARDS, "Two numbers for each tensor"),
    ("w_shard.clone()", "w_shard", "changed its inputs"),
]
# It labels each element with its tensor, and gathers the sums in float64.
OTHER_ANSWER = """
def lars_step(w_shard, g_shard, sizes, lr):
    r, N, k = dist.get_rank(), dist.get_world_size(), len(w_shard)
    ends = torch.tensor(sizes).cumsum(0)[:-1]
    label = torch.bucketize(torch.arange(r * k, (r + 1) * k), ends, right=True)
    both = torch.stack([w_shard, g_shard], dim=1).double()
    own = torch.zeros(len(sizes), 2).double().index_add(0, label, both**2)
    parts = [torch.empty_like(own) for _ in range(N)]
    dist.all_gather(parts, own)
    norms = sum(parts).sqrt().float()[label]
    return w_shard - lr * norms[:, 0] / norms[:, 1] * g_shard
"""


@pytest.mark.parametrize(("right", "wrong", "hint"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_each_mistake_gets_its_own_hint(right, wrong, hint):
    feedback = graded(NAME, right, wrong)
    assert feedback.status == "failed" and hint in feedback.message


def test_another_right_answer_passes():
    feedback = check(define(OTHER_ANSWER, NAME))
    assert feedback, feedback
