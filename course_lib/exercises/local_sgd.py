"""Lesson 06's exercises."""

from collections.abc import Callable, Iterator

import torch
from torch import Generator, Tensor

from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import UNFIXED, Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost, fewest_bytes
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.local_sgd import QuadraticRule, lr_curve, plan_rounds


def count_syncs(generator: Generator) -> Iterator[Case]:
    """The count needs only the learning rates, so a run's traffic is known before it starts, and
    every rank reaches each sync without being told. Most of the syncs fall early, while the rate
    is high. At a rate of zero nothing drifts, so one round can run to the end.
    """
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
    """Try it with a large `h`. Every rank then reaches its own target, so the sync gives the plain
    mean of the targets, while the true optimum weights them by curvature. So when the ranks' data
    differ, long rounds do more than slow local SGD down: it settles in the wrong place.
    """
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
    """The outer momentum is never sent. Every rank computes it from the same start and the same
    mean, so the copies cannot differ. DiLoCo therefore sends exactly what plain local SGD sends,
    and pays in memory: two more copies of the model, for the start and the momentum.
    """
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


def _count_early_syncs(w: Tensor, moves: Tensor, history: Tensor, limit: float) -> int:
    """Check each step of a history, which is ranks × steps × Ψ. The last sync is not counted."""
    syncs = 0
    for t, (move, now) in enumerate(zip(moves.unbind(1), history.unbind(1), strict=True), start=1):
        stepped, w = w + move, now
        if torch.allclose(now, stepped.mean(dim=0)):
            syncs += t < moves.shape[1]
        elif torch.allclose(now, stepped.sum(dim=0)):
            raise Fault(f"The sync after step {t} summed the weights. It should average them.")
        elif not torch.allclose(now, stepped):
            raise Fault(
                f"After step {t}, the ranks hold neither their own new weights nor the mean of "
                "them. Does the list hold one tensor many times, which later steps have changed?"
            )
        elif t == moves.shape[1]:
            raise Fault("The ranks end with different weights. The last step needs a sync too.")
        elif (drift := (now - now.mean(dim=0)).square().sum(dim=1).mean().sqrt()) > limit:
            raise Fault(
                f"After step {t} the drift is {drift:.3g}, and the limit is {limit:g}. Your "
                "estimate of the drift must never be too low, even if one rank does all the moving."
            )
    return syncs


def _syncs_allowed(moves: Tensor, limit: float) -> int:
    """Enough for a rule that watches the ranks' mean squared move, or the largest of them."""

    def count(combine: Callable[[Tensor], Tensor]) -> int:
        syncs, moved = 0, torch.zeros_like(moves[:, 0])
        for move in moves.unbind(1)[:-1]:
            moved += move
            if combine(moved.square().sum(dim=1)) > limit**2:
                syncs += 1
                moved.zero_()
        return syncs

    return max(count(torch.mean), count(torch.max))


def _sync_on_drift_on_ranks(fn: Function, w: Tensor, moves: Tensor, limit: float) -> list[Tensor]:
    """Any rule passes that keeps the drift down cheaply. Returns each rank's last weights."""
    N, steps, _ = moves.shape
    histories, calls = watch_real_ranks(fn, [(w, own, limit) for own in moves])
    for history in histories:
        listed = history if isinstance(history, list | tuple | Tensor) else []
        if [getattr(now, "shape", None) for now in listed] != [w.shape] * steps:
            raise Fault(f"It must return a list of the weights after each of the {steps} steps.")
    histories = [torch.stack(list(history)).double() for history in histories]
    syncs = _count_early_syncs(w, moves, torch.stack(histories), limit)
    if syncs > (allowed := _syncs_allowed(moves, limit)):
        raise Fault(
            f"The drift stays within the limit, but that took {syncs} syncs before the last step, "
            f"and {allowed} are enough. Is your estimate of the drift higher than it need be? Does "
            "it start again from zero after a sync?"
        )
    budget = (N - 1) * ((syncs + 1) * 2 * w.nbytes // N + steps * w.element_size())
    hint = "The weights may travel only in a sync. Otherwise a rank shares one number in a step."
    check_cost(calls, [budget] * N, hint)
    return [history[-1].clone() for history in histories]


def sync_on_drift(generator: Generator) -> Iterator[Case]:
    """No point is closer to the ranks than their mean is, in mean squared distance. So their
    distance from the last synced weights, which each can measure alone, is never less than the
    drift. The ranks must decide from one shared number, because a rank that synced by its own would
    enter a collective that the others skip. That number costs a latency in every step, which the
    quadratic rule avoids, but it also notices a steady pull from skewed data, which the rule
    cannot.
    """
    for description, N, size, steps in (
        ("noise that dies down", 3, 12, 24),
        ("a steady pull on the last rank alone", 4, 60, 40),
    ):
        w = torch.randint(1, 9, (size,), generator=generator).double()
        moves = torch.randn(N, steps, size, generator=generator).double() / size**0.5
        if N == 3:
            moves *= torch.linspace(1, 0.3, steps)[:, None]
        else:
            moves *= 0.02
            moves[-1, :, 0] += 0.35
        moves[:, -1] *= 1e-3  # so that only the end of the run calls for the last sync
        end = w + moves.sum(dim=1).mean(dim=0)
        yield Case(
            f"{N} ranks, {steps} steps, and {description}",
            (w, moves, 1.6),
            [end.clone() for _ in range(N)],
            drive=_sync_on_drift_on_ranks,
        )


def sync_with_adam(generator: Generator) -> Iterator[Case]:
    """Only the weights were divided by N. Lesson 03 found that Adam hides a wrong scale of the
    gradient, because `m` grows by that factor and `v` by its square. Here both grew by N, so the
    step `m / √v` grew by √N.
    """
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
                    UNFIXED,
                    planted=True,
                ),
                Mistake({"w": [w_mean] * n, "m": m, "v": v}, "m and v are to be averaged too."),
            ],
            Budget(all_reduce_bytes(3 * len(w_mean), n), "One all-reduce is enough.", calls=1),
        )


EXERCISES = (local_round, count_syncs, diloco_sync, sync_on_drift, sync_with_adam)
