"""Time several pieces of work against one another, on a machine whose speed comes and goes."""

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch.distributed as dist

from course_lib.cluster import current_device
from course_lib.collectives.real_group import gather_objects
from course_lib.experiments.training.runs import clock

Name = TypeVar("Name")


def take_turns(
    work: Mapping[Name, Callable[[], object]], rounds: int = 3, repeats: int = 2, warm_up: int = 1
) -> dict[Name, float]:
    """On every rank: the seconds that one call of each function takes, in a loop of such calls.

    The functions take turns, so that a slow spell falls on all of them. A turn is `warm_up` calls
    that are not timed, and then `repeats` that are. There is no pause between them, so messages
    that one call leaves travelling are paid for by the next, as they are in training. The result is
    the median of `rounds` turns, on the rank where that is longest.
    """
    if rounds < 1 or repeats < 1:
        raise ValueError(f"rounds and repeats must be at least 1, not {rounds} and {repeats}.")
    names, device = list(work), current_device()
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[::-1] if number % 2 else names:
            if dist.is_initialized():
                dist.barrier()
            for _ in range(warm_up):
                work[name]()
            started = clock(device)
            for _ in range(repeats):
                work[name]()
            samples[name].append((clock(device) - started) / repeats)
    by_rank = gather_objects([statistics.median(samples[name]) for name in names], None)
    return dict(zip(names, map(max, zip(*by_rank, strict=True)), strict=True))
