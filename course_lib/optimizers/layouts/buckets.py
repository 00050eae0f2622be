"""Fill buckets: runs of whole tensors that travel in one collective."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

LARGE_BYTES = 25 * 2**20  # DistributedDataParallel's default


def part_of(total_bytes: int, parts: int, least: int = 2**20) -> int:
    """A bucket size that cuts `total_bytes` into so many `parts`, from `least` up to 25 MiB."""
    return min(max(total_bytes // parts, least), LARGE_BYTES)


def fill_buckets(
    tensors: Sequence[Tensor], bucket_bytes: float, order: Iterable[int] | None = None
) -> list[list[int]]:
    """Group tensors, by index. A bucket has one dtype, and closes once it has `bucket_bytes`.

    By default the last tensor comes first, as gradients do in backward. Buckets are listed in the
    order in which they become complete.
    """
    if isinstance(bucket_bytes, bool) or not isinstance(bucket_bytes, int | float):
        raise TypeError(f"bucket_bytes must be a number, not {bucket_bytes!r}.")
    if not bucket_bytes >= 0:
        raise ValueError(f"bucket_bytes must be at least 0, not {bucket_bytes}.")
    order = list(reversed(range(len(tensors))) if order is None else order)
    buckets: list[list[int]] = []
    unfinished: dict[Any, tuple[list[int], int]] = {}
    for index in order:
        kind = tensors[index].dtype, tensors[index].device
        bucket, count = unfinished.pop(kind, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(index)
        if (count := count + tensors[index].nbytes) < bucket_bytes:
            unfinished[kind] = bucket, count
    place = {index: place for place, index in enumerate(order)}
    return sorted(buckets, key=lambda bucket: place[bucket[-1]])
