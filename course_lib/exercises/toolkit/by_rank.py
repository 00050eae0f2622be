"""Lists by rank, for cases to be made of."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from course_lib.collectives import pad


def inputs(
    generator: Generator, *sizes: tuple[int, int]
) -> Iterator[tuple[str, int, list[Tensor]]]:
    """A list by rank for each (ranks, length). The first is integers, for legible feedback."""
    for place, (n, length) in enumerate(sizes):
        values = torch.randn(n, length, generator=generator)
        # Two ranks with the same numbers would hide which of them a result came from.
        while place == 0 and (values.frac().any() or len(values.unique(dim=0)) < n):
            values = torch.randint(1, 10, (n, length), generator=generator).float()
        yield f"{n} ranks, {length} elements on each", n, [row.clone() for row in values]


def shards_of(whole: Tensor, n: int) -> list[Tensor]:
    return [row.clone() for row in pad(whole.flatten(), n).view(n, -1)]
