"""Lesson 01's exercises. The expected values come from plain torch, not from the collectives."""

import math
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.collectives import pad
from course_lib.exercises.toolkit.by_rank import inputs
from course_lib.exercises.toolkit.cases import UNFIXED, Budget, Case, Function, Mistake
from course_lib.exercises.toolkit.costs import all_reduce_bytes, fewest_bytes
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import watch_real_ranks
from course_lib.exercises.toolkit.traffic import Call
from course_lib.experiments import compare
from course_lib.views import table


def average(generator: Generator) -> Iterator[Case]:
    """An all-reduce has a middle, in which each rank holds only its own shard of the sum. Work that
    is done there, as the division can be, is done once for each element and not N times. Lesson 03
    puts a whole optimizer in that place. The padding is only for the transfer, so it must be cut
    off again.
    """
    for description, n, x in inputs(generator, (4, 8), (3, 7), (8, 50), (4, 2), (1, 3)):
        total = torch.stack(x).sum(dim=0)
        too_large = f"{n}× too large: summed, not averaged?"
        yield Case(
            description,
            (x,),
            [total / n] * n,
            [
                Mistake([total] * n, too_large),
                Mistake(
                    [pad(total / n, n)] * n, "The padding is still there: cut the result back."
                ),
                Mistake(list(pad(total / n, n).view(n, -1)), "Each rank has only its own chunk."),
            ],
            Budget(
                all_reduce_bytes(len(total), n),
                "Gather chunks of the sum, not whole tensors.",
                least=fewest_bytes(len(total), n),
                only=("reduce_scatter", "all_gather"),
            ),
        )


def global_norm(generator: Generator) -> Iterator[Case]:
    """Norms do not add up, but their squares do. So a rank can boil its shard down to one number,
    and the traffic does not depend on the length of the vector. Whenever you need a fact about data
    that no rank holds whole, look for a summary that can be added.
    """
    for description, n, x in inputs(generator, (4, 3), (3, 100), (8, 33), (1, 5)):
        norm, own = torch.cat(x).norm(), [shard.norm() for shard in x]
        yield Case(
            description,
            (x,),
            [norm] * n,
            [
                Mistake(own, "Each rank has the norm of its own shard alone."),
                Mistake([torch.stack(own).sum()] * n, "Norms do not add up. Their squares do."),
                Mistake([norm**2] * n, "That is the squared norm: take the root at the end."),
                Mistake([norm.view(1)] * n, "Right value, wrong shape: (1,) should be ()."),
            ],
            Budget(all_reduce_bytes(1, n), "One number from each rank is enough."),
        )


def ordered_reduce_scatter(generator: Generator) -> Iterator[Case]:
    """`real.reduce_scatter` does just this when `collectives="ordered"`. An all-to-all sends the
    same bytes as a reduce-scatter, but leaves the adding to the owner, which can therefore choose
    the order. The price is memory: for a moment the owner holds N chunks in place of one.
    """
    for description, n, x in inputs(generator, (3, 6), (4, 10), (8, 200), (1, 3)):
        chunks = torch.stack([pad(tensor, n) for tensor in x]).view(n, n, -1)  # from, to, element
        total = chunks[0]
        for row in chunks[1:]:
            total = total + row
        arrived = [chunks[:, r].reshape(-1) for r in range(n)]
        sent = (n - 1) * chunks[0, 0].nbytes
        yield Case(
            description,
            (x,),
            list(total),
            [
                Mistake(arrived, "That is what arrives: N chunks, still to be added up."),
                Mistake(
                    [tensor.view(-1, n).sum(dim=1) for tensor in arrived],
                    "It adds neighbouring elements. What arrives is N rows of k, not k rows of N.",
                ),
            ],
            Budget(
                sent, "One all_to_all is enough.", least=(n - 1) * x[0].nbytes, only=("all_to_all",)
            ),
            identical="The last bits differ. Add in rank order; torch.sum picks its own.",
        )


def tree_broadcast(generator: Generator) -> Iterator[Case]:
    """Every rank that has the tensor passes it on, so the number that have it doubles at each hop,
    and 1,024 ranks need only 10 hops. Counting ranks from the root makes one pattern serve every
    root. Run the same tree backwards, adding as you go, and you have a reduce. Every hop carries
    the whole tensor, so a tree suits small messages, and a ring suits large ones.
    """

    def drive(fn: Function, x: list[Tensor], src: int) -> list[Any]:
        results, calls = watch_real_ranks(fn, [(own, src) for own in x])
        if compare([x[src]] * len(x), results):
            _check_tree(calls, src, x[src].nbytes)
        return results

    drawn = inputs(generator, (3, 4), (4, 6), (7, 5))
    for (_, n, x), src in zip(drawn, (0, 2, 5), strict=True):
        mistakes = [
            Mistake(x, "Every rank still has its own tensor. Return the one that arrived."),
            Mistake([x[0]] * n, "That is rank 0's tensor. The root is `src`, which may be any."),
        ]
        yield Case(f"{n} ranks, from rank {src}", (x, src), [x[src]] * n, mistakes, drive=drive)


def _check_tree(calls: list[list[Call]], src: int, size: int) -> None:
    """Count the hops from the order of each rank's sends, which no busy machine can change."""
    n, made = len(calls), [call for own in calls for call in own]
    if any(call.name not in ("send", "recv", "recv_any_source") for call in made):
        raise Fault("The values are right, but this exercise allows only sends and receives.")
    if [call.sent for call in made if call.name == "send"] != [size] * (n - 1):
        raise Fault(
            f"The values are right, but the ranks must send {n - 1} messages in all, each of them "
            "the whole tensor. No rank needs to receive it twice."
        )
    reached, rows = [(src, 0)], []  # each rank, and the hop in which it gets the tensor
    for sender, since in reached:  # the list grows as the tensor spreads
        receivers = [call.ranks[1] for call in calls[sender] if call.name == "send"]
        for hop, receiver in enumerate(receivers, start=since + 1):
            reached.append((receiver, hop))
            rows.append([hop, f"rank {sender}", f"rank {receiver}"])
    hops, fewest = max(hop for _, hop in reached), math.ceil(math.log2(n))
    if hops > fewest:
        raise Fault(
            f"The values are right, but it takes {hops} hops, and {fewest} are enough. A rank "
            "sends one message a hop, so every rank that has the tensor should keep passing it on.",
            table(["hop", "from", "to"], sorted(rows)),
        )


def ring_all_gather(generator: Generator) -> Iterator[Case]:
    """Messages travel to the right, so they come from the left. With two ranks, left and right are
    the same rank, which is why the author's test passed. Always test distributed code on three
    ranks or more.
    """
    numbered = [torch.tensor([10.0 * r, 10.0 * r + 1]) for r in range(4)]
    first = "4 ranks, where rank r's shard is 10r and 10r + 1", 4, numbered
    for description, n, x in (first, *inputs(generator, (2, 3), (3, 1), (7, 20), (1, 2))):
        mirrored = [torch.cat([x[(2 * r - slot) % n] for slot in range(n)]) for r in range(n)]
        sent = (n - 1) * x[0].nbytes
        yield Case(
            description,
            (x,),
            [torch.cat(x)] * n,
            [Mistake(mirrored, UNFIXED, True)],
            Budget(
                sent, "Send one shard a hop, for N − 1 hops.", least=n * sent, only=("send_right",)
            ),
            crashes={KeyError: _empty_slot},
        )


def _empty_slot(error: KeyError) -> str:
    """Name the rank whose slot is empty, from the stub's own `slots` if it still has them."""
    slot = error.args[0] if error.args else None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        slots = frame.f_locals.get("slots")
        for rank, own in enumerate(slots if isinstance(slots, list) else ()):
            if isinstance(own, dict) and slot not in own:
                filled = ", ".join(map(str, own))
                return f"Rank {rank}'s slot {slot} was never filled. It filled, in order: {filled}."
    return f"Slot {slot} was never filled."


EXERCISES = (average, global_norm, ordered_reduce_scatter, tree_broadcast, ring_all_gather)
