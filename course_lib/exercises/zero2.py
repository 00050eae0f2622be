"""Lesson 03's exercises. The expected values come from `torch.optim` on unsharded tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.collectives import chunk_size, pad
from course_lib.exercises.toolkit.by_rank import inputs, shards_of
from course_lib.exercises.toolkit.cases import UNFIXED, Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost, fewest_bytes
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.experiments import compare

_LR, _BETA = 0.5, 0.75  # exact in binary, and unlike each other and their complements
_TRAFFIC = "A reduce-scatter and an all-gather are enough. An all-reduce alone costs as much."


def momentum_bytes(generator: Generator) -> Iterator[Case]:
    """As N grows, stage 2 saves a factor of 3 here, against 8 for mixed-precision Adam. ZeRO pays
    best when the optimizer's state is large. What stage 2 can never remove is the weights, so their
    share of the bill sets its limit.
    """
    drawn = int(torch.randint(10**6, 10**9, (), generator=generator))
    for psi, n in ((1000, 4), (11, 4), (drawn, 64)):
        k = chunk_size(psi, n)
        for stage in range(4):

            def total(shard: float, psi: int = psi, stage: int = stage) -> float:
                return 4 * (stage * shard + (3 - stage) * psi)

            rounding = "Every rank holds k = ⌈Ψ/N⌉ elements of a sharded vector: round up."
            yield Case(
                f"Ψ = {psi:,}, N = {n}, stage {stage}",
                (psi, n, stage),
                int(total(k)),
                [
                    Mistake(total(k) / 4, "That is the number of elements. Each has 4 bytes."),
                    Mistake(
                        total(k) + 4 * (k if stage else psi),
                        "That is Adam's bill. Momentum keeps one number for each weight, not two.",
                    ),
                    Mistake(total(psi / n), rounding),
                    Mistake(total(psi // n), rounding),
                    Mistake(total(psi // n + 1), "When N divides Ψ there is no padding."),
                    Mistake(total(k, psi=k * n), "Only shards are padded. A whole vector has Ψ."),
                    Mistake(
                        total(k, stage=stage + 1),
                        "One thing too many is sharded at this stage.",
                    ),
                    Mistake(
                        total(k, stage=stage - 1),
                        "One thing too few is sharded at this stage.",
                    ),
                ],
            )


def reshard(generator: Generator) -> Iterator[Case]:
    """The padding depends on the number of ranks, so it is a part of the layout and not of the
    data. A checkpoint must therefore record the true length, or nobody can tell the padding from
    zeros that belong to the vector. Each new shard must also be a copy, since a slice would keep
    the whole vector in memory.
    """
    sizes = ((4, 9), (3, 10), (8, 50), (1, 5), (4, 2))
    for (_, n, x), new_n in zip(inputs(generator, *sizes), (3, 4, 3, 4, 1), strict=True):
        whole = x[0]
        yield Case(
            f"Ψ = {len(whole)}, from {n} ranks to {new_n}",
            (shards_of(whole, n), len(whole), new_n),
            shards_of(whole, new_n),
            [
                Mistake(
                    shards_of(pad(whole, n), new_n), "The old padding was kept, as if it were data."
                ),
                Mistake(
                    list(whole.split(chunk_size(len(whole), new_n))),
                    "The last shard needs padding.",
                ),
            ],
            sharded=[""],
        )


def zero2_momentum_step(generator: Generator) -> Iterator[Case]:
    """You have put an optimizer between the two halves of an all-reduce, and that is all there is
    to ZeRO's step. It works for any optimizer that treats each element by itself. The momentum
    never travels, and never exists whole. The all-gather carries new weights where data parallel's
    carried the gradient, so the traffic is the same.
    """

    def two_steps(fn: Function, w: Any, first: Any, second: Any) -> Any:
        after_one = fn(w, first, None, _LR, _BETA)
        if not isinstance(after_one, tuple | list) or len(after_one) != 2:
            return after_one  # the checker says what is wrong with it
        return fn(after_one[0], second, after_one[1], _LR, _BETA)

    for description, n, g in inputs(generator, (4, 8), (3, 7), (8, 50), (1, 3)):
        start = torch.randint(1, 10, g[0].shape, generator=generator).float()
        steps = (g, [tensor.flip(0) + 1 for tensor in g])

        def train(
            divisor: int, beta: float = _BETA, start: Tensor = start, steps: Any = steps
        ) -> list[Tensor]:
            totals = [torch.stack(by_rank).sum(dim=0) / divisor for by_rank in steps]
            w, state = _optimize(torch.optim.SGD, start, totals, lr=_LR, momentum=beta)
            return [w, state.get("momentum_buffer", totals[-1])]

        (w, momentum), summed, forgetful = train(n), train(1), train(n, beta=0.0)
        yield Case(
            f"{description}, after two steps with lr = {_LR} and beta = {_BETA}",
            ([start.clone() for _ in range(n)], *steps),
            {"w": [w] * n, "momentum": shards_of(momentum, n)},
            [
                Mistake(
                    {"w": [summed[0]] * n, "momentum": shards_of(summed[1], n)},
                    f"The momentum is {n}× too large: summed, not averaged?",
                ),
                Mistake(
                    {"w": [w] * n, "momentum": [momentum] * n},
                    "Every rank keeps the whole momentum. That is data parallel, not ZeRO.",
                ),
                Mistake(
                    {"w": [forgetful[0]] * n, "momentum": shards_of(forgetful[1], n)},
                    "The momentum that was passed in is never used.",
                ),
                Mistake(
                    {"w": [pad(w, n)] * n, "momentum": shards_of(momentum, n)},
                    "The weights still have their padding: cut them back to Ψ.",
                ),
            ],
            _zero_budget(start, n, steps=2),
            sharded=["momentum"],
            drive=two_steps,
        )


def lars_step(generator: Generator) -> Iterator[Case]:
    """A flat shard takes no notice of where tensors end, but a rank can work out which pieces it
    has from the sizes alone. It gives 0 for a tensor of which it has nothing, so all ranks send a
    message of the same shape, and one small all-reduce finishes every norm. An optimizer can thus
    be sharded flat whenever all that it needs from a whole tensor is a sum. One that multiplies
    whole matrices cannot, and lesson 05 is about such an optimizer.
    """

    def stepped(w: Tensor, g: Tensor, cuts: Sequence[int], power: int = 1) -> Tensor:
        pairs = zip(w.split(list(cuts)), g.split(list(cuts)), strict=True)
        return torch.cat([a - _LR * (a.norm() / b.norm()) ** power * b for a, b in pairs])

    def drive(fn: Function, w: Tensor, g: Tensor, sizes: list[int], n: int) -> list[Any]:
        shards = zip(shards_of(w, n), shards_of(g, n), strict=True)
        results, calls = watch_real_ranks(fn, [(*own, sizes, _LR) for own in shards])
        if compare(shards_of(stepped(w, g, sizes), n), results):
            most = (n - 1) * 2 * len(sizes) * 8  # two float64s a tensor, to every other rank
            check_cost(calls, [most] * n, "Two numbers for each tensor are enough.", 1)
        return results

    for sizes, n in (([6, 2, 2, 1], 3), ([2, 7], 4), ([40, 300, 7, 1, 150], 3)):
        w, g = torch.randint(1, 10, (2, sum(sizes)), generator=generator).float()
        psi, right = len(w), stepped(w, g, sizes)
        # A piece is what one rank has of one tensor.
        tensor_of = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        rank_of = torch.arange(psi) // chunk_size(psi, n)
        pieces = (tensor_of + rank_of).unique_consecutive(return_counts=True)[1].tolist()
        firsts = torch.stack([piece[0] for piece in tensor_of.split(pieces)])
        added_w, added_g = (
            torch.stack([piece.norm() for piece in whole.split(pieces)]) for whole in (w, g)
        )
        added = firsts.bincount(added_w) / firsts.bincount(added_g)
        wrong = {
            "Each rank uses the norms of its own pieces. A tensor may lie on several ranks.": (
                stepped(w, g, pieces)
            ),
            "Those are the norms of the whole model. Each tensor has its own.": (
                stepped(w, g, [psi])
            ),
            "That is the ratio of the squared norms: take the root.": stepped(w, g, sizes, 2),
            "Norms do not add up. Their squares do.": w - _LR * added[tensor_of] * g,
            "The padding has become NaN. It belongs to no tensor, and must stay zero.": (
                torch.cat([right, torch.full((-psi % n,), torch.nan)])
            ),
        }
        yield Case(
            f"tensors of {sizes} elements, on {n} ranks",
            (w, g, sizes, n),
            shards_of(right, n),
            [Mistake(shards_of(result, n), hint) for hint, result in wrong.items()],
            drive=drive,
        )


def sharded_adam_step(generator: Generator) -> Iterator[Case]:
    """`len(total)` is k, the length of a shard, where N belongs. Scaling every gradient by c scales
    `m` by c and `v` by c², and that cancels when Adam divides `m` by the root of `v`. So Adam hides
    a wrong scale, which is why we compare the optimizer's state and not only the weights.
    """
    for description, n, g in inputs(generator, (4, 8), (3, 7), (8, 50), (1, 3)):
        start = torch.randint(1, 10, g[0].shape, generator=generator).float()
        k = chunk_size(len(start), n)

        def train(divisor: int, n: int = n, start: Tensor = start, g: Any = g) -> dict[str, Any]:
            mean = torch.stack(g).sum(dim=0) / divisor
            w, state = _optimize(torch.optim.Adam, start, [mean], lr=0.1, betas=(0.9, 0.99))
            m, v = (shards_of(state[name], n) for name in ("exp_avg", "exp_avg_sq"))
            return {"w": [w] * n, "m": m, "v": v}

        m, v = (shards_of(torch.zeros_like(start), n) for _ in "mv")
        yield Case(
            description,
            ([start.clone() for _ in range(n)], g, m, v, 1),
            train(n),
            [
                Mistake(train(k), UNFIXED, True),
                Mistake(train(1), f"m is {n}× too large: summed, not averaged?"),
            ],
            _zero_budget(start, n, steps=1),
            sharded=["m", "v"],
        )


def _zero_budget(w: Tensor, n: int, steps: int) -> Budget:
    sent = steps * all_reduce_bytes(len(w), n)
    return Budget(sent, _TRAFFIC, least=steps * fewest_bytes(len(w), n))


def _optimize(
    optimizer_class: Any, start: Tensor, gradients: Sequence[Tensor], **settings: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    w = start.clone()
    optimizer = optimizer_class([w], **settings)
    for gradient in gradients:
        w.grad = gradient
        optimizer.step()
    return w.detach(), optimizer.state[w]


EXERCISES = (zero2_momentum_step, momentum_bytes, reshard, lars_step, sharded_adam_step)
