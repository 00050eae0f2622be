"""Simulated sums whose terms travel in one dtype, and are added in a wider one.

Each addition in bfloat16 rounds to 8 bits, so the error of a sum grows with the number of ranks.
The owner of a chunk receives every term anyway, so it can add them in float32 and round only once.
The real twins are in `background.py`, which take the same `add_in`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.collectives import simulated
from course_lib.collectives.chunks import add_in_rank_order
from course_lib.collectives.simulated_group import SimulatedGroup
from course_lib.collectives.trace import recorded_as


def reduce_scatter(
    vectors: Sequence[Tensor],
    sizes: Sequence[int] | None,
    group: SimulatedGroup,
    add_in: torch.dtype,
) -> list[Tensor]:
    """Rank r gets chunk r of the sum, in the dtype `add_in`."""
    if add_in == vectors[0].dtype:
        return simulated.reduce_scatter(vectors, sizes, process_group=group)
    with recorded_as("reduce_scatter"):
        arrived = simulated.all_to_all(vectors, sizes, process_group=group)
    N = group.world_size
    return [add_in_rank_order(own.view(N, len(own) // N).to(add_in)) for own in arrived]


def all_reduce(
    vectors: Sequence[Tensor], group: SimulatedGroup, divisor: float, add_in: torch.dtype
) -> list[Tensor]:
    """Every rank gets the sum ÷ `divisor`, rounded to the vectors' own dtype."""
    with recorded_as("all_reduce"):
        totals = reduce_scatter(vectors, None, group, add_in)
        means = [(own if divisor == 1 else own / divisor).to(vectors[0].dtype) for own in totals]
        whole = simulated.all_gather(means, process_group=group)
    return [own[: len(vectors[0])] for own in whole]
