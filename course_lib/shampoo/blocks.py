"""Fold tensors into matrices, tile those, and give each block an owner. It needs only shapes."""

import heapq
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

Fold = Literal["leading", "trailing"]
Assign = Literal["balanced", "tensor"]


class Block(NamedTuple):
    """`height` × `width` elements of a matrix, from row `top` and column `left`."""

    top: int
    left: int
    height: int
    width: int

    @property
    def where(self) -> tuple[slice, slice]:
        """`matrix[block.where]` is the block."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    @property
    def cost(self) -> int:
        """The elements of state that its owner keeps: m and v, and L and R with their roots."""
        return 2 * (self.height * self.width + self.height**2 + self.width**2)


def matrix_shape(shape: Sequence[int], fold: Fold = "leading") -> tuple[int, int]:
    """A vector is a column. "leading" merges all axes but the last; "trailing", but the first."""
    if fold not in ("leading", "trailing"):
        raise ValueError(f'fold must be "leading" or "trailing", not {fold!r}.')
    if len(shape) < 2:
        return math.prod(shape), 1
    cut = -1 if fold == "leading" else 1
    return math.prod(shape[:cut]), math.prod(shape[cut:])


def tile(shape: Sequence[int], block_size: int, fold: Fold = "leading") -> list[Block]:
    """A tensor's blocks, row by row from the top left. Those at the far edges may be smaller."""
    if not isinstance(block_size, int) or block_size < 1:
        raise ValueError(f"block_size must be a whole number from 1 up, not {block_size!r}.")
    rows, columns = matrix_shape(shape, fold)
    return [
        Block(top, left, min(block_size, rows - top), min(block_size, columns - left))
        for top in range(0, rows, block_size)
        for left in range(0, columns, block_size)
    ]


def total_cost(shapes: Sequence[Sequence[int]], block_size: int) -> int:
    """The sum of every block's cost, without listing the blocks, which may be millions."""

    def sides(n: int) -> tuple[int, int]:  # how many, and the sum of their squares
        return -(-n // block_size), n // block_size * block_size**2 + (n % block_size) ** 2

    total = 0
    for rows, columns in map(matrix_shape, shapes):
        (down, heights), (across, widths) = sides(rows), sides(columns)
        total += 2 * (rows * columns + across * heights + down * widths)
    return total


def assign_blocks(
    blocks: Sequence[Sequence[Block]], world_size: int, assign: Assign = "balanced"
) -> list[list[int]]:
    """The owner of each block, from each tensor's list of them.

    "tensor" gives all of tensor i to rank i mod N. "balanced" takes the blocks by falling cost,
    and gives each to the least loaded rank. Ties go to the earlier block and the lower rank.
    """
    if assign not in ("balanced", "tensor"):
        raise ValueError(f'assign must be "balanced" or "tensor", not {assign!r}.')
    _check_world_size(world_size)
    if assign == "tensor":
        return [[i % world_size] * len(own) for i, own in enumerate(blocks)]
    owners = iter(assign_by_cost([block.cost for own in blocks for block in own], world_size))
    return [[next(owners) for _ in own] for own in blocks]


def assign_by_cost(costs: Sequence[int], world_size: int, loads: Sequence[int] = ()) -> list[int]:
    """An owner for each cost. The largest goes first, to the rank with the least so far.

    Ties go to the earlier cost and the lower rank. `loads` are costs that the ranks already have.
    """
    _check_world_size(world_size)
    ranks = sorted((load, rank) for rank, load in enumerate(loads or [0] * world_size))
    owners = [0] * len(costs)
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, owners[i] = ranks[0]
        heapq.heapreplace(ranks, (load + costs[i], owners[i]))
    return owners


def _check_world_size(world_size: int) -> None:
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
