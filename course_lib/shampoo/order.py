"""Lay a model's blocks end to end in order of owner, so that each rank's blocks are one chunk."""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.shampoo.blocks import Assign, Block, Fold, assign_blocks, matrix_shape, tile


class BlockOrder:
    """Rank 0's blocks come first, then rank 1's, and so on.

    It depends only on the parameters' shapes, so every rank can work it out alone, and they agree.

    Attributes:
        owned: by rank, its blocks, each with the index of the parameter that it is cut from.
        sizes: by rank, the number of elements in those blocks.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        world_size: int,
        block_size: int = 128,
        fold: Fold = "leading",
        assign: Assign = "balanced",
    ) -> None:
        self._shapes = [matrix_shape(p.shape, fold) for p in params]
        blocks = [tile(p.shape, block_size, fold) for p in params]
        self.owned: list[list[tuple[int, Block]]] = [[] for _ in range(world_size)]
        for i, owners in enumerate(assign_blocks(blocks, world_size, assign)):
            for block, owner in zip(blocks[i], owners, strict=True):
                self.owned[owner].append((i, block))
        self.sizes = [sum(b.height * b.width for _, b in own) for own in self.owned]

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """All the blocks of the parameters, or of their gradients, in one new vector."""
        matrices = [
            t.detach().reshape(shape) for t, shape in zip(tensors, self._shapes, strict=True)
        ]
        return torch.cat([matrices[i][b.where].flatten() for own in self.owned for i, b in own])

    def blocks(self, chunk: Tensor, rank: int) -> list[Tensor]:
        """One rank's chunk of that vector as a list of matrices, which are views of the chunk."""
        shapes = [(b.height, b.width) for _, b in self.owned[rank]]
        pieces = chunk.split([height * width for height, width in shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    @torch.no_grad()
    def unpack(self, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """Undo `pack`: overwrite the tensors with the blocks in `flat`."""
        matrices = [flat.new_empty(shape) for shape in self._shapes]
        for rank, chunk in enumerate(flat.split(self.sizes)):
            for (i, b), values in zip(self.owned[rank], self.blocks(chunk, rank), strict=True):
                matrices[i][b.where] = values
        for tensor, matrix in zip(tensors, matrices, strict=True):
            tensor.copy_(matrix.view(tensor.shape))
