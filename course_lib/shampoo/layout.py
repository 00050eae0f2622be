"""The layout of blocks. A piece is a *stack*: one parameter's blocks of one shape and one owner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from course_lib.optimizers import Bucket, Layout, Piece, fill_buckets
from course_lib.optimizers.layouts.parameters import Parameters
from course_lib.optimizers.layouts.sharded import LEAST_BYTES_TO_OVERLAP, default_bucket_bytes
from course_lib.optimizers.saved import Part, Stored, read_range
from course_lib.shampoo.blocks import Assign, Block, assign_blocks, tile

StackState = dict[str, Tensor]  # each tensor has a first axis over the stack's blocks


@dataclass(frozen=True, eq=False)
class Stack(Piece):
    """A matrix has up to four *regions*, each a grid of equal blocks. A stack picks from one."""

    columns: int  # of the whole matrix
    first: Block  # the region's top left block
    grid: tuple[int, int]  # the region's size, in blocks
    numbers: Tensor  # the stack's blocks, counted row by row through the region

    @property
    def name(self) -> str:
        return f"{self.first.height}x{self.first.width}"

    def take(self, flat: Tensor) -> Tensor:
        """A copy of these blocks of the parameter's flattened values, end to end."""
        tiles = self._tiles(flat)
        if len(self.numbers) == self.grid[0] * self.grid[1]:  # far quicker than indexing
            return tiles.clone(memory_format=torch.contiguous_format).view(-1)
        return tiles[self._places()].reshape(-1)

    def put(self, flat: Tensor, values: Tensor) -> None:
        """Undo `take`."""
        tiles = self._tiles(flat)
        if len(self.numbers) == self.grid[0] * self.grid[1]:
            tiles.copy_(values.view(tiles.shape))
        else:
            tiles[self._places()] = values.view(self.shape)

    def room(self, flat: Tensor) -> Tensor:
        return flat.new_empty(self.numel)

    def read(self, saved: Any) -> Tensor:
        if isinstance(saved, Mapping):
            return self.read_blocks(saved[self.name]).view(-1)
        return super().read(saved)

    def add_to(self, entry: Any, values: Tensor, shape: Sequence[int]) -> dict[str, Part]:
        """A block's rows are far apart in its parameter, so `save` stores blocks stacked."""
        return (entry or {}) | {self.name: self.as_part(values.view(self.shape))}

    def read_blocks(self, whole: Tensor | Stored) -> Tensor:
        """From a tensor with an entry for each of the region's blocks, a copy of this stack's."""
        each = whole.numel() // whole.shape[0]
        runs = [read_range(whole, n * each, (n + count) * each) for n, count in self._runs()]
        return torch.cat(runs).view(len(self.numbers), *whole.shape[1:])

    def as_part(self, own: Tensor) -> Part:
        """Undo `read_blocks`, with no copy."""
        firsts, counts = zip(*self._runs(), strict=True)
        runs = {n * own[0].numel(): run for n, run in zip(firsts, own.split(counts), strict=True)}
        return Part((self.grid[0] * self.grid[1], *own.shape[1:]), runs)

    def _runs(self) -> list[tuple[int, int]]:
        """The first number and the length of each run of consecutive blocks."""
        runs = groupby(enumerate(self.numbers.tolist()), key=lambda pair: pair[1] - pair[0])
        return [(run[0][1], len(run)) for run in (list(pairs) for _, pairs in runs)]

    def _places(self) -> tuple[Tensor, Tensor]:
        return self.numbers // self.grid[1], self.numbers % self.grid[1]

    def _tiles(self, flat: Tensor) -> Tensor:
        """A view of the region: grid rows × grid columns × height × width."""
        (top, left, height, width), (down, across) = self.first, self.grid
        region = flat.view(-1, self.columns)[Block(top, left, down * height, across * width).where]
        return region.view(down, height, across, width).transpose(1, 2)


@dataclass(frozen=True)
class Blocks(Layout):
    """Each parameter is tiled by its group's "block_size" and "fold"."""

    copies = True
    assign: Assign = "balanced"

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        params, ranks, blocks = replica.params, replica.emptiest_ranks(), {}
        for index in sorted(indices):
            group = replica.groups[replica.group_of[index]]
            blocks[index] = tile(params[index].shape, group["block_size"], group["fold"])
        assigned = assign_blocks(list(blocks.values()), replica.world_size, self.assign)
        places = dict(zip(blocks, assigned, strict=True))
        model_bytes = sum(params[index].nbytes for index in replica.trainable)
        limit, buckets = default_bucket_bytes(model_bytes, LEAST_BYTES_TO_OVERLAP), []
        for own in fill_buckets(params, limit, indices):
            chunks: list[list[Stack]] = [[] for _ in ranks]
            for i in own:
                for place, stack in _stacks_of(i, blocks[i], places[i], params[i].device):
                    chunks[ranks[place]].append(stack)
            buckets.append(Bucket(own, chunks))
        return buckets


def _stacks_of(
    parameter: int, blocks: Sequence[Block], owners: Sequence[int], device: torch.device
) -> list[tuple[int, Stack]]:
    """One parameter's stacks, each with its owner."""
    regions: dict[tuple[int, int], list[tuple[Block, int]]] = {}
    for block, owner in zip(blocks, owners, strict=True):
        regions.setdefault((block.height, block.width), []).append((block, owner))
    stacks = []
    for members in regions.values():
        first, columns = members[0][0], blocks[-1].left + blocks[-1].width
        across = sum(block.top == first.top for block, _ in members)
        numbers: dict[int, list[int]] = {}
        for number, (_, owner) in enumerate(members):
            numbers.setdefault(owner, []).append(number)
        grid = len(members) // across, across
        for owner, own in numbers.items():
            shape, picked = (len(own), first.height, first.width), torch.tensor(own, device=device)
            stacks.append((owner, Stack(parameter, shape, columns, first, grid, picked)))
    return stacks
