"""Lesson 08's exercises. Each is a broken program, and those that communicate get real ranks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from course_lib.exercises.toolkit.cases import UNFIXED, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import greedy_load
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import on_real_ranks
from course_lib.views import grid, table

_SLACK = 1.03  # how much slower than the greedy split a learner's may be


def _integers(generator: Generator, *shape: int) -> Tensor:
    return torch.randint(1, 10, shape, generator=generator).float()


def log_mean_loss(generator: Generator) -> Iterator[Case]:
    """Every rank calls the collective, and only the use of its result goes under the `if`.
    `dist.reduce(total, dst=0)` would do too, and every rank must call that as well, since the
    others have to send what rank 0 receives.
    """

    def drive(fn: Function, losses: list[Tensor]) -> list[Any]:
        first, *others = on_real_ranks(fn, [(x,) for x in losses], "Deadlock: rank 0 waits")
        if not isinstance(first, Tensor) or any(result is not None for result in others):
            raise Fault("Rank 0 must return a tensor, and the other ranks None.")
        return [first]

    for n in (3, 2):
        losses = list((_integers(generator, 1) + 2 * torch.arange(n)).clone().unbind())
        total = torch.stack(losses).sum()
        mistakes = [
            Mistake([losses[0]], "That is rank 0's own loss. Every rank's must go into the mean."),
            Mistake([losses[0] / n], "The other ranks' losses never arrived."),
            Mistake([total], f"{n}× too large: summed, not averaged?"),
        ]
        yield Case(f"{n} ranks", (losses,), [total / n], mistakes, drive=drive)


def uneven_epoch(generator: Generator) -> Iterator[Case]:
    """When to stop now comes out of a collective, so it is the same on every rank. That is the
    general cure for any decision that depends on a rank's own data, such as stopping early or
    skipping a step with a NaN. A rank that has run out still sends zeros and still takes the step,
    or its replica would fall behind.
    """

    def drive(fn: Function, w: Tensor, batches: list[list[Tensor]], lr: float) -> list[Any]:
        return on_real_ranks(fn, [(w, own, lr) for own in batches], "Deadlock: rank 0 waits")

    def train(w: Tensor, batches: list[list[Tensor]], steps: int, by_all: bool = False) -> Tensor:
        for step in range(steps):
            gradients = [w - own[step] for own in batches if step < len(own)]
            w = w - 0.5 * sum(gradients) / len(batches if by_all else gradients)
        return w

    for counts in ((3, 2, 2), (1, 4, 0, 2)):
        w, n = -_integers(generator, 3), len(counts)
        batches = [list(10 + _integers(generator, count, 3)) for count in counts]
        mistakes = [
            Mistake(
                [train(w, batches, min(counts))] * n,
                "It stops with the shortest rank. That ends the hang, but throws batches away.",
            ),
            Mistake(
                [train(w, batches, max(counts), by_all=True)] * n,
                "The last steps are too small. Divide by the number of ranks that had a batch.",
            ),
            Mistake(
                [train(w, batches, count) for count in counts],
                "The replicas differ. A rank that has run out must still take every step.",
            ),
        ]
        expected = [train(w, batches, max(counts))] * n
        description = f"{', '.join(map(str, counts))} batches"
        yield Case(description, (w, batches, 0.5), expected, mistakes, drive=drive)


def _flat(model: nn.Module) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def seeded_replica(generator: Generator) -> Iterator[Case]:
    """You can seed twice, or broadcast. Broadcasting is the safer of the two, since it also works
    when the ranks build different weights for some other reason. It must cover the whole
    `state_dict()`, because `parameters()` leaves out the buffers, which are the model's tensors
    that have no gradient.
    """

    def build(fn: Function, seed: int) -> tuple[Tensor, float]:
        model = fn(seed)
        if not isinstance(model, nn.Module):
            raise Fault("It must return the model.")
        return _flat(model), torch.rand((), dtype=torch.float64).item()

    def drive(fn: Function, n: int, seed: int) -> list[Tensor]:
        weights, draws = zip(*on_real_ranks(partial(build, fn), [(seed,)] * n), strict=True)
        if len(set(draws)) < n:
            raise Fault(
                "Ranks now draw the same random numbers, so they would all drop out the same "
                "units. Each needs its own stream once the model is built."
            )
        return list(weights)

    for n in (3, 2):
        seed, own = int(torch.randint(1000, (), generator=generator)), []
        for rank in range(n):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed + rank)
                own.append(torch.cat([_flat(nn.Linear(3, 1)), torch.rand(2)]))  # and the buffer
        mistakes = [
            Mistake(own, UNFIXED, planted=True),
            Mistake(
                [torch.cat([own[0][:-2], mine[-2:]]) for mine in own],
                "The parameters agree, but the model also has a buffer.",
            ),
        ]
        yield Case(f"{n} ranks", (n, seed), [own[0]] * n, mistakes, drive=drive)


def own_examples(generator: Generator) -> Iterator[Case]:
    """The shuffle is shared, and the slice is the rank's own, so ranks avoid each other's examples
    without a message. This is `DistributedSampler` with `drop_last=True`. Dropping the last few
    examples gives every rank the same number of batches, and a new shuffle drops different ones in
    each epoch.
    """

    def shares(fn: Function, count: int, epoch: int, n: int) -> list[Tensor]:
        by_rank = [fn(count, epoch, rank, n) for rank in range(n)]
        if not all(isinstance(own, Tensor) and own.ndim == 1 for own in by_rank):
            raise Fault("It must return a vector of indices.")
        shown, used = grid({"your indices": by_rank}), torch.cat(by_rank).tolist()
        if all(own.equal(by_rank[0]) for own in by_rank):
            raise Fault(UNFIXED, shown, "not attempted")
        if not set(used) <= set(range(count)):
            raise Fault(f"Indices must be from 0 to {count - 1}.", shown)
        if len(set(used)) < len(used):
            hint = "Some examples are used twice. Ranks must cut up one and the same shuffle."
            raise Fault(hint, shown)
        if len({len(own) for own in by_rank}) > 1:
            raise Fault("The ranks' shares differ in length, which is exercise 2's hang.", shown)
        return by_rank

    def drive(fn: Function, count: int, epoch: int, n: int) -> list[Tensor]:
        epochs = [shares(fn, count, epoch + later, n) for later in range(3)]
        if len({frozenset(by_rank[0].tolist()) for by_rank in epochs}) == 1:
            raise Fault("Rank 0 gets the same examples in every epoch. Shuffle by the epoch.")
        return [torch.tensor(len(own)) for own in epochs[0]]

    for count, n in ((24, 3), (30, 4), (101, 8), (41, 2)):
        epoch = int(torch.randint(100, (), generator=generator))
        description = f"{count} examples on {n} ranks, counting each rank's"
        yield Case(description, (count, epoch, n), [torch.tensor(count // n)] * n, drive=drive)


def mean_sgd_step(generator: Generator) -> Iterator[Case]:
    """Only the gradient was summed over the ranks, so only the gradient is divided by N. Dividing
    the learning rate would weaken the weight decay too. Take the mean straight after the
    all-reduce, and everything that follows can be written as for one process.
    """

    def drive(fn: Function, w: Tensor, g: list[Tensor], lr: float, decay: float) -> list[Any]:
        return on_real_ranks(fn, [(w, own, lr, decay) for own in g])

    for n in (4, 3):
        w, g = 8 * _integers(generator, 3), list(_integers(generator, n, 3) + torch.eye(n, 3))
        total = torch.stack(g).sum(dim=0)

        def step(gradient: Tensor, decay: float = 0.25, w: Tensor = w) -> Tensor:
            return w - 0.5 * (gradient + decay * w)

        mistakes = [
            Mistake([step(total)] * n, UNFIXED, planted=True),
            Mistake(
                [step(total / n, 0.25 / n)] * n,
                f"The decay is now {n}× too weak. Only the gradient was summed, so divide only it.",
            ),
            Mistake([step(total / n / n)] * n, f"The gradient is {n}× too small: divided twice?"),
            Mistake([step(own) for own in g], "Each rank has stepped with its own gradient alone."),
        ]
        yield Case(f"{n} ranks", (w, g, 0.5, 0.25), [step(total / n)] * n, mistakes, drive=drive)


def deal_documents(generator: Generator) -> Iterator[Case]:
    """A step lasts as long as its busiest rank, so it is the work that must be even, and not the
    number of documents. Long documents go first because the short ones can then fill the gaps.
    Ranks now hold different numbers of documents and tokens, so weight their gradients, as in
    lesson 02.
    """

    def drive(fn: Function, lengths: list[int], n: int) -> list[Tensor]:
        batches = fn(lengths, n)
        if not isinstance(batches, list) or [type(batch) for batch in batches] != [list] * n:
            raise Fault(f"It must return a list of {n} lists of indices, one a rank.")
        assigned = sorted(index for batch in batches for index in batch)
        if assigned != list(range(len(lengths))):
            raise Fault("Every document's index must go to exactly one rank.")
        loads = [sum(lengths[index] for index in batch) for batch in batches]
        rows = [[f"rank {r}", len(batches[r]), f"{loads[r]:,}"] for r in range(n)]
        shown, k = table(["", "documents", "tokens"], rows), len(lengths) // n
        if batches == [list(range(r * k, (r + 1) * k)) for r in range(n)]:
            raise Fault(UNFIXED, shown, "not attempted")
        budget = int(_SLACK * greedy_load(lengths, n))
        if max(loads) > budget:
            hint = "Place the long documents first, while there is still room to even them out."
            if len({len(batch) for batch in batches}) == 1:
                hint = "Equal numbers of documents are not equal work."
            problem = f"The busiest rank has {max(loads):,} tokens, and the budget is {budget:,}."
            raise Fault(f"{problem} {hint}", shown)
        return [torch.tensor(assigned)]

    for n, each in ((3, 4), (4, 8), (8, 6)):
        short = torch.randint(20, 100, (n * each - 2,), generator=generator).tolist()
        lengths = [*sorted(short), sum(short) // n, sum(short) // (n - 1)]  # two are long
        expected = [torch.arange(len(lengths))]
        yield Case(f"{len(lengths)} documents, {n} ranks", (lengths, n), expected, drive=drive)


EXERCISES = (
    log_mean_loss,
    uneven_epoch,
    seeded_replica,
    own_examples,
    mean_sgd_step,
    deal_documents,
)
