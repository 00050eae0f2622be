"""Lesson 14's exercises."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.exercises.toolkit.cases import UNFIXED, Case, Function, Mistake
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.real_ranks import on_real_ranks
from course_lib.exercises.toolkit.traffic import watching_calls


def shortest_round(generator: Generator) -> Iterator[Case]:
    """More fragments do not allow a shorter round, since the link must carry the same bytes in
    each. What they shorten is the delay, and so how far out of date a mean is when it arrives. More
    ranks in a node do allow a shorter round, because each brings a link of its own.
    """
    drawn = int(torch.randint(3, 9, (), generator=generator))
    for model_bytes, nodes, n, per_step, fragments in (
        (1_000_000, 4, 2, 45_000, 3),
        (4_000_000_000, drawn, 8, 7_000_000, 16),
        (900_000, 2, 3, 25_000, 2),
    ):

        def h(sent: float, per_step: int = per_step, F: int = fragments, more: int = 1) -> int:
            return int(F * (-(-sent // (F * per_step)) + more))

        sent = 2 * model_bytes * (nodes - 1) / (nodes * n)
        wrong = {
            "The delay must be less than h / fragments, so each interval needs one more step.": (
                h(sent, more=0)
            ),
            "A rank sends only its own 1/n of a fragment.": h(sent * n),
            "An all-reduce among the nodes sends 2(nodes − 1)/nodes times its message.": (
                h(model_bytes / n)
            ),
            "That is the interval between two fragments. A round has all of them.": (
                h(sent) // fragments
            ),
        }
        yield Case(
            f"{model_bytes:,} bytes, {nodes} nodes of {n}, {per_step:,} bytes a step, and "
            f"{fragments} fragments",
            (model_bytes, nodes, n, per_step, fragments),
            h(sent),
            [Mistake(result, hint) for hint, result in wrong.items()],
        )


def broadcast_in_nodes(generator: Generator) -> Iterator[Case]:
    """The quick links spread the vector out first, so that all of a node's slow links can work at
    once, and they put it together again afterwards. Lesson 08 warned against a collective under an
    `if`. It is safe when all the members of that group take the same branch, as node 0's ranks do
    here.
    """

    def drive(fn: Function, x: list[Tensor], n: int) -> list[Any]:
        def on_a_rank(own: Tensor) -> Any:
            with watching_calls() as calls:
                result = fn(own, n)
            across = sum(c.size for c in calls if len({rank // n for rank in c.ranks}) > 1)
            if across > own.nbytes / n:
                raise Fault(
                    f"A rank gave {across:,} bytes to calls that span nodes. The vector has "
                    f"{own.nbytes:,}, and each of a node's {n} ranks may carry only its share."
                )
            return result

        return on_real_ranks(on_a_rank, [(own,) for own in x])

    for nodes, n in ((2, 2), (2, 3)):
        x = list(torch.randint(1, 99, (nodes * n, 6), generator=generator).double())
        own_chunks = torch.cat([x[place].chunk(n)[place] for place in range(n)])
        wrong = {
            "Each node has its own first rank's vector. Nothing has crossed between the nodes.": [
                x[rank // n * n] for rank in range(len(x))
            ],
            "Each rank of node 0 has sent a chunk of its own vector. First it needs rank 0's.": (
                [own_chunks] * len(x)
            ),
        }
        yield Case(
            f"{nodes} nodes of {n} ranks",
            ([own.clone() for own in x], n),
            [x[0].clone() for _ in x],
            [Mistake(result, hint) for hint, result in wrong.items()],
            drive=drive,
        )


def merge_fragment(generator: Generator) -> Iterator[Case]:
    """The global weights are never sent. Every rank computes them from the same numbers, and that
    is all that holds them together, so once the bug had mixed a rank's own weights into them, no
    later sync could undo it. Lesson 08's checksums would find this, if you took them of the global
    weights.
    """
    for N, keep in ((2, 0.5), (3, 0.25)):
        start = torch.randint(-4, 5, (4,), generator=generator).double()
        sent, later = torch.randint(1, 7, (2, N, 4), generator=generator).double()
        sent = start - N * sent
        local = sent - later

        def outcome(
            mean: Tensor, start: Tensor = start, local: Tensor = local, keep: float = keep
        ) -> Any:
            new = (start - 0.5 * (start - mean)).expand_as(local)
            mixed = (1 - keep) * new + keep * local
            return {"agreed": [own.clone() for own in new], "local": [own.clone() for own in mixed]}

        right = outcome(sent.mean(dim=0))
        wrong = {
            "The ranks agree now, but each has lost the steps that it took during the delay.": (
                right | {"local": right["agreed"]}
            ),
            "The mean is of the weights as they left. The later ones have not travelled.": (
                outcome(local.mean(dim=0))
            ),
        }
        planted = right | {"agreed": right["local"]}
        yield Case(
            f"{N} ranks, and keep_local = {keep}",
            (
                [start.clone() for _ in sent],
                *([own.clone() for own in t] for t in (sent, local)),
                0.5,
                keep,
            ),
            right,
            [
                Mistake(planted, UNFIXED, True),
                *(Mistake(result, hint) for hint, result in wrong.items()),
            ],
        )


EXERCISES = (shortest_round, broadcast_in_nodes, merge_fragment)
