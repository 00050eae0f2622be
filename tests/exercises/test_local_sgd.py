"""Lesson 06's `sync_on_drift`, with one known mistake put in, and written in other ways."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import SOLUTIONS, define

pytestmark = pytest.mark.slow

NAME = "sync_on_drift"
SHARED = "dist.all_reduce(squares)"
TRUE_DRIFT = """total = w.clone()
        dist.all_reduce(total)
        squares = (w - total / N).square().sum()"""
MISTAKES = [
    (" or t == len(moves)", "", "last step needs a sync"),
    ("w = w / N", "pass", "summed the weights"),
    ("squares / N >", "squares >", "higher than it need be"),
    ("synced = w\n", "pass\n", "start again from zero"),
    ("w - synced", "move", "never be too low"),
    (SHARED, f"squares = squares.sqrt(); {SHARED}; squares = squares**2 / N", "one rank does all"),
    ("squares = (w - synced).square().sum()", TRUE_DRIFT, "only in a sync"),
    ("w = w + move", "w = w.add_(move) if history else w + move", "one tensor many times"),
    (SHARED, "squares *= N * dist.get_rank()", "did not finish"),
    ("return history", "return w", "list of the weights"),
]
OTHER_ANSWERS = {
    "the largest move": (SHARED, "dist.all_reduce(squares, dist.ReduceOp.MAX); squares *= N"),
    "one matrix": ("return history", "return torch.stack(history)"),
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
