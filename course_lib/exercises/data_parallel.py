"""Lesson 02's exercises. The expected values come from plain torch on the joined data."""

from collections.abc import Iterator

import torch
from torch import Generator

from course_lib.exercises.checker import Budget, Case, Exercise, Mistake
from course_lib.exercises.collectives import all_reduce_bytes, fewest_bytes, inputs

__all__: list[str] = []


def weighted_gradient(generator: Generator) -> Iterator[Case]:
    for description, n, g in inputs(generator, (4, 4), (3, 7), (8, 50), (1, 3)):
        counts = (torch.arange(n) % 3 + torch.randint(1, 4, (), generator=generator)).float()
        rows = torch.stack(g)
        total = counts @ rows
        yield Case(
            f"{description}, from {counts.int().tolist()} examples",
            (g, [count.clone() for count in counts]),
            [total / counts.sum()] * n,
            [
                Mistake([rows.mean(dim=0)] * n, "That is the plain mean. Weigh by the counts."),
                Mistake([total / n] * n, "Divide by the number of examples, not of ranks."),
                Mistake([total] * n, "That is the gradient of the summed loss. Divide it."),
                Mistake([total / c for c in counts], "Divide by all ranks' examples together."),
            ],
            Budget(
                all_reduce_bytes(len(total), n) + all_reduce_bytes(1, n),
                "One all-reduce of the gradient, and one of a number, are enough.",
                least=fewest_bytes(len(total), n) + 1,  # the counts must be sent somehow too
            ),
        )


def accumulated_gradient(generator: Generator) -> Iterator[Case]:
    for passes, (description, n, g) in enumerate(inputs(generator, (4, 4), (2, 7), (8, 50)), 2):
        micro = [[own + 2 * number for own in g] for number in range(passes)]
        mean = torch.stack(g).mean(dim=0) + passes - 1
        sent = all_reduce_bytes(len(mean), n)
        yield Case(
            f"{description}, {passes} micro-batches",
            (micro,),
            [mean] * n,
            [
                Mistake([mean * passes] * n, f"{passes}× too large: the micro-batches are summed."),
                Mistake([mean * n] * n, f"{n}× too large: the ranks are summed, not averaged."),
                Mistake([own + passes - 1 for own in g], "Each rank has only its own mean."),
            ],
            Budget(
                sent, "Add up on each rank first, and send once.", least=fewest_bytes(len(mean), n)
            ),
        )


def average_in_one_bucket(generator: Generator) -> Iterator[Case]:
    for description, n, g in inputs(generator, (4, 8), (3, 8), (8, 50), (1, 5)):
        matrices, biases = [t[2:].view(-1, 3).clone() for t in g], [t[:2].clone() for t in g]
        matrix, bias = (torch.stack(by_rank).mean(dim=0) for by_rank in (matrices, biases))
        sent = all_reduce_bytes(len(g[0]), n)
        yield Case(
            description,
            (matrices, biases),
            {"matrices": [matrix] * n, "biases": [bias] * n},
            [
                Mistake(
                    {"matrices": [matrix * n] * n, "biases": [bias * n] * n},
                    f"{n}× too large: summed, not averaged?",
                ),
                Mistake(
                    {"matrices": [matrix.flatten()] * n, "biases": [bias] * n},
                    "The matrices are still flat. Give them their shape back.",
                ),
            ],
            Budget(sent, "One all-reduce is enough.", least=fewest_bytes(len(g[0]), n), calls=1),
        )


def clipped_sgd_step(generator: Generator) -> Iterator[Case]:
    def clip(g: torch.Tensor, limit: float) -> torch.Tensor:
        return g * (limit / g.norm()).clamp(max=1)

    for description, n, g in inputs(generator, (4, 4), (3, 7), (8, 50)):
        w, mean = torch.ones_like(g[0]), torch.stack(g).mean(dim=0)
        for limit in (mean.norm().item() / 2, mean.norm().item() * 1.1):
            clipped_first = sum(clip(own, limit) for own in g) / n
            yield Case(
                f"{description}, max_norm {limit:.1f}",
                ([w.clone() for _ in g], g, 1.0, limit),
                [w - clip(mean, limit)] * n,
                [
                    Mistake([w - clipped_first] * n, "The bug's symptom is still there.", True),
                    Mistake(
                        [w - mean] * n, "The step is not clipped, though the mean is too long."
                    ),
                    Mistake(
                        [w - clip(n * mean, limit) / n] * n, "It clips the sum. Clip the mean."
                    ),
                ],
                Budget(all_reduce_bytes(len(w), n), "One all-reduce is enough."),
            )


EXERCISES: dict[str, Exercise] = {
    cases.__name__: cases
    for cases in (weighted_gradient, accumulated_gradient, average_in_one_bucket, clipped_sgd_step)
}
