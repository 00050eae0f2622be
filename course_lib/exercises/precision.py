"""Lesson 11's exercises. The expected values come from whole vectors that were never sharded."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.toolkit.cases import Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import on_real_ranks, watch_real_ranks
from course_lib.views import table

_LR = 0.5
_ROUNDING = 0.003  # of an element. On four ranks, float16 costs at most four roundings of 0.05%.


def largest_mixed_model(generator: Generator) -> Iterator[Case]:
    """With 80 GB on each of 64 ranks, the four stages allow 5, 19, 36 and 320 billion parameters.
    Up to stage 2, the bytes that every rank holds set a ceiling that more ranks cannot lift. Only
    at stage 3 does the largest model grow in proportion to N.
    """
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
    """Convert first, because float16 can hold neither the squares of the scaled gradient nor the
    smallest true elements. Unscale before you clip, because `max_norm` is a limit on the true
    gradient. With the library, call `scaler.unscale_(optimizer)`, then
    `optimizer.clip_grad_norm_(max_norm)`, and then `scaler.step(optimizer)`.
    """

    def drive(fn: Function, shards: list[Tensor], *settings: float) -> list[Any]:
        results = on_real_ranks(fn, [(shard, *settings) for shard in shards])
        if any(isinstance(own, Tensor) and own.dtype != torch.float32 for own in results):
            raise Fault(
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


def mean_through_float16(generator: Generator) -> Iterator[Case]:
    """Terms can be added only if they have the same scale, so the ranks must agree on it before
    anything is rounded. The best scale puts the sum of N terms just under float16's largest number,
    which leaves the most room for the small elements. Here the gradient already exists in float32,
    so its size can be measured, and no step is ever skipped. A loss scale has to be chosen before
    backward, which is why it is found by trial.
    """

    def drive(fn: Function, g: Tensor, sizes: list[int]) -> list[Tensor]:
        n, mean = len(g), g.mean(dim=0)
        args = [([tensor.clone() for tensor in own.split(sizes)],) for own in g]
        results, calls = watch_real_ranks(fn, args)
        for own in results:
            if not isinstance(own, list | tuple) or list(map(_form, own)) != [
                _form(tensor) for tensor in mean.split(sizes)
            ]:
                raise Fault(
                    "Every rank must return a list of float32 vectors, like the one it got."
                )
            _check_rounded_mean(torch.cat(list(own)), mean, sizes, n)
        # The elements in 16 bits, and a float64 for each tensor to every other rank.
        most = all_reduce_bytes(len(mean), n) // 2 + (n - 1) * len(sizes) * 8
        check_cost(calls, [most] * n, "The elements must travel in 16 bits.", 3)
        return [mean.clone() for _ in results]  # they differ from it only by float16's rounding

    for n, largest in ((3, [1.0]), (4, [2.0**-30, 2.0**20, 1.0]), (3, [4.0, 0.0])):
        sizes = [60 + 7 * place for place in range(len(largest))]
        tensors = []
        for size, top in zip(sizes, largest, strict=True):
            # A place has one sign on all ranks, so that no mean is the remains of a cancellation.
            signs = 1 - 2 * torch.randint(2, (size,), generator=generator)
            terms = (1 + torch.rand(n, size, generator=generator)) / 2 * signs
            terms *= torch.logspace(0, -7, size)
            terms[:, 0] = -(1 + 2**-8)  # the largest: bfloat16 would round it by 0.4%
            if len(sizes) == 1:
                terms[1:, 0] /= 4  # so that ranks which choose scales alone choose different ones
            tensors.append(top * terms)
        g = torch.cat(tensors, dim=1)
        description = f"{n} ranks, tensors whose largest elements are about {largest}"
        yield Case(description, (g, sizes), [g.mean(dim=0)] * n, drive=drive)


def _form(tensor: Any) -> Any:
    return (tensor.shape, tensor.dtype) if isinstance(tensor, Tensor) else None


def _check_rounded_mean(result: Tensor, mean: Tensor, sizes: list[int], n: int) -> None:
    """Right answers round in many ways, so a mistake is known by its symptom, and not its bits."""

    def near(actual: Tensor, expected: Tensor) -> Tensor:
        return (actual - expected).abs() <= _ROUNDING * expected.abs()

    pairs = zip(result.split(sizes), mean.split(sizes), strict=True)
    for place, (actual, expected) in enumerate(pairs):
        if near(actual, expected).all():
            continue
        large = expected.abs() >= expected.abs().max() / 100
        if not expected.any():
            hint = "A tensor of zeros must stay zero. What scale does it get?"
        elif not actual.isfinite().all():
            hint = "float16 overflowed. It must hold the sum of all N ranks' largest magnitudes."
        elif not actual.any():
            hint = "A whole tensor has underflowed to zero. Each tensor needs a scale of its own."
        elif near(actual, n * expected)[large].all():
            hint = f"{n}× too large: summed, not averaged?"
        elif near(actual, expected)[large].all():
            hint = "The small elements have lost their digits. Use the top of float16's range."
        elif torch.allclose(actual[large], expected[large], rtol=0.02, atol=0):
            hint = (
                "It is close, but has too few digits. Send float16, which has more than bfloat16."
            )
        else:
            hint = "Even the large elements are wrong. Do all ranks use, and undo, the same scale?"
        first = int((~near(actual, expected)).nonzero()[0])
        row = [place, first, f"{expected[first]:.5g}", f"{actual[first]:.5g}"]
        raise Fault(hint, table(["tensor", "element", "expected", "yours"], [row]))


def step_or_skip(generator: Generator) -> Iterator[Case]:
    """Only the ranks that saw the overflow halved their scale, so later sums mixed terms of
    different scales. And `inf + -inf` is NaN, which `isinf` does not find. Everything that follows
    from an overflow must be decided by the vote, and never by what one rank has seen.
    """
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


EXERCISES = (largest_mixed_model, unscale_and_clip, mean_through_float16, step_or_skip)
