"""Check that the weights still suit a sharded layout, in which each element has one owner."""

from collections.abc import Mapping
from itertools import islice, pairwise

import torch
from torch import Tensor

from course_lib.optimizers.layouts.parameters import Parameters

_REBUILD = "Build a new optimizer, and load this one's state_dict(all_ranks=True) into it."


def check_shardable(replica: Parameters) -> None:
    """The weights must still fit the buckets, and each element must have only one owner."""
    params, names, shapes, buckets = replica.params, replica.names, replica.shapes, replica.buckets
    for index in (index for index in shapes if params[index].shape != shapes[index]):
        raise RuntimeError(
            f"{names[index]} had the shape {tuple(shapes[index])} when it was assigned to the "
            f"ranks, and now has {tuple(params[index].shape)}. Build a new optimizer."
        )
    for first, second in (pair for bucket in buckets for pair in pairwise(bucket.indices)):
        a, b = params[first], params[second]
        if (a.dtype, a.device) != (b.dtype, b.device):
            raise RuntimeError(
                f"{names[first]} and {names[second]} travel in one bucket, but since the optimizer "
                f"was built they have become {a.dtype} on {a.device} and {b.dtype} on {b.device}. "
                f"{_REBUILD}"
            )
    if buckets and len(buckets[0].chunks) > 1:
        whole = {names[i]: params[i] for i in shapes if params[i] not in replica.slices}
        check_not_aliased(whole)


def check_not_aliased(params: Mapping[str, Tensor]) -> None:
    """Two owners would step the same memory, and the all-gather would keep only one's result."""
    spans = sorted((_span(p), name) for name, p in params.items() if p.numel() and not p.is_meta)
    for place, ((device, _, end), first) in enumerate(spans):
        for (next_device, start, _), second in islice(spans, place + 1, None):
            if device != next_device or start >= end:
                break
            # Views with gaps, such as a matrix's columns, can interleave and share no element.
            if torch.isin(_addresses(params[first]), _addresses(params[second])).any():
                raise RuntimeError(
                    f"{first} and {second} are two parameters in the same memory, so their owners' "
                    "steps would overwrite each other. To tie weights, give both modules one "
                    "Parameter, as in `head.weight = embedding.weight`, before building the "
                    "optimizer."
                )


def _span(p: Tensor) -> tuple[str, int, int]:
    last = sum((length - 1) * stride for length, stride in zip(p.shape, p.stride(), strict=True))
    return str(p.device), p.data_ptr(), p.data_ptr() + (last + 1) * p.itemsize


def _addresses(p: Tensor) -> Tensor:
    _, start, end = _span(p)
    return (
        torch.arange(start, end, p.itemsize, device="cpu").as_strided(p.shape, p.stride()).flatten()
    )
