"""Lesson 09's exercises."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import UNFIXED, Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost, fewest_bytes
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.exercises.toolkit.traffic import whole_bytes_sent
from course_lib.experiments import compare


def fewest_ranks(generator: Generator) -> Iterator[Case]:
    """More ranks shrink only the gradients and the state. The weights stay whole, so as they come
    near to filling the GPU, the number of ranks that you need grows without bound. On 80 GB that
    wall is at 20 billion parameters, and lesson 10 gets past it by sharding the weights too.
    """
    drawn = int(torch.randint(10**10, 19 * 10**9, (), generator=generator))
    for psi, memory in (
        (10, 57),
        (10, 160),
        (7 * 10**9, 80 * 10**9),
        (drawn, 80 * 10**9),
        (10, 40),
    ):
        spare = memory - 4 * psi
        exact = 12 * psi / spare if spare > 0 else 0
        yield Case(
            f"Ψ = {psi:,}, {memory:,} bytes a GPU",
            (psi, memory),
            math.ceil(exact),
            [
                Mistake(math.floor(exact), "Round up: that many ranks are not quite enough."),
                Mistake(exact, "Round up to a whole number of ranks."),
                Mistake(math.ceil(16 * psi / memory), "That is stage 3. The weights stay whole."),
            ],
            crashes={ZeroDivisionError: "If the weights alone fill the GPU, return 0."},
        )


def smallest_h(generator: Generator) -> Iterator[Case]:
    """The number of ranks hardly matters here, since a rank sends between one and two times the
    model however many there are. What sets `h` is the time to send the model, divided by the time
    of a step. A larger model lengthens both alike, so it is the link and the tokens in a step that
    decide.
    """
    drawn = int(torch.randint(10**8, 10**9, (), generator=generator))
    for psi, n, bandwidth, step in ((1000, 4, 1000, 7.0), (drawn, 16, 1.25e9, 0.3), (8, 2, 1e9, 1)):

        def h(factor: float, ratio: float = 10 * 4 * psi / bandwidth / step) -> int:
            return math.ceil(factor * ratio)

        yield Case(
            f"Ψ = {psi:,}, N = {n}, {bandwidth:g} bytes a second, {step} s a step",
            (psi, n, bandwidth, step),
            h(2 * (n - 1) / n),
            [
                Mistake(h((n - 1) / n), "An all-reduce has two halves."),
                Mistake(h((n - 1) / n / 2), "Ψ counts elements, and each has 4 bytes."),
                Mistake(h(2), "A rank sends 2Ψ(N−1)/N elements, a little less than 2Ψ."),
                Mistake(h(2 * (n - 1) / n) - 1, "Round up."),
            ],
        )


def half_precision_mean(generator: Generator) -> Iterator[Case]:
    """The sum overflowed inside the all-reduce, although the mean would have fitted, so the cure is
    to divide first. The price is that tiny gradients now round to zero sooner. Lesson 11 introduces
    bfloat16, a 16-bit format that has neither problem, but keeps fewer digits.
    """
    for description, n, x in inputs(generator, (4, 4), (8, 48), (2, 6)):
        g = [4096 * own.mul(3).round().clamp(-9, 9) for own in x]  # all exact in float16
        g[0][0] = g[1][0] = 36864
        mean, overflowed = torch.stack(g).mean(dim=0), sum(own.half() for own in g) / n
        sent = all_reduce_bytes(len(mean), n) // 2
        yield Case(
            description,
            (g,),
            [mean] * n,
            [
                Mistake([torch.as_tensor(overflowed).float()] * n, UNFIXED, True),
                Mistake([mean.half()] * n, "Turn the result back into float32."),
            ],
            Budget(
                sent,
                "The point was to send 2 bytes for each number.",
                least=fewest_bytes(len(mean), n) // 2,
            ),
        )


def one_bit_vote(generator: Generator) -> Iterator[Case]:
    """Packed bits cannot be added on the way, since a sum of votes no longer fits in a bit. But an
    owner can unpack its shard of every rank's votes, count them, and pack the outcome, which is one
    bit again. So a rank sends a thirty-second of what a float32 all-reduce sends, on any number of
    ranks. Lesson 13 sends rounded gradients in the same way.
    """

    def drive(fn: Function, g: list[Tensor], right: list[Tensor]) -> list[Any]:
        N, psi = len(g), len(g[0])
        results, calls = watch_real_ranks(fn, [(own,) for own in g])
        results = [own.float() if isinstance(own, Tensor) else own for own in results]
        if isinstance(results[0], Tensor) and results[0].numel() > psi:
            raise Fault(f"It returned {results[0].numel()} numbers for {psi}. Cut off the padding.")
        if compare(right, results):
            hint = (
                "A bool or an int8 takes a whole byte, so pack eight votes into each."
                if whole_bytes_sent(calls[0]) >= psi * (N - 1) // N
                else "Gathering everyone's votes costs more with every rank. Let each rank count "
                "the votes for one shard."
            )
            check_cost(calls, [2 * (N - 1) * math.ceil(psi / (8 * N))] * N, hint)
        return results

    for N, psi in ((3, 20), (4, 203)):
        rows = torch.randint(-4, 6, (N, psi), generator=generator).float()
        # Whatever was drawn, a large gradient is outvoted here, and a zero decides a vote.
        rows[:, :2] = 1
        rows[0, 0], rows[: N - 1, 1] = -9, 0
        ups = (rows > 0).sum(dim=0)

        def signs(up: Tensor, N: int = N) -> list[Tensor]:
            return [torch.where(own, 1.0, -1.0) for own in up.expand(N, -1)]

        right = signs(2 * ups > N)
        wrong = {
            "A weight that lost the vote gets −1, and not 0.": [own.clamp(min=0) for own in right],
            "A gradient of exactly zero votes down.": signs(2 * (rows >= 0).sum(dim=0) > N),
            "A tie goes down: up needs more than half of the votes.": signs(2 * ups >= N),
            "Each rank followed its own vote alone.": signs(rows > 0),
        }
        yield Case(
            f"{N} ranks, {psi} elements on each",
            ([row.clone() for row in rows], right),
            right,
            [Mistake(gives, hint) for hint, gives in wrong.items()],
            drive=drive,
        )


EXERCISES = (fewest_ranks, smallest_h, half_precision_mean, one_bit_vote)
