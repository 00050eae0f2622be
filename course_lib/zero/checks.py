"""Refuse arguments that would make a ZeRO-2 step crash obscurely, or go wrong in silence."""

import math
from collections.abc import Sequence

from torch import Tensor

from course_lib.collectives.chunks import chunk_size

_NAMES = ("x", "y", "w1", "b1", "w2", "b2", "m", "v")


def check_settings(lr: float, beta1: float, beta2: float, eps: float, step: int) -> None:
    if step < 1:
        raise ValueError(f"step counts from 1, but is {step}: Adam divides by 1 − beta**step.")
    for name, beta in (("beta1", beta1), ("beta2", beta2)):
        if not 0 <= beta < 1:
            raise ValueError(f"{name} must be in [0, 1), not {beta}.")
    for name, value in (("lr", lr), ("eps", eps)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {value}.")


def check_tensors(rank: int, world_size: int, *tensors: Tensor) -> None:
    """Check one rank's x, y, w1, b1, w2, b2, m and v."""
    named = dict(zip(_NAMES, tensors, strict=True))
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Rank {rank}: {name} must be a tensor, not a {type(tensor).__name__}.")
    x, _, w1, b1, w2, b2, _, _ = tensors
    if w1.dim() != 2 or w2.dim() != 2:
        raise ValueError(f"Rank {rank}: w1 and w2 must be matrices.")
    if x.numel() == 0:
        raise ValueError(f"Rank {rank}: the batch is empty, so it has no mean loss.")
    (hidden, inputs), outputs, batch = w1.shape, w2.shape[0], x.shape[:-1]
    psi = w1.numel() + b1.numel() + w2.numel() + b2.numel()
    shard = (chunk_size(psi, world_size),), f"one shard of {psi} parameters on {world_size} ranks"
    expected = {
        "x": ((*batch, inputs), "batch × inputs"),
        "y": ((*batch, outputs), "batch × outputs"),
        "b1": ((hidden,), "hidden"),
        "w2": ((outputs, hidden), "outputs × hidden"),
        "b2": ((outputs,), "outputs"),
        "m": shard,
        "v": shard,
    }
    for name, (shape, meaning) in expected.items():
        tensor = named[name]
        if tensor.shape != shape:
            raise ValueError(
                f"Rank {rank}: {name} must have shape {shape} ({meaning}), "
                f"not {tuple(tensor.shape)}."
            )
        if (tensor.dtype, tensor.device) != (w1.dtype, w1.device):
            raise ValueError(
                f"Rank {rank}: {name} is {tensor.dtype} on {tensor.device}, "
                f"but w1 is {w1.dtype} on {w1.device}."
            )


def check_lists(*lists: Sequence[Tensor]) -> int:
    """Check the simulation's eight lists by rank, and return the number of ranks."""
    for name, by_rank in zip(_NAMES, lists, strict=True):
        if not isinstance(by_rank, list | tuple):
            raise TypeError(
                f"{name} must be a list with a tensor for each rank, "
                f"not a {type(by_rank).__name__}."
            )
        if len(by_rank) != len(lists[0]):
            raise ValueError(f"x has {len(lists[0])} ranks, but {name} has {len(by_rank)}.")
    for rank, tensors in enumerate(zip(*lists, strict=True)):
        check_tensors(rank, len(lists[0]), *tensors)
        shapes = [tuple(tensor.shape) for tensor in tensors[2:6]]
        first = [tuple(by_rank[0].shape) for by_rank in lists[2:6]]
        if shapes != first:
            raise ValueError(
                f"Rank 0's parameters have shapes {first}, but rank {rank}'s {shapes}."
            )
    return len(lists[0])
