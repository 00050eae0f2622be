"""Lesson 11's exercises. The expected values come from whole vectors that were never sharded."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.checker import Budget, Case, Exercise, Mistake, Stop
from course_lib.exercises.collectives import all_reduce_bytes
from course_lib.exercises.real_ranks import on_real_ranks

__all__: list[str] = []

_LR = 0.5


def largest_mixed_model(generator: Generator) -> Iterator[Case]:
    drawn = int(torch.randint(10**10, 10**11, (), generator=generator))
    for memory, n in ((1000, 4), (80 * 10**9, 64), (drawn, 7)):
        for stage in (2, 1, 3, 0):

            def most(*sizes: int, stage: int = stage, memory: int = memory, n: int = n) -> int:
                """`sizes` are a parameter's bytes of state, gradient, weight, and any others."""
                return memory * n // (sum(sizes[:stage]) + n * sum(sizes[stage:]))

            yield Case(
                f"{memory:,} bytes a rank, N = {n}, stage {stage}",
                (memory, n, stage),
                most(12, 2, 2),
                [
                    Mistake(
                        most(8, 2, 2), "The master weights are missing: 4 more bytes of state."
                    ),
                    Mistake(
                        most(8, 4, 4),
                        "Those are float32's sizes. In mixed precision, a weight and its gradient "
                        "take 2 bytes each.",
                    ),
                    Mistake(
                        most(8, 2, 2, 4),
                        "Only its owner needs a master weight, so it is sharded with m and v.",
                    ),
                    Mistake(most(12, 2, 2) + 1, "That is one too many to fit. Round down."),
                ],
            )


def unscale_and_clip(generator: Generator) -> Iterator[Case]:
    def drive(fn: Callable[..., Any], shards: list[Tensor], *settings: float) -> list[Any]:
        results = on_real_ranks(fn, [(shard, *settings) for shard in shards])
        if any(isinstance(own, Tensor) and own.dtype != torch.float32 for own in results):
            raise Stop(
                "It must return float32. In float16, a small gradient would underflow again."
            )
        return results

    def clipped(g: Tensor, norm: Tensor, limit: float) -> Tensor:
        return g * (limit / norm).clamp(max=1)

    for n, unit, scale, share in (
        (3, 8, 8.0, 0.5),
        (2, 8, 8.0, 16.0),  # short enough, even while it is scaled
        (2, 1024, 1024.0, 0.25),  # float16 cannot hold the squares
        (2, 1, 2.0**30, 2.0**30),  # float16 cannot hold the true gradient
    ):
        scaled = torch.randint(1, 10, (n, 2), generator=generator).float() * unit
        g, narrow = scaled / scale, (scaled / scale).half().float()
        limit = share * g.norm().item()
        wrong = {
            "Each rank clips by its own shard's norm. All need the whole one.": clipped(
                g, g.norm(dim=1, keepdim=True), limit
            ),
            "It clips by the scaled norm. Divide by the scale first.": clipped(
                g, scaled.norm(), limit
            ),
            "Norms do not add up. Their squares do.": clipped(g, g.norm(dim=1).sum(), limit),
            "The gradient is never divided by the scale.": clipped(scaled, scaled.norm(), limit),
            "A gradient that is already short enough must be left as it is.": g * share,
            "It is all zeros: float16 overflowed or underflowed. Convert to float32 first.": (
                clipped(narrow, scaled.half().square().sum().float().sqrt() / scale, limit)
            ),
        }
        yield Case(
            f"{n} ranks, scale {scale:,.0f}, max_norm {limit:.3g}",
            ([own.half() for own in scaled], scale, limit),
            list(clipped(g, g.norm(), limit)),
            [Mistake(list(result), hint) for hint, result in wrong.items()],
            drive=drive,
        )


def step_or_skip(generator: Generator) -> Iterator[Case]:
    inf, nan = torch.inf, torch.nan
    for n, spoiled in ((4, {1: inf, 2: nan}), (3, {2: nan}), (3, {}), (8, {0: -inf}), (1, {})):
        masters, g = torch.randint(1, 10, (2, n, 2), generator=generator).float()
        for rank, value in spoiled.items():
            g[rank, 0] = value
        bad, infinite = ~g.isfinite().all(dim=1), g.isinf().any(dim=1)
        anywhere, nowhere = bad.any().expand(n), torch.zeros(n, dtype=torch.bool)

        def outcome(skips: Tensor, halves: Tensor, w: Tensor = masters, g: Tensor = g) -> Any:
            after = torch.where(skips[:, None], w, w - _LR * g)
            return {"masters": list(after), "scales": list(torch.where(halves, 4.0, 8.0))}

        mistakes = [
            Mistake(
                outcome(anywhere, bad),
                "All ranks skip, but only some lower their scale. Their next gradients would be "
                "added at different scales.",
            ),
            Mistake(outcome(bad, bad), "Each rank decides alone, so part of the model steps."),
            Mistake(
                outcome(anywhere, nowhere), "The scale never falls, so it will overflow again."
            ),
        ]
        if infinite.any():
            planted = outcome(anywhere, infinite)
            mistakes.append(
                Mistake(planted, "The bugs are not fixed yet. This is a symptom.", True)
            )
        else:
            hint = "A NaN got into the masters. Overflows of both signs add up to NaN, not to inf."
            mistakes.append(Mistake(outcome(nowhere, nowhere), hint))
        found = ", ".join(f"{value} on rank {rank}" for rank, value in spoiled.items())
        yield Case(
            f"{n} ranks, {found or 'no overflow'}",
            (
                [own.clone() for own in masters],
                [8 * own for own in g],
                [torch.tensor(8.0) for _ in range(n)],
                _LR,
            ),
            outcome(anywhere, anywhere),
            mistakes,
            Budget(2 * all_reduce_bytes(1, n), "One number from each rank is enough."),
        )


EXERCISES: dict[str, Exercise] = {
    cases.__name__: cases for cases in (largest_mixed_model, unscale_and_clip, step_or_skip)
}
