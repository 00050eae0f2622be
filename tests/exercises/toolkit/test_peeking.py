"""A simulated rank that reads what was never sent to it fails, and no right answer does."""

import cProfile
import random
import sys

import pytest
import torch

from course_lib.collectives import SimulatedGroup, Trace, simulated
from course_lib.collectives.simulated import all_reduce as renamed
from course_lib.collectives.trace import unrecorded
from course_lib.exercises import EXERCISES, check
from course_lib.exercises.toolkit.cases import Case
from course_lib.exercises.toolkit.checker import grade
from tests.exercises.support import SOLUTIONS, define, starts_ranks

ZERO2 = """
def zero2_momentum_step(w, g, momentum, lr, beta):
    N, psi = len(w), len(w[0])
    momentum = momentum or [torch.zeros(-(-psi // N)) for _ in w]
"""
ALL_REDUCED = """
    whole = [beta * torch.cat(momentum)[:psi] + t / N for t in simulated.all_reduce(g)]
    return [a - lr * m for a, m in zip(w, whole)], [shard_of(whole[r], r, N) for r in range(N)]
"""
SCATTERED = """
    old = [shard_of({join}, r, N) for r in range(N)]
    new = [beta * m + t / N for m, t in zip(old, simulated.reduce_scatter(g))]
    mine = [shard_of(w[r], r, N) - lr * new[r] for r in range(N)]
    return [whole[:psi] for whole in simulated.all_gather(mine)], new
"""
AVERAGE = "def average(x):\n    N, psi = len(x), len(x[0])\n    "
DUMMIES = "simulated.all_gather(simulated.reduce_scatter(x))\n    "
NORM = "def global_norm(shards):\n    N = len(shards)\n    "
SQUARES = NORM + "squares = [shard.square().sum() for shard in shards]\n    "
ROOTS = "return [total.sqrt() for total in simulated.all_reduce(squares)]"

PEEKS = {
    "all-reduce, and join the momenta": (
        ZERO2 + ALL_REDUCED,
        "rank 0's new w depends on rank 1's `momentum`",
    ),
    "join the momenta, and slice again": (
        ZERO2 + SCATTERED.format(join="torch.cat(momentum)"),
        "rank 0 gives to all_gather (collective 2) depends on rank 1's `momentum`",
    ),
    "join them by a stack": (
        ZERO2 + SCATTERED.format(join="torch.stack(momentum).flatten()"),
        "joins several ranks' data",
    ),
    "rank 0's replica for all": (
        ZERO2 + SCATTERED.format(join="momentum[r].repeat(N)").replace("(w[r]", "(w[0]"),
        "rank 1 gives to all_gather (collective 2) depends on rank 0's `w`",
    ),
    "dummy collectives": (
        AVERAGE + DUMMIES + "return [sum(x) / N for _ in x]",
        "rank 0's result depends on rank 1's `x`",
    ),
    "by way of numpy": (
        AVERAGE + DUMMIES + "return [torch.tensor(sum(t.numpy() for t in x) / N) for _ in x]",
        "rank 0's result depends on rank 1's `x`",
    ),
    "the others' shards of a result": (
        AVERAGE + "shards = simulated.reduce_scatter(x)\n    simulated.all_gather(shards)\n"
        "    return [torch.cat(shards)[:psi] / N for _ in x]",
        "rank 0's result depends on what rank 1 received from reduce_scatter",
    ),
    "summed before it is sent": (
        SQUARES + "squares = [sum(squares) / N for _ in shards]\n    " + ROOTS,
        "rank 0 gives to all_reduce (collective 1) depends on rank 1's `shards`",
    ),
    "by way of Python's numbers": (
        SQUARES + "simulated.all_reduce(squares)\n"
        "    return [torch.tensor(sum(map(float, squares)) ** 0.5) for _ in shards]",
        "rank 0's result depends on rank 1's `shards`",
    ),
}

RIGHT = {
    "others' shapes": NORM + "zeros = torch.zeros_like(shards[0]) + 0 * shards[-1]\n"
    "    squares = [(zeros + shard).square().sum() for shard in shards]\n    " + ROOTS,
    "the length of a join": AVERAGE
    + "psi = len(torch.cat(x)) // N\n    like = torch.cat(x).new_zeros(psi)\n"
    "    return [like + t[:psi] / N for t in simulated.all_gather(simulated.reduce_scatter(x))]",
    "a row for each rank": NORM
    + "squares = list(torch.stack(shards).square().sum(dim=1))\n    "
    + ROOTS,
    "rows that are padded": AVERAGE + "x = [pad(row, N) for row in torch.stack(x) / N]\n"
    "    return [t[:psi] for t in simulated.all_gather(simulated.reduce_scatter(x))]",
    "rank 0's copy of what all received": SQUARES
    + "total = simulated.all_reduce(squares)[0]\n    return [total.sqrt() for _ in shards]",
    "a branch on what was sent": SQUARES + "totals = simulated.all_reduce(squares)\n"
    "    return [t.sqrt() if t.item() > 0 else torch.zeros(()) for t in totals]",
    "placeholders in a broadcast": SQUARES
    + "root = simulated.reduce(squares)[0].sqrt()\n    return simulated.broadcast([root] * N)",
    "a ring that turns to the left": SQUARES + "totals = squares\n    for _ in range(N - 1):\n"
    "        squares = simulated.send_right(squares[::-1])[::-1]\n"
    "        totals = [a + b for a, b in zip(totals, squares)]\n"
    "    return [total.sqrt() for total in totals]",
    "padding that is never filled": AVERAGE
    + "padded = [torch.empty(-(-psi // N) * N) for _ in x]\n"
    "    for room, own in zip(padded, x):\n        room[:psi] = own / N\n"
    "    return [t[:psi] for t in simulated.all_gather(simulated.reduce_scatter(padded))]",
    "all ranks' blocks in one batch": "def orthogonalize(blocks):\n"
    "    U, _, Vh = torch.linalg.svd(torch.stack(blocks))\n"
    "    return [block.clone() for block in U @ Vh]",
    "one backward pass for all ranks": "def twice_used_gradient(shards, x):\n"
    "    d = len(x[0])\n"
    "    W = [w[: d * d].view(d, d).requires_grad_() for w in simulated.all_gather(shards)]\n"
    "    sum((w @ (w @ own)).sum() for w, own in zip(W, x)).backward()\n"
    "    return [total / len(x) for total in simulated.reduce_scatter([w.grad for w in W])]",
    "an assertion that the replicas agree": ZERO2
    + "    assert all(own.equal(w[0]) for own in w)"
    + SCATTERED.format(join="momentum[r].repeat(N)"),
}


def graded(source):
    name = source.split("def ")[1].split("(")[0]
    return check(define(source, name))


@pytest.mark.parametrize(("source", "reason"), PEEKS.values(), ids=PEEKS)
def test_reading_what_was_never_sent_fails(source, reason):
    feedback = graded(source)
    assert feedback.status == "failed" and reason in feedback.message, feedback


@pytest.mark.parametrize("source", RIGHT.values(), ids=RIGHT)
def test_a_right_answer_passes(source):
    feedback = graded(source)
    assert feedback, feedback


def test_a_decision_from_the_others_flags_fails():
    source = SOLUTIONS["step_or_skip"]
    assert "if votes[r]" in source
    feedback = graded(source.replace("if votes[r]", "if any(overflowed)"))
    assert "rank 0's new masters depends on" in feedback.message


def is_on_lists_by_rank(name):
    case = next(iter(EXERCISES[name](torch.Generator().manual_seed(0))))
    lists = [arg for arg in case.args if isinstance(arg, list)]
    return bool(case.budget and lists) and not starts_ranks(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in EXERCISES if is_on_lists_by_rank(name)])
def test_every_exercise_that_sends_is_guarded(name):
    """The solution runs twice: once to be seen sending, and once where nothing is seen."""
    solution = define(SOLUTIONS[name], name)

    def cheat(*args):
        solution(*args)
        hook = sys.getprofile()
        sys.setprofile(None)
        with unrecorded():
            result = solution(*args)
        sys.setprofile(hook)
        return result

    assert "was never sent to it" in check(cheat, name).message


def grade_alone(fn, x, expected, **options):
    return grade(fn, "", lambda _: [Case("", (x,), expected, **options)], 0)


X = [torch.tensor([1.0, -2.0]) * r for r in (1, 2, 3, 4)]


def test_a_collective_is_known_under_any_name():
    assert grade_alone(lambda x: renamed(x), X, [sum(X)] * 4)


def test_a_result_belongs_to_its_own_group():
    def in_pairs(x, second=1):
        totals = [
            simulated.all_reduce(x[r : r + 2], process_group=SimulatedGroup([r, r + 1]))
            for r in (0, 2)
        ]
        return totals[0] + [total.clone() for total in totals[second]]

    assert grade_alone(in_pairs, X, in_pairs(X))
    feedback = grade_alone(lambda x: in_pairs(x, 0), X, in_pairs(X, 0))
    assert "rank 2's result depends on what rank 0 received" in feedback.message


def test_choosing_a_source_by_looking_fails():
    def from_the_largest(x):
        return simulated.broadcast(x, src=max(range(4), key=lambda r: x[r][1]))

    assert "choice of collectives" in grade_alone(from_the_largest, X, [X[0]] * 4).message


def test_messages_may_have_lengths_that_depend_on_their_values():
    def positives(x):
        kept = [own[own > 0] for own in x]
        return simulated.all_gather(kept, [len(own) for own in kept])

    assert grade_alone(positives, X, positives(X))


def test_an_answer_may_draw_random_numbers_or_keep_a_count():
    calls = []

    def noisy(x):
        calls.append(None)
        simulated.all_reduce([torch.rand(1) + random.random() + len(calls) for _ in x])
        return [own.clone() for own in x]

    assert grade_alone(noisy, X, X)


def test_a_loop_that_changed_numbers_never_leave_is_ended():
    def count_down(x):
        left = [own[0].clone() for own in x]
        for own in left:
            while own != 0:
                own -= 1
        return left

    assert grade_alone(count_down, X, [torch.zeros(())] * 4)


def test_a_case_may_say_that_its_lists_are_not_private():
    def total(x):
        return [sum(x) for _ in x]

    assert not grade_alone(total, X, total(X))
    assert grade_alone(total, X, total(X), private=False)


def test_replays_print_nothing_and_leave_traces_and_profilers_alone(capsys):
    def noisy(x):
        print("called")
        return simulated.all_reduce(x)

    with cProfile.Profile() as profiler, Trace() as trace:
        assert grade_alone(noisy, X, [sum(X)] * 4)
        assert sys.version_info >= (3, 12) or sys.getprofile() is profiler
    assert capsys.readouterr().out == "called\n" and trace.operations == ["all_reduce"]
