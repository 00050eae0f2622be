"""Take a mean over ranks whose sum would not fit.

float16 ends at 65,504, so three gradients of 30,000 have a mean but no sum. Each rank therefore
scales its term down first. The factor is a power of two, so that changes no digit of a number above
about N · 6e-5. Smaller ones lose digits, as they do under DDP, which also divides first.
"""

import torch
from torch import Tensor

__all__: list[str] = []


def headroom(world_size: int) -> int:
    """The least power of two that is at least `world_size`."""
    return 1 << (world_size - 1).bit_length()


def term_scale(dtype: torch.dtype, world_size: int) -> int:
    """What a gradient is divided by before the sum. Other dtypes reach far beyond any gradient."""
    return headroom(world_size) if dtype == torch.float16 else 1


def as_term(gradient: Tensor, world_size: int) -> Tensor:
    """What a rank sends to be summed: usually the gradient itself, and not a copy."""
    scale = term_scale(gradient.dtype, world_size)
    return gradient if scale == 1 else gradient / scale


def to_mean_(total: Tensor, world_size: int) -> Tensor:
    """In place: turn the sum of all ranks' `as_term` into the mean of their gradients."""
    return total.div_(world_size / term_scale(total.dtype, world_size))
