"""ZeRO's layouts: even slices of each bucket, or whole tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from course_lib.collectives.chunks import chunk_size
from course_lib.optimizers.layouts.buckets import fill_buckets, part_of
from course_lib.optimizers.layouts.layout import Layout
from course_lib.optimizers.layouts.parameters import Parameters
from course_lib.optimizers.layouts.pieces import Bucket, Slice

Partition = Literal["flat", "tensor"]

# Each message has a fixed cost, which small buckets would make most of a small model's step. But a
# bucket cannot leave until it is full, so on a slow link large ones leave the link idle.
LEAST_BYTES, LEAST_BYTES_TO_OVERLAP = 2 * 2**20, 2**20


@dataclass(frozen=True)
class Sharded(Layout):
    """The partition "flat" cuts each bucket evenly, and "tensor" assigns whole tensors."""

    partition: Partition = "flat"
    bucket_bytes: float | None = None
    least_bytes: int = field(default=LEAST_BYTES, kw_only=True)  # of a bucket, by default

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        params, limit = replica.params, self.bucket_bytes
        if limit is None:
            total = sum(params[index].nbytes for index in replica.trainable)
            limit = default_bucket_bytes(total, self.least_bytes)
        return lay_out(params, indices, self.partition, limit, replica.emptiest_ranks())


def least_bucket_bytes(overlap: bool) -> int:
    return LEAST_BYTES_TO_OVERLAP if overlap else LEAST_BYTES


def default_bucket_bytes(gradient_bytes: int, least: int = LEAST_BYTES) -> int:
    """A sixteenth of the gradient, from `least` up to 25 MiB. About three are alive at once."""
    return part_of(gradient_bytes, 16, least)


def lay_out(
    params: Sequence[Tensor],
    indices: Sequence[int],
    partition: Partition,
    bucket_bytes: float,
    ranks: Sequence[int],
) -> list[Bucket]:
    """`Sharded`'s buckets. Whole tensors are assigned to the `ranks` in the order given."""
    if partition not in ("flat", "tensor"):
        raise ValueError(f'partition must be "flat" or "tensor", not {partition!r}.')
    filled, N = fill_buckets(params, bucket_bytes, indices), len(ranks)
    if partition == "flat":
        return [Bucket(own, list(even_chunks(params, own, N))) for own in filled]

    places = assign_tensors([params[index].numel() for index in sorted(indices)], N)
    owner = {index: ranks[place] for index, place in zip(sorted(indices), places, strict=True)}
    buckets = []
    for own in filled:
        chunks: list[list[Slice]] = [[] for _ in ranks]
        for index in (index for index in own if params[index].numel()):
            chunks[owner[index]].append(Slice.of(index, params[index]))
        buckets.append(Bucket(own, chunks))
    return buckets


def assign_tensors(sizes: Sequence[int], world_size: int) -> list[int]:
    """The owner of each whole tensor: the rank with the fewest elements so far, or the lowest."""
    loads, owners = [0] * world_size, []
    for size in sizes:
        owners.append(loads.index(min(loads)))
        loads[owners[-1]] += size
    return owners


def even_chunks(
    params: Sequence[Tensor], indices: Sequence[int], world_size: int
) -> Iterator[list[Slice]]:
    """With the parameters end to end, rank r gets elements [rk, (r + 1)k)."""
    k = chunk_size(sum(params[index].numel() for index in indices), world_size)
    for rank in range(world_size):
        chunk, offset = [], 0
        for index in indices:
            numel = params[index].numel()
            start, stop = max(rank * k - offset, 0), min((rank + 1) * k - offset, numel)
            if start < stop:
                chunk.append(Slice.of(index, params[index], start, stop))
            offset += numel
        yield chunk
