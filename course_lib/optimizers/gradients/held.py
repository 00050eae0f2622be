"""What one rank holds of a parameter's gradient, when that is not simply a whole tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from course_lib.optimizers.layouts.pieces import Piece


class Held:
    """The gradient is the mean over ranks of `own`, plus every rank's `means` in their places.

    Attributes:
        pieces: those of the parameter that this rank owns.
        add_in: the dtype in which several backward passes add up. It is float32 behind master
            weights. A single pass stays in 16 bits, and so holds the bytes of ZeRO's table.
        measure: gives the whole gradient's norm of some order, if `norms` lacks it.
        means: a vector for each piece. A missing one stands for zeros.
        own: a whole gradient of this rank's own, which has not been sent yet.
        buffer: at ZeRO's stage 1, the whole gradient's memory, in which `means` lie.
        norms: the whole gradient's, by their order, as far as they are known.
        edits: how often the loop has changed it since it was reduced.
        note: whatever the exchange has to remember about this gradient.
        exists: False while it only waits to hear whether any rank had a gradient.
        is_awaited: its bucket has left, and the means may not have arrived.
        is_mean: a reduction has ended since it was last used up.
        is_used_up: a step has used it, or it has been zeroed.
    """

    def __init__(
        self,
        name: str,
        pieces: Sequence[Piece],
        like: Tensor,
        add_in: torch.dtype,
        measure: Callable[["Held", float], None],
    ) -> None:
        self.name, self.pieces, self.add_in, self.measure = name, pieces, add_in, measure
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device
        self.means: dict[Piece, Tensor] = {}
        self.own: Tensor | None = None
        self.buffer: Tensor | None = None
        self.norms: dict[float, Tensor] = {}
        self.edits = 0
        self.note: Any = None
        self.exists = self.is_awaited = self.is_mean = self.is_used_up = False

    def mean_of(self, piece: Piece) -> Tensor:
        if piece not in self.means:
            self.means[piece] = torch.zeros(piece.numel, dtype=self.dtype, device=self.device)
        return self.means[piece]

    def add_mean(self, piece: Piece, mean: Tensor, dtype: torch.dtype) -> None:
        """A bucket has come back. It travelled in `dtype`, but may have been added in a wider."""
        if piece in self.means:
            self.means[piece] = self.means[piece].to(self.add_in).add_(mean)
        elif self.buffer is not None:
            self.means[piece] = piece.take(self.buffer).copy_(mean)
        else:
            self.means[piece] = mean.to(dtype)

    def add_own(self, gradient: Tensor) -> None:
        """It keeps `gradient` itself, and may write to it later."""
        if self.own is None:
            self.own = gradient
        else:
            own = self.own.to(self.add_in)
            self.own = gradient + own if own.is_sparse else own.add_(gradient)
        self.exists, self.norms = True, {}

    def scale_(self, factor: Tensor | float) -> None:
        for tensor in self.values():
            tensor.mul_(factor)
        self.norms = {order: (norm * factor).abs() for order, norm in self.norms.items()}

    def widen_(self) -> None:
        self.means = {piece: mean.to(self.add_in) for piece, mean in self.means.items()}
        self.own = None if self.own is None else self.own.to(self.add_in)

    def zero_(self) -> None:
        """Whatever is still travelling for it will be ignored."""
        self.means, self.own, self.buffer, self.note = {}, None, None, None
        self.norms = {order: torch.zeros_like(norm) for order, norm in self.norms.items()}
        self.is_awaited, self.is_used_up = False, True

    def values(self) -> Iterator[Tensor]:
        yield from self.means.values()
        yield from () if self.own is None else (self.own,)

    def tensors(self) -> Iterator[Tensor]:
        """All that it keeps alive."""
        yield from self.values()
        yield from () if self.buffer is None else (self.buffer,)
