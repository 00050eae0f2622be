"""An answer that has the library do its work fails, however the function was imported."""

import pkgutil
import sys
from functools import partial

import pytest
import torch

from course_lib.collectives import real
from course_lib.exercises import EXERCISES, check
from course_lib.exercises.toolkit.cases import Case
from course_lib.exercises.toolkit.checker import grade
from course_lib.exercises.toolkit.own_work import ALLOWED, FORBIDDEN, PLUMBING
from course_lib.local_sgd import QuadraticRule, plan_rounds
from course_lib.muon import newton_schulz
from course_lib.shampoo import inverse_root
from course_lib.shampoo import tile as cut_up
from course_lib.views import grid
from course_lib.zero import assign_tensors, memory_per_rank
from tests.exercises.support import SOLUTIONS, define

RULE = QuadraticRule(1.0, 17, 1)


def renamed(rows, columns, size):
    return 4 * sum(block.cost for block in cut_up((rows, columns), size))


def imported_inside(rows, columns, size):
    import course_lib.shampoo.blocks as blocks

    return 4 * sum(block.cost for block in partial(blocks.tile, (rows, columns))(size))


def through_a_helper(sizes, N):
    def owners():
        return assign_tensors(sizes, N)

    return 8 * max(sum(s for s, o in zip(sizes, owners(), strict=True) if o == r) for r in range(N))


def built_inside(lrs, alpha, min_h):
    return len(plan_rounds(QuadraticRule(alpha, len(lrs), min_h), lrs))


@pytest.mark.parametrize(
    ("name", "answer", "called"),
    [
        ("shampoo_state_bytes", renamed, "tile"),
        ("shampoo_state_bytes", imported_inside, "tile"),
        ("fullest_state_bytes", through_a_helper, "assign_tensors"),
        ("count_syncs", built_inside, "QuadraticRule"),
        ("count_syncs", lambda lrs, *_: len(plan_rounds(RULE, lrs)), "plan_rounds"),
        ("momentum_bytes", lambda psi, N, stage: memory_per_rank(psi, N, stage), "memory_per_rank"),
        ("orthogonalize", lambda blocks: [newton_schulz(G, 5) for G in blocks], "newton_schulz"),
        ("orthogonalize", lambda blocks: [inverse_root(G @ G.T) for G in blocks], "inverse_root"),
        ("orthogonalize_columns", newton_schulz, "newton_schulz"),  # on real ranks
        ("tree_broadcast", lambda x, src: real.broadcast(x, src), "broadcast"),
    ],
)
def test_calling_the_librarys_version_fails_with_its_name(name, answer, called):
    feedback = check(answer, name)
    assert feedback.status == "failed", feedback
    assert f"It calls the library's `{called}`" in feedback.message, feedback


def test_an_answer_may_draw_what_it_is_doing():
    solution = define(SOLUTIONS["global_norm"], "global_norm")

    def global_norm(shards):
        grid({"shards": shards})
        return solution(shards)

    assert check(global_norm)


def test_an_exercise_may_allow_one_function_and_what_it_calls(monkeypatch):
    def exercise(generator):
        yield Case("", (4, 4, 2), 384)

    assert not grade(renamed, "bill", exercise, 0)
    monkeypatch.setitem(ALLOWED, "bill", ("shampoo.blocks.tile",))
    assert grade(renamed, "bill", exercise, 0)


def test_the_tables_name_only_what_exists():
    assert ALLOWED.keys() | FORBIDDEN.keys() <= EXERCISES.keys()
    for paths in (PLUMBING, *ALLOWED.values(), *FORBIDDEN.values()):
        for path in paths:
            found = pkgutil.resolve_name(f"course_lib.{path}")
            assert not callable(found) or f"{found.__module__}.{found.__name__}".endswith(path)


def test_nothing_is_left_watching_after_a_crash():
    before = sys.getprofile()
    feedback = check(lambda x: torch.stack(x).view(5), "average")
    assert "RuntimeError" in feedback.message and feedback.evidence.text.count("File ") == 1
    assert sys.getprofile() is before
