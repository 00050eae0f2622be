"""Tensors of any dtypes as a few runs of bytes, for copying rank 0's to the other ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from course_lib.collectives.backend import as_bytes
from course_lib.optimizers.buckets import LARGE_BYTES

__all__: list[str] = []


def batches(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Runs of tensors, so that no copy of a whole large model is ever made."""
    runs: list[list[Tensor]] = []
    count = LARGE_BYTES
    for tensor in tensors:
        if count >= LARGE_BYTES:
            runs.append([])
            count = 0
        runs[-1].append(tensor)
        count += tensor.nbytes
    return runs


def pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([as_bytes(tensor.detach().contiguous()).to(device) for tensor in tensors])


def unpack(packed: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, values in zip(tensors, packed.split([t.nbytes for t in tensors]), strict=True):
        arrived = packed.new_empty(tensor.shape, dtype=tensor.dtype)
        as_bytes(arrived).copy_(values)
        overwrite(tensor, arrived)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    if 0 in tensor.stride():  # an expanded tensor cannot be written to
        tensor.data = values.to(tensor, copy=True)
    elif isinstance(tensor, nn.Parameter):
        tensor.detach().copy_(values)
    else:
        # Batch normalization saves its buffers for backward, though in training it never reads
        # them. A write that autograd saw would spoil a graph that another optimizer still needs.
        tensor.data.copy_(values)
