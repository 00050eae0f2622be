"""Lesson 02's `batch_statistics`, with one known mistake put in, and another right answer."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import define
from tests.exercises.test_debugging import graded

pytestmark = pytest.mark.slow

NAME = "batch_statistics"
RETURNED = "return mean, (spreads + between).sum(dim=0) / rows"
SQUARES = "return mean, (spreads + counts * means**2).sum(dim=0) / rows - mean**2"
PLAIN = "return means.mean(dim=0), (spreads / counts).mean(dim=0)"
UNWEIGHTED = "spreads, counts = spreads / counts, counts / counts\n    rows ="
ALL_ROWS = """summary = torch.cat([summary, x, torch.zeros(40 - len(x), 3)])
    summaries = [torch.empty_like(summary) for _ in range(dist.get_world_size())]
    dist.all_gather(summaries, summary)
    summaries = [own[:3] for own in summaries]"""
MISTAKES = [
    ("dist.all_gather(summaries, summary)", "summaries = [summary]", "own batch alone"),
    ("rows =", UNWEIGHTED, "Weigh them by their rows"),
    (RETURNED, PLAIN, "plain mean"),
    ("(spreads + between)", "spreads", "means differ too"),
    ("between).sum(dim=0) / rows", "between).sum(dim=0) / (rows - 1)", "one less"),
    ("(x - own_mean).square().sum(dim=0)", "x.var(dim=0) * (len(x) - 1)", "one row gives NaN"),
    (RETURNED, SQUARES, "variance is lost"),
    ("rows =", "dist.all_reduce(own_mean)\n    rows =", "made 2 calls"),
    ("dist.all_gather(summaries, summary)", ALL_ROWS, "not its rows"),
    (RETURNED, "return mean", "tuple of two tensors"),
    ("return mean,", "return mean.double(),", "must be float32"),
]
# Sums of squares are safe in float64.
OTHER_ANSWER = """
def batch_statistics(x):
    x = x.double()
    sums = torch.cat([x.sum(dim=0), x.square().sum(dim=0), torch.tensor([len(x)])])
    dist.all_reduce(sums)
    mean, mean_square = (sums[:-1] / sums[-1]).chunk(2)
    return mean.float(), (mean_square - mean**2).float()
"""


@pytest.mark.parametrize(("right", "wrong", "hint"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_each_mistake_gets_its_own_hint(right, wrong, hint):
    feedback = graded(NAME, right, wrong)
    assert feedback.status == "failed" and hint in feedback.message


def test_another_right_answer_passes():
    feedback = check(define(OTHER_ANSWER, NAME))
    assert feedback, feedback
