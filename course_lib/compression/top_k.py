"""Top-k sparsification (Stich et al., 2018)."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from course_lib.compression.codes import largest, spread
from course_lib.compression.compressor import Compressor, Message


@dataclass(frozen=True)
class TopK(Compressor):
    """Sends the ⌈fraction·n⌉ largest of each tensor's n elements, with their places.

    A value and its place take 8 bytes, and every rank gets every message. So on N ranks this sends
    about fraction·N times the bytes of an all-reduce in float32.
    """

    fraction: float = 0.01
    error_feedback: bool = True

    def __post_init__(self) -> None:
        is_number = isinstance(self.fraction, Real) and not isinstance(self.fraction, bool)
        if not (is_number and 0 < self.fraction <= 1):
            raise ValueError(f"fraction must be above 0 and at most 1, not {self.fraction!r}.")

    def encode(self, x: Tensor) -> Message:
        return largest(x, self.fraction)

    def decode(self, message: Message, shape: torch.Size) -> Tensor:
        values, places = message
        return spread(values, places, shape)
