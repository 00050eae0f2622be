"""What a rank puts into a sync's one all-reduce, and what it does with the means."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.replica import headroom
from course_lib.optimizers.layouts.parameters import overwrite

_CYCLE = 61  # small enough for sums of squares of step counts to be exact in float32


class Message:
    """`tensors` and `buffers` as vectors of one dtype, float32 or better, and then a few counts.

    A vector is a view of its tensor where it can be, so that the mean lands in place. Buffers are
    scaled down on the way, because a mask may hold its dtype's lowest number, whose sum overflows.
    If the ranks' `checksum`s differ, as their counts of steps would make them, all are `troubled`.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        buffers: Sequence[Tensor],
        present: Sequence[bool],
        troubled: bool,
        checksum: int,
        world_size: int,
        device: torch.device,
    ) -> None:
        self.tensors, self.buffers, self.world_size = tensors, buffers, world_size
        dtype = reduce(torch.promote_types, {t.dtype for t in (*tensors, *buffers)}, torch.float32)
        self.values = [t.detach().to(device, dtype).contiguous().view(-1) for t in tensors]
        self.scaled = [
            b.detach().to(device, dtype).flatten() / headroom(world_size) for b in buffers
        ]
        step = checksum % _CYCLE
        self.counts = torch.tensor([troubled, step, step**2, *present], dtype=dtype, device=device)

    @property
    def parts(self) -> list[Tensor]:
        return [*self.values, *self.scaled, self.counts]

    def take_means(self) -> None:
        """Once `parts` hold the means: put them into the tensors, and read the counts."""
        world_size = self.world_size
        for tensor, values in zip(self.tensors, self.values, strict=True):
            mean = values.view(tensor.shape)
            if mean.data_ptr() != tensor.data_ptr():
                overwrite(tensor, mean)
        for buffer, scaled in zip(self.buffers, self.scaled, strict=True):
            limit = torch.finfo(buffer.dtype).max  # rounding must not carry a finite mean past it
            scaled = scaled.real  # the message is complex if any parameter is
            mean = (scaled * headroom(world_size)).clamp(-limit, limit)
            overwrite(buffer, torch.where(scaled.isinf(), scaled, mean).view(buffer.shape))
        troubled, steps, squares, *present = (
            round(n * world_size) for n in self.counts.real.tolist()
        )
        self.troubled = bool(troubled) or world_size * squares != steps**2
        self.present = [count > 0 for count in present]
