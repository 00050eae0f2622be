"""Lesson 06's exercises."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from course_lib.exercises.checker import Budget, Case, Exercise, Mistake
from course_lib.exercises.collectives import all_reduce_bytes, fewest_bytes, inputs
from course_lib.local_sgd import QuadraticRule, lr_curve, plan_rounds

__all__: list[str] = []


def count_syncs(generator: Generator) -> Iterator[Case]:
    drawn = int(torch.randint(500, 1000, (), generator=generator))
    curves = [[1.0] * 4 + [0.5] * 4 + [0.25] * 9, [0.5] * 5 + [0.0] * 9]
    curves.append(list(map(lr_curve("cosine", 1.5, drawn), range(drawn))))
    for lrs, min_h in zip(curves, (1, 2, 3), strict=True):

        def count(lrs: list[float] = lrs, min_h: int = min_h, power: int = 2) -> int:
            return len(plan_rounds(QuadraticRule(1.0, len(lrs), min_h, power=power), lrs))

        shown = lrs if len(lrs) < 20 else f"a cosine over {len(lrs)} steps"
        yield Case(
            f"alpha = 1, min_h = {min_h}, lrs = {shown}",
            (lrs, 1.0, min_h),
            count(),
            [
                Mistake(
                    count() - 1,
                    "One too few. Round h down; and a short last round ends in a sync too.",
                ),
                Mistake(count(power=1), "That is the linear rule. Square alpha / lr."),
                Mistake(count(min_h=1), "No round is shorter than min_h, but for the last."),
                Mistake(count([lr or 9.0 for lr in lrs]), "At lr = 0 the round runs to the end."),
            ],
            crashes={ZeroDivisionError: "At lr = 0 nothing drifts, so the round runs to the end."},
        )


def local_round(generator: Generator) -> Iterator[Case]:
    for h, (description, n, optima) in enumerate(inputs(generator, (4, 4), (3, 7), (8, 50)), 2):
        w, sent = torch.zeros_like(optima[0]), all_reduce_bytes(len(optima[0]), n)
        curvatures = [torch.tensor(0.5 + r % 3 / 2) for r in range(n)]
        pairs = list(zip(curvatures, optima, strict=True))
        ends = [best * (1 - (1 - c / 2) ** h) for c, best in pairs]
        together = w
        for _ in range(h):
            together = together - sum(c * (together - best) for c, best in pairs) / n / 2
        yield Case(
            f"{description}, h = {h}",
            ([w.clone() for _ in optima], curvatures, optima, 0.5, h),
            [sum(ends) / n] * n,
            [
                Mistake(ends, "The ranks never average."),
                Mistake([sum(ends)] * n, f"{n}× too large: summed, not averaged?"),
                Mistake([together] * n, "That is data parallel. Average once, after h steps."),
            ],
            Budget(sent, "One all-reduce for the round is enough.", least=fewest_bytes(len(w), n)),
        )


def diloco_sync(generator: Generator) -> Iterator[Case]:
    for description, n, w in inputs(generator, (4, 4), (3, 7), (8, 50)):
        start, momentum, mean = w[0].flip(0) + 5, w[-1] - 1, torch.stack(w).mean(dim=0)

        def step(
            gradient: Tensor, start: Tensor = start, old: Tensor = momentum, n: int = n
        ) -> dict:
            new = 0.5 * old + gradient
            return {"w": [start - 0.75 * new] * n, "momentum": [new] * n}

        sent = all_reduce_bytes(len(mean), n)
        yield Case(
            f"{description}, lr = 0.75, beta = 0.5",
            ([start.clone() for _ in w], w, [momentum.clone() for _ in w], 0.75, 0.5),
            step(start - mean),
            [
                Mistake(step(mean - start), "The sign is wrong: a gradient points uphill."),
                Mistake(
                    step(start - mean, start=mean), "Step from the round's start, not the mean."
                ),
            ],
            Budget(
                sent,
                "The ranks already share the start and the momentum.",
                least=fewest_bytes(len(mean), n),
            ),
        )


def sync_with_adam(generator: Generator) -> Iterator[Case]:
    for description, n, w in inputs(generator, (4, 4), (3, 7), (8, 50)):
        m = [own.flip(0) - 5 for own in w]
        v = [own.square() + 1 for own in m]
        w_mean, m_mean, v_mean = (torch.stack(by_rank).mean(dim=0) for by_rank in (w, m, v))
        yield Case(
            description,
            (w, m, v),
            {"w": [w_mean] * n, "m": [m_mean] * n, "v": [v_mean] * n},
            [
                Mistake(
                    {"w": [w_mean] * n, "m": [m_mean * n] * n, "v": [v_mean * n] * n},
                    "The bug's symptom is still there.",
                    planted=True,
                ),
                Mistake({"w": [w_mean] * n, "m": m, "v": v}, "m and v are to be averaged too."),
            ],
            Budget(all_reduce_bytes(3 * len(w_mean), n), "One all-reduce is enough.", calls=1),
        )


EXERCISES: dict[str, Exercise] = {
    cases.__name__: cases for cases in (count_syncs, local_round, diloco_sync, sync_with_adam)
}
