"""Lesson 07's exercises."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.experiments import compare


def mean_of_normalized(generator: Generator) -> Iterator[Case]:
    """A rank knows its own norm without asking, so this costs exactly what the plain mean costs.
    Yet no rank can now move the result by more than 1/N, however long its gradient is. Keep this
    method in mind, because section 6 uses it as the baseline that AdaCons has to beat.
    """
    for description, n, g in inputs(generator, (4, 4), (3, 7), (8, 50)):
        rows = torch.stack(g)
        right, mean = (rows / rows.norm(dim=1, keepdim=True)).mean(dim=0), rows.mean(dim=0)
        yield Case(
            description,
            (g,),
            [right] * n,
            [
                Mistake([mean / mean.norm()] * n, "Normalize each rank's own, before the mean."),
                Mistake([right * n] * n, f"{n}× too large: summed, not averaged?"),
            ],
            Budget(all_reduce_bytes(len(mean), n), "A rank knows its own norm without asking."),
        )


def raw_from_shards(generator: Generator) -> Iterator[Case]:
    """Dot products and squared norms are sums over elements, so the shards' parts of them add up.
    Norms and ratios are not, so the root and the division must wait until after the all-reduce. The
    message has 2N numbers however large the model is, which makes the alphas almost free.
    """
    for description, n, g in inputs(generator, (4, 8), (3, 30), (8, 80)):
        rows = torch.stack(g).double()
        shards = [shard.clone() for shard in rows.chunk(n, dim=1)]

        def raw(rows: Tensor) -> Tensor:
            return rows @ rows.mean(dim=0) / rows.norm(dim=1)

        dots = rows @ rows.mean(dim=0)
        yield Case(
            description,
            (shards,),
            [raw(rows)] * n,
            [
                Mistake([raw(shard) for shard in shards], "Each rank used only its own columns."),
                Mistake([sum(map(raw, shards))] * n, "Ratios do not add up. Divide after the sum."),
                Mistake(
                    [dots / sum(shard.norm(dim=1) for shard in shards)] * n,
                    "Norms do not add up. Their squares do.",
                ),
                Mistake([raw(rows) * n] * n, f"{n}× too large: ḡ is the mean, not the sum."),
            ],
            Budget(2 * all_reduce_bytes(2 * n, n), "2N numbers from each rank are enough."),
        )


def _median(rows: Tensor, iterations: int, power: int = 1, normalized: bool = True) -> Tensor:
    """Weiszfeld's iteration in one process, on the gradients themselves."""
    z = rows.mean(dim=0)
    for _ in range(iterations):
        weights = (rows - z).norm(dim=1) ** -power
        z = weights @ rows / (weights.sum() if normalized else 1)
    return z


def geometric_median(generator: Generator) -> Iterator[Case]:
    """Every estimate is a weighted sum of the N gradients, so the N × N matrix of their dot
    products holds all that the iteration needs, and any number of iterations costs no further
    message. AdaCons's raw values follow from the same matrix. But the median gives less say to a
    gradient that is far from the others, where AdaCons gives more to one that is long enough to
    dominate the mean.
    """

    def drive(fn: Function, g: list[Tensor], iterations: int) -> list[Any]:
        N = len(g)
        results, calls = watch_real_ranks(fn, [(own, iterations) for own in g])
        if compare([_median(torch.stack(g), iterations)] * N, results):
            budget = 2 * (N - 1) * g[0].nbytes // N + N**3 * g[0].element_size()
            hint = "A gradient may travel only as far as in one all-reduce, so nobody can gather."
            check_cost(calls, [budget] * N, hint, most_calls=3)
        return results

    sizes = inputs(generator, (3, 6), (4, 200))
    for iterations, (description, n, g) in zip((3, 8), sizes, strict=True):
        rows = torch.stack(g).double()
        rows[-1] *= -3
        by_shard = torch.cat([_median(shard, iterations) for shard in rows.chunk(n, dim=1)])
        wrong = {
            "That is the mean, which is only where the iteration starts.": rows.mean(dim=0),
            "That is one iteration too few.": _median(rows, iterations - 1),
            "The weights come from the distances, and not from their squares.": (
                _median(rows, iterations, power=2)
            ),
            "Divide the weights by their sum.": _median(rows, iterations, normalized=False),
            "Each rank measured distances in its own shard alone. They need all the elements.": (
                by_shard
            ),
        }
        yield Case(
            f"{description}, {iterations} iterations",
            ([row.clone() for row in rows], iterations),
            [_median(rows, iterations)] * n,
            [Mistake([gives] * n, hint) for hint, gives in wrong.items()],
            drive=drive,
        )


def hand_back(generator: Generator) -> Iterator[Case]:
    """`order` says which rank is in each place, and we need the inverse permutation, which says in
    which place each rank is. The two are equal only when the permutation does nothing but swap
    pairs. With two ranks every order is like that, but with three only 4 of the 6 are, with four 10
    of 24, and with eight 764 of 40,320. So test on three ranks or more.
    """
    drawn = torch.randperm(8, generator=generator).tolist()
    for values in ([5, 2], [2, 5], [3, 1, 2], [1, 4, 2, 3], drawn):
        raw = torch.tensor(values).float()
        order, smoothed = raw.argsort(), 10 * raw.sort().values + 1
        yield Case(
            f"raw values {values}, smoothed places {smoothed.int().tolist()}",
            (raw, smoothed),
            list(10 * raw + 1),
            [
                Mistake(list(smoothed[order]), "Right on two ranks, and wrong on three.", True),
                Mistake(list(smoothed), "Those are in the order of places, not of ranks."),
            ],
            apart=False,
        )


EXERCISES = (mean_of_normalized, raw_from_shards, geometric_median, hand_back)
