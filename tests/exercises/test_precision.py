"""Lesson 11's `mean_through_float16`, with one known mistake put in, and another right answer."""

import pytest

from course_lib.exercises import check
from tests.exercises.test_check import define
from tests.exercises.test_debugging import graded

pytestmark = pytest.mark.slow

NAME = "mean_through_float16"
AGREE = "    dist.all_reduce(largest, op=dist.ReduceOp.MAX)\n"
MISTAKES = [
    (AGREE, "", "the same scale"),
    (AGREE, AGREE + "    largest[:] = largest.max()\n", "a scale of its own"),
    ("2.0**15 / N", "65504.0", "overflowed"),
    ("2.0**15 / N", "1.0", "top of float16's range"),
    ("    scales[largest == 0] = 1\n", "", "zeros must stay zero"),
    ("scale / N", "scale", "3× too large"),
    (".half()", ".bfloat16()", "too few digits"),
    (".half()", "", "travel in 16 bits"),
    ("bucket.float()", "bucket", "list of float32 vectors"),
    (AGREE, AGREE * 3, "made 4 calls"),
]
# Its scales are not powers of two, and the owners add in float32, as in section 4.
OTHER_ANSWER = """
def mean_through_float16(gradients):
    N, sizes = dist.get_world_size(), [len(g) for g in gradients]
    largest = torch.tensor([g.abs().max().item() for g in gradients]).double()
    dist.all_reduce(largest, op=dist.ReduceOp.MAX)
    unit = (largest.float() / 60_000).clamp(min=1e-30).repeat_interleave(torch.tensor(sizes))
    terms = pad((torch.cat(gradients) / unit).half(), N)
    arrived = torch.empty_like(terms)
    dist.all_to_all_single(arrived, terms)
    shard = arrived.view(N, -1).float().mean(dim=0).half()
    shards = [torch.empty_like(shard) for _ in range(N)]
    dist.all_gather(shards, shard)
    return (torch.cat(shards)[: len(unit)].float() * unit).split(sizes)
"""


@pytest.mark.parametrize(("right", "wrong", "hint"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_each_mistake_gets_its_own_hint(right, wrong, hint):
    feedback = graded(NAME, right, wrong)
    assert feedback.status == "failed" and hint in feedback.message


def test_another_right_answer_passes():
    feedback = check(define(OTHER_ANSWER, NAME))
    assert feedback, feedback
