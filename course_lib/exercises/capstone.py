"""Lesson 09's exercises."""

import math
from collections.abc import Iterator

import torch
from torch import Generator

from course_lib.exercises.checker import Budget, Case, Exercise, Mistake
from course_lib.exercises.collectives import all_reduce_bytes, fewest_bytes, inputs

__all__: list[str] = []


def fewest_ranks(generator: Generator) -> Iterator[Case]:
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
                Mistake(
                    [torch.as_tensor(overflowed).float()] * n,
                    "The bug's symptom is still there.",
                    True,
                ),
                Mistake([mean.half()] * n, "Turn the result back into float32."),
            ],
            Budget(
                sent,
                "The point was to send 2 bytes for each number.",
                least=fewest_bytes(len(mean), n) // 2,
            ),
        )


EXERCISES: dict[str, Exercise] = {
    cases.__name__: cases for cases in (fewest_ranks, smallest_h, half_precision_mean)
}
