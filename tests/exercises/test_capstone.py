"""Lesson 09's `one_bit_vote`, with one known mistake put in, and written in other ways."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import SOLUTIONS, define

pytestmark = pytest.mark.slow

NAME = "one_bit_vote"
FIRST = "    votes = pack("
IN_BYTES = "    dist.all_reduce((g > 0).to(torch.int8))\n" + FIRST
EXCHANGE = "dist.all_to_all_single(arrived, votes)"
GATHERED = """everyones = [torch.empty_like(votes) for _ in range(N)]
    dist.all_gather(everyones, votes)
    arrived = torch.cat([own.chunk(N)[dist.get_rank()] for own in everyones])"""
MISTAKES = [
    ("1.0, -1.0", "1.0, 0.0", "and not 0"),
    ("]) > 0)", "]) >= 0)", "exactly zero votes down"),
    ("ups > N", "ups >= N", "A tie goes down"),
    ("unpack(torch.cat(pieces))", "g > 0", "own vote alone"),
    ("[: len(g)]", "", "Cut off the padding"),
    (FIRST, IN_BYTES, "pack eight votes"),
    (EXCHANGE, GATHERED, "count the votes for one shard"),
]
OTHER_ANSWERS = {
    "the highest bit first": ("torch.arange(8)", "torch.arange(7, -1, -1)"),
    "whole numbers": ("1.0, -1.0", "1, -1"),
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
