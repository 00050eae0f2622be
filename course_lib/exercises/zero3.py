"""Lesson 10's exercises. The expected values come from whole weights that were never sharded."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.collectives.flat import shard_of
from course_lib.exercises.toolkit.by_rank import inputs, shards_of
from course_lib.exercises.toolkit.cases import Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import on_real_ranks
from course_lib.memory import Allocations


def ranks_needed(generator: Generator) -> Iterator[Case]:
    """The whole units do not shrink with N. So the largest unit sets a floor that no number of
    ranks can lower, and a model of one unit gains nothing from stage 3. Each unit of prefetching
    raises that floor, so it buys time with memory.
    """

    def fewest(each: int, psi: int, room: int) -> int:
        return -(-each * psi // room)

    drawn = int(torch.randint(10**9, 10**10, (), generator=generator))
    for psi, unit, prefetch, memory in (
        (1000, 50, 1, 2100),
        (70 * 10**9, 856 * 10**6, 1, 60 * 10**9),
        (drawn, drawn // 32, 3, 10 * 10**9),
        (1000, 50, 0, 4800),
    ):
        room = memory - 4 * unit * (prefetch + 4)
        yield Case(
            f"Ψ = {psi:,}, units of {unit:,}, prefetch={prefetch}, {memory:,} bytes",
            (psi, unit, prefetch, memory),
            fewest(16, psi, room),
            [
                Mistake(fewest(16, psi, memory), "The whole units need room too."),
                Mistake(16 * psi // room, "Round up: with one rank too few, it does not fit."),
                Mistake(
                    fewest(16, psi, memory - unit * (prefetch + 4)),
                    "`unit` counts parameters, and each takes 4 bytes.",
                ),
                Mistake(
                    fewest(16, psi, memory - 16 * unit * (prefetch + 4)),
                    "A whole unit has no state: it takes 4 bytes a parameter.",
                ),
                Mistake(
                    fewest(12, psi, room),
                    "At stage 3 the weights are sharded too, so a rank has 16Ψ/N, and not 12Ψ/N.",
                ),
            ],
        )


def twice_used_gradient(generator: Generator) -> Iterator[Case]:
    """A weight's gradient is not finished until backward has passed all of its uses. That is why a
    tied weight belongs to a unit that encloses them all. It is then gathered once, and the
    gradients of its uses are added on the rank before anything is sent.
    """
    for description, n, x in inputs(generator, (4, 2), (3, 3), (8, 12), (2, 4)):
        d = len(x[0])
        W = torch.randint(-3, 4, (d, d), generator=generator).float()
        first, second = (W.clone().requires_grad_() for _ in range(2))
        (second @ first @ torch.stack(x, 1)).sum().div(n).backward()
        assert first.grad is not None and second.grad is not None
        whole = first.grad + second.grad
        one_use = "That is the gradient of only one of the two uses. They add up."
        yield Case(
            description,
            (shards_of(W, n), x),
            shards_of(whole, n),
            [
                Mistake(shards_of(n * whole, n), f"{n}× too large: summed, not averaged?"),
                Mistake(shards_of(first.grad, n), one_use),
                Mistake(shards_of(second.grad, n), one_use),
            ],
            Budget(
                all_reduce_bytes(d * d, n),
                "Keep W whole between its two uses, and add the two gradients before sending them.",
            ),
            sharded=[""],
        )


def evaluate_sharded(generator: Generator) -> Iterator[Case]:
    """The batches no longer divided evenly, so one rank stopped gathering while another went on.
    The usual cure is to agree on the largest number of batches, with an all-reduce, and have the
    ranks that run out compute on a dummy batch. A neater one here is to swap the loops, so that the
    number of gathers does not depend on the data at all. The same bug appears in generation, when
    one rank's text ends before another's.
    """

    def drive(fn: Function, shards: Any, batches: Sequence[Any]) -> list[Any]:
        def on_a_rank(own: list[Tensor], own_batches: list[Tensor]) -> Any:
            with Allocations() as made:
                result = fn(own, own_batches)
            # The checker's own two copies of this rank's shards are at most 2/3 of the model.
            if made.peak > 0.75 * len(batches) * sum(shard.nbytes for shard in own):
                raise Fault(
                    "A rank held most of the model at once. The model is sharded because "
                    "it does not fit, so free each layer before you gather the next."
                )
            return result

        return on_real_ranks(on_a_rank, list(zip(shards, batches, strict=True)), "Deadlock: ")

    d, layers = 48, 24
    for counts in ((2, 1, 1), (0, 3, 1)):
        n = len(counts)
        weights = list(torch.linalg.qr(torch.randn(layers, d, d, generator=generator)).Q)
        batches = [list(torch.randn(count, 2, d, generator=generator)) for count in counts]
        sums = [
            [reduce(lambda h, W: h @ W.T, weights, x).square().sum() for x in own]
            for own in batches
        ]

        def totals(most: int, sums: Sequence[list[Tensor]] = sums) -> list[Tensor]:
            return [sum(own[:most], torch.zeros(())) for own in sums]

        yield Case(
            f"{n} ranks with {', '.join(map(str, counts))} batches",
            ([[shard_of(W, r, n) for W in weights] for r in range(n)], batches),
            totals(max(counts)),
            [Mistake(totals(min(counts)), "The extra batches were dropped. Every one must count.")],
            drive=drive,
        )


EXERCISES = (ranks_needed, twice_used_gradient, evaluate_sharded)
