"""From a model's tensors to one flat vector, to a rank's shard of it, and back.

A collective takes one tensor, and each call pays the network's latency. So an algorithm joins many
tensors into one vector, sends that, and cuts the result up again.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from course_lib.collectives.chunks import check_rank, chunk_size

__all__ = ["copy_into", "flatten", "gradients", "shard_of", "unflatten"]


def gradients(params: Iterable[Tensor]) -> list[Tensor]:
    """Each parameter's `.grad` itself, and not a copy."""
    found = []
    for p in params:
        if p.grad is None:
            raise ValueError(
                f"A parameter of shape {tuple(p.shape)} has no gradient. Run backward first, and "
                "leave out any parameter that is frozen or unused: only the optimizer classes "
                "allow those."
            )
        found.append(p.grad)
    return found


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """All the tensors' elements, end to end, in one new vector."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def shard_of(flat: Tensor, rank: int, world_size: int) -> Tensor:
    """A copy of elements [rank·k, (rank + 1)·k), with k = ⌈Ψ/N⌉ and zeros past the end."""
    check_rank("rank", rank, world_size)
    k = chunk_size(flat.numel(), world_size)
    piece = flat.reshape(-1)[rank * k : (rank + 1) * k]
    return torch.cat([piece, piece.new_zeros(k - len(piece))])


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` in the shapes of `like`. Any padding at the end is left out."""
    sizes = [tensor.numel() for tensor in like]
    pieces = flat[: sum(sizes)].split(sizes)
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


@torch.no_grad()
def copy_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    """Undo `flatten`: overwrite the tensors with the elements of `flat`, less any padding."""
    for tensor, values in zip(tensors, unflatten(flat, tensors), strict=True):
        tensor.copy_(values)
