"""Lesson 04's exercises. The expected values come from whole vectors that were never sharded."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.collectives import chunk_size
from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, check_cost
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.experiments import compare
from course_lib.zero import assign_tensors, shard_of

_ADAM_BYTES = 8  # m and v, in float32


def fullest_state_bytes(generator: Generator) -> Iterator[Case]:
    """A large tensor that comes last lands on a rank that is already as full as the others.
    Assigning the largest first avoids that. But in no order can the fullest rank hold less than the
    largest tensor, so past some number of ranks only a flat partition saves more.
    """

    def fullest(sizes: Sequence[int], owners: Sequence[int]) -> int:
        loads = torch.zeros(len(sizes), dtype=torch.int64)
        return _ADAM_BYTES * int(
            loads.index_add(0, torch.tensor(owners), torch.tensor(sizes)).max()
        )

    drawn = torch.randint(1, 10**6, (30,), generator=generator).tolist()
    for sizes, n in (([4, 1, 3, 5, 1, 7], 3), ([100, 1, 1], 4), (drawn, 8), ([5, 6], 1)):
        right, ordered = fullest(sizes, assign_tensors(sizes, n)), sorted(sizes, reverse=True)
        yield Case(
            f"sizes {sizes}, {n} ranks",
            (sizes, n),
            right,
            [
                Mistake(right // _ADAM_BYTES, "That is elements. Adam keeps 8 bytes for each."),
                Mistake(right * 3 // 2, "In float32 there is no master copy: only m and v."),
                Mistake(right // 2, "Adam keeps two numbers for each parameter, m and v."),
                Mistake(
                    fullest(sizes, [place % n for place in range(len(sizes))]),
                    "The ranks take turns. Give each tensor to the one that has least so far.",
                ),
                Mistake(
                    fullest(ordered, assign_tensors(ordered, n)),
                    "Sorting balances better, but this rule takes the tensors in their own order.",
                ),
            ],
        )


def clip_shards(generator: Generator) -> Iterator[Case]:
    """Clipping keeps the gradient's direction only if every shard is scaled by the same factor, so
    the factor must come out of a collective. Squares add up over shards, which makes that
    collective one number. Every rank must take part even if its own shard is tiny, since it cannot
    know whether the whole gradient is too long.
    """
    for description, n, shards in inputs(generator, (4, 2), (3, 7), (8, 50), (1, 3)):
        norm = torch.cat(shards).norm().item()
        for limit in (norm / 2, norm * 2):
            summed = sum(shard.norm() for shard in shards)
            yield Case(
                f"{description}, max_norm {limit:.1f}",
                (shards, limit),
                [shard * min(1, limit / norm) for shard in shards],
                [
                    Mistake(
                        [shard * min(1, limit / shard.norm().item()) for shard in shards],
                        "Each rank clips by its own shard's norm. All need the whole one.",
                    ),
                    Mistake(
                        [shard * min(1, limit / summed) for shard in shards],
                        "Norms do not add up. Their squares do.",
                    ),
                    Mistake(
                        [shard * limit / norm for shard in shards],
                        "A gradient that is already short enough must be left as it is.",
                    ),
                ],
                Budget(all_reduce_bytes(1, n), "One number from each rank is enough."),
            )


def flat_to_whole_tensors(generator: Generator) -> Iterator[Case]:
    """Both layouts follow from numbers that every rank knows. So each rank can work out alone what
    it will send and what it will receive, and the messages need no lengths or labels. An all-gather
    would give the same result, but every rank would hold the whole state for a moment, which is
    just what sharding is meant to avoid. A sharded checkpoint is loaded by the same reasoning, with
    files in place of the old owners.
    """

    def drive(fn: Function, whole: Tensor, sizes: list[int], owners: list[int], n: int) -> Any:
        args = [(shard_of(whole, r, n), sizes, owners) for r in range(n)]
        results, calls = watch_real_ranks(fn, args)
        old, new = _owners_by_element(sizes, owners, n)
        if compare([whole[new == r] for r in range(n)], results):
            must_move = [whole[(old == r) & (new != r)].nbytes for r in range(n)]
            hint = "Send an element only to its new owner, and work out the lengths without asking."
            check_cost(calls, must_move, hint)
        return results

    drawn = torch.randint(1, 60, (11,), generator=generator).tolist()
    # In the second case rank 3 starts with nothing but padding, and rank 1 ends with nothing.
    for sizes, owners, n in (
        ([5, 2, 3, 2], [1, 0, 2, 0], 3),
        ([2, 6, 1], [3, 0, 2], 4),
        (drawn, assign_tensors(drawn, 3), 3),
    ):
        whole = 10.0 + torch.arange(sum(sizes))
        old, new = _owners_by_element(sizes, owners, n)
        in_rank_order = torch.cat([new[old == r].sort().values for r in range(n)])
        wrong = {
            "Every rank has the right number of elements, but not the right ones. What a rank "
            "sends must be in the order of the ranks that it goes to.": (
                [whole[in_rank_order == r] for r in range(n)]
            ),
            "Each rank has kept what it already had of its tensors, and nothing has arrived.": (
                [whole[(new == r) & (old == r)] for r in range(n)]
            ),
            "What a rank already had of its own tensors is missing.": (
                [whole[(new == r) & (old != r)] for r in range(n)]
            ),
        }
        yield Case(
            f"sizes {sizes}, owners {owners}, and elements that count up from 10",
            (whole, sizes, owners, n),
            [whole[new == r] for r in range(n)],
            [Mistake(result, hint) for hint, result in wrong.items()],
            drive=drive,
        )


def _owners_by_element(sizes: list[int], owners: list[int], n: int) -> tuple[Tensor, Tensor]:
    """Each element's rank in the flat partition, and in the partition by tensor."""
    flat = torch.arange(sum(sizes)) // chunk_size(sum(sizes), n)
    return flat, torch.tensor(owners).repeat_interleave(torch.tensor(sizes))


def consolidate(generator: Generator) -> Iterator[Case]:
    """The all-gather goes rank by rank, and the model goes bucket by bucket, so each weight got
    another weight's `m`. With one bucket the two orders are the same, which is why the test passed.
    A length or a sum cannot show that numbers are in the wrong places, so test a layout with
    numbers that all differ.
    """
    drawn = [(n, x[0]) for _, n, x in inputs(generator, (3, 18), (8, 48), (2, 6))]
    for n, whole in [(4, torch.arange(12.0)), *drawn]:
        sizes = [n, len(whole) - n]
        buckets = [bucket.view(n, -1) for bucket in whole.split(sizes)]
        shards = [torch.cat([bucket[r] for bucket in buckets]) for r in range(n)]
        yield Case(
            f"{n} ranks, buckets of {sizes} elements",
            (shards, sizes),
            [whole] * n,
            [Mistake([torch.cat(shards)] * n, "The bug is not fixed yet.", True)],
            Budget(all_reduce_bytes(len(whole), n) // 2, "Gather each element once."),
        )


EXERCISES = (clip_shards, fullest_state_bytes, flat_to_whole_tensors, consolidate)
