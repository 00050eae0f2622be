"""Lesson 02's exercises. The expected values come from plain torch on the joined data."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import UNFIXED, Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost, fewest_bytes
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.experiments import compare
from course_lib.views import grid

_FAR = 10_000  # from zero, compared with a spread of about 3


def weighted_gradient(generator: Generator) -> Iterator[Case]:
    """A mean of means is the true mean only when the groups are of one size. Sums can always be
    added, so send sums and counts, and divide last. Language models need this at every step,
    because their ranks have different numbers of real tokens among the padding.
    """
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
    """A sum can be taken in any grouping, so a rank can add up its own micro-batches before
    anything is sent. The traffic of a step then stays the same however many micro-batches it has.
    This is what `no_sync()` is for, and it is the simplest way to do more computing for each byte
    sent.
    """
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
    """An all-reduce adds element by element, and neither knows nor cares where one tensor ends. So
    joining tensors changes no number and hardly any bytes, and the latency is paid once in place of
    once for each tensor. All ranks must join them in the same order, since nothing in the message
    says what is where.
    """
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


def batch_statistics(generator: Generator) -> Iterator[Case]:
    """The variance of the joined batch has two parts: the spread within each rank, and the spread
    of the ranks' means. So a count, a mean and a spread from each rank are enough, and PyTorch's
    `SyncBatchNorm` gathers just such a summary. Sums of x and of x² would do in exact arithmetic,
    but far from zero the variance is then a small difference of two huge numbers, which float32
    loses. This collective cannot hide behind computing, since the next layer needs its result, so
    every such layer pays a latency.
    """

    def drive(fn: Function, x: list[Tensor]) -> tuple[list[Any], list[Any]]:
        results, calls = watch_real_ranks(fn, [(own,) for own in x])
        if not all(_is_a_pair_of_tensors(own) for own in results):
            raise Fault("Every rank must return a tuple of two tensors: mean, variance.")
        means, variances = (list(by_rank) for by_rank in zip(*results, strict=True))
        if any(own.dtype != torch.float32 for own in means + variances):
            raise Fault("The mean and the variance must be float32, as the batch is.")
        n, right = len(x), _statistics(torch.cat(x), len(x))
        if right["mean"][0].min() > _FAR / 2 and compare(right["mean"], means):
            # This far from zero, float32 leaves even a careful method only a few digits.
            if not compare(right["variance"], variances, rtol=0.01, atol=0):
                raise Fault(
                    "The mean is right, but the variance is lost when the numbers are near "
                    f"{_FAR:,}. Their squares are near 10⁸, where float32 cannot tell one whole "
                    "number from the next, so do not subtract one such square from another.",
                    grid({"expected variance": right["variance"], "your variance": variances}),
                )
            variances = right["variance"]
        if compare(right, {"mean": means, "variance": variances}):
            most = (n - 1) * 3 * x[0].shape[1] * 8  # three float64s a feature, to every other rank
            check_cost(calls, [most] * n, "Send a summary of the batch, and not its rows.", 1)
        return means, variances

    for counts, centre in (((2, 3, 5), 0), ((40, 2, 7, 1), 0), ((9, 30, 4), _FAR)):
        n = len(counts)
        x = [
            torch.randint(1, 10, (count, 3), generator=generator).float() + 2 * r + centre
            for r, count in enumerate(counts)
        ]
        right, rows = _statistics(torch.cat(x), n), sum(counts)
        own = torch.stack([batch.mean(dim=0) for batch in x])
        spread = torch.stack([(batch - own[r]).square().mean(dim=0) for r, batch in enumerate(x)])
        within = torch.tensor(counts).float() @ spread / rows
        alike = own.mean(dim=0)
        wrong: dict[str, tuple[Any, Any]] = {
            "Each rank has the statistics of its own batch alone.": (list(own), list(spread)),
            "Every rank counts the same, however many rows it has. Weigh them by their rows.": (
                [alike] * n,
                [(spread + (own - alike).square()).mean(dim=0)] * n,
            ),
            "That divides by one less than the number of rows, as `var` does by default.": (
                right["mean"],
                [right["variance"][0] * rows / (rows - 1)] * n,
            ),
            "That is only the spread within each rank. The ranks' means differ too.": (
                right["mean"],
                [within] * n,
            ),
            "That is the plain mean of the ranks' statistics, but their batches differ.": (
                [alike] * n,
                [spread.mean(dim=0)] * n,
            ),
            "By default `var` divides by one less than the rows, so one row gives NaN.": (
                right["mean"],
                [torch.full((3,), torch.nan)] * n,
            ),
        }
        yield Case(
            f"{n} ranks with {', '.join(map(str, counts))} rows",
            (x,),
            right,
            [Mistake({"mean": m, "variance": v}, hint) for hint, (m, v) in wrong.items()],
            apart=False,  # real ranks cannot share memory
            drive=drive,
        )


def _is_a_pair_of_tensors(result: Any) -> bool:
    return isinstance(result, tuple | list) and [torch.is_tensor(t) for t in result] == [True] * 2


def _statistics(batch: Tensor, n: int) -> dict[str, list[Tensor]]:
    variance, mean = torch.var_mean(batch.double(), dim=0, correction=0)
    return {"mean": [mean.float()] * n, "variance": [variance.float()] * n}


def clipped_sgd_step(generator: Generator) -> Iterator[Case]:
    """Clipping is not linear, so the mean of clipped gradients is not the clipped mean. Anything
    that is not linear must come after the all-reduce. The ranks agreed with each other all along,
    so only a comparison with one large batch could find this bug.
    """

    def clip(g: Tensor, limit: float) -> Tensor:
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
                    Mistake([w - clipped_first] * n, UNFIXED, True),
                    Mistake(
                        [w - mean] * n, "The step is not clipped, though the mean is too long."
                    ),
                    Mistake(
                        [w - clip(n * mean, limit) / n] * n, "It clips the sum. Clip the mean."
                    ),
                ],
                Budget(all_reduce_bytes(len(w), n), "One all-reduce is enough."),
            )


EXERCISES = (
    accumulated_gradient,
    average_in_one_bucket,
    weighted_gradient,
    batch_statistics,
    clipped_sgd_step,
)
