"""Lesson 13's exercises."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.checker import Case, Exercise, Mistake, Stop
from course_lib.exercises.debugging import on_real_ranks
from course_lib.exercises.watching import watching_calls

__all__: list[str] = []


def largest_matrix_rank(generator: Generator) -> Iterator[Case]:
    drawn = int(torch.randint(300, 900, (), generator=generator))
    for rows, columns, N, budget in (
        (100, 28, 2, 5_000),
        (1024, drawn, 8, 250_000),
        (4096, 1000, 3, 1_000_000),
    ):
        each = 4 * (rows + columns)  # bytes, for one pattern
        right = budget * N // (2 * (N - 1) * each)
        wrong = {
            "Round down, so that the budget holds.": right + 1,
            "Each number takes 4 bytes.": 4 * budget * N // (2 * (N - 1) * each),
            "P and Q are all-reduced, and an all-reduce sends 2(N − 1)/N times its message.": (
                budget // each
            ),
            "An all-reduce sends less than twice its message, since a rank keeps one chunk.": (
                budget // (2 * each)
            ),
            "That is an all-gather's traffic. PowerSGD's messages can be added on the way.": (
                budget // ((N - 1) * each)
            ),
            "P has a row for each row of the matrix, and Q for each column. Both travel.": (
                budget * N // (2 * (N - 1) * 4 * rows)
            ),
        }
        yield Case(
            f"a {rows} × {columns} matrix, {N} ranks, and {budget:,} bytes",
            (rows, columns, N, budget),
            right,
            [Mistake(result, hint) for hint, result in wrong.items()],
        )


def _keep(x: Tensor, places: Tensor) -> Tensor:
    return torch.zeros_like(x).index_copy(0, places, x[places])


def _top(x: Tensor, k: int) -> Tensor:
    return x.abs().topk(k).indices


def follow_the_leader(generator: Generator) -> Iterator[Case]:
    def drive(fn: Callable[..., Any], x: list[Tensor], k: int, leader: int) -> Any:
        def on_a_rank(own: Tensor) -> Any:
            with watching_calls() as calls:
                result = fn(own, k, leader)
            if (most := max((call.bytes for call in calls), default=0)) > 8 * k:
                raise Stop(
                    f"A collective was given {most:,} bytes, and k is only {k}. No message may "
                    "be longer than k numbers, however many ranks there are."
                )
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise Stop("It must return a tuple: mean, residual.")
            return result

        return tuple(map(list, zip(*on_real_ranks(on_a_rank, [(own,) for own in x]), strict=True)))

    for N, n, k, leader in ((3, 8, 2, 1), (4, 40, 3, 3)):
        x = [(torch.randperm(n, generator=generator) - n / 2 - 0.25).double() for _ in range(N)]

        def outcome(places: Tensor, x: list[Tensor] = x, divisor: int = N) -> dict[str, Any]:
            sent = [_keep(own, places) for own in x]
            mean = torch.stack(sent).sum(dim=0) / divisor
            residual = [own - part for own, part in zip(x, sent, strict=True)]
            return {"mean": [mean.clone() for _ in x], "residual": residual}

        right = outcome(places := _top(x[leader], k))
        wrong = {
            "Those are rank 0's places. The leader changes from step to step.": (
                outcome(_top(x[0], k))
            ),
            "A large negative number matters as much as a large positive one.": (
                outcome(x[leader].topk(k).indices)
            ),
            "That is the sum, and not the mean.": outcome(places, divisor=1),
            "The residual is what this rank did not send. The others' values have no part in it.": (
                right | {"residual": [own - right["mean"][0] for own in x]}
            ),
        }
        yield Case(
            f"{N} ranks, {n} numbers, k = {k}, and rank {leader} leads",
            (x, k, leader),
            right,
            [Mistake(result, hint) for hint, result in wrong.items()],
            drive=drive,
        )


def feedback_step(generator: Generator) -> Iterator[Case]:
    for N, n, k in ((2, 6, 2), (3, 8, 3)):
        # bfloat16 keeps 8 bits, so from 256 up it drops the quarters.
        g = [(torch.randperm(n, generator=generator) * 100 - 330).double() for _ in range(N)]
        e = [torch.randint(1, 4, (n,), generator=generator).double() / 4 for _ in range(N)]
        x = [a + b for a, b in zip(g, e, strict=True)]
        exact = [_keep(own, _top(own, k)) for own in x]
        rounded = [own.bfloat16().double() for own in exact]

        def outcome(sent: list[Tensor], left: list[Tensor], paid: list[Tensor]) -> dict[str, Any]:
            residual = [a - b for a, b in zip(left, paid, strict=True)]
            return {"mean": [torch.stack(sent).mean(dim=0) for _ in sent], "residual": residual}

        planted = outcome(rounded, x, exact)
        yield Case(
            f"{N} ranks, {n} numbers, and k = {k}",
            (g, e, k),
            outcome(rounded, x, rounded),
            [
                Mistake(planted, "The bug is not fixed yet. This is its symptom.", True),
                Mistake(outcome(exact, x, exact), "Nothing is lost now, but keep the bfloat16."),
                Mistake(outcome(rounded, g, rounded), "That forgets the old residual."),
            ],
        )


EXERCISES: dict[str, Exercise] = {
    cases.__name__: cases for cases in (largest_matrix_rank, follow_the_leader, feedback_step)
}
