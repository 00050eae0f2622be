"""A piece is some of a parameter, with one owner. A bucket lists those that travel together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from course_lib.optimizers.saved import Part, Stored, read_range


@dataclass(frozen=True, eq=False)
class Piece:
    """Some of one parameter's elements, which have one owner."""

    parameter: int  # the parameter's index: its place in the optimizer's groups, end to end
    shape: tuple[int, ...]  # as the rule sees it

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def take(self, flat: Tensor) -> Tensor:
        """From the parameter's values or gradient as a vector, this piece's, as a vector."""
        raise NotImplementedError

    def put(self, flat: Tensor, values: Tensor) -> None:
        """Undo `take`: write `values` into their places in `flat`."""
        raise NotImplementedError

    def room(self, flat: Tensor) -> Tensor:
        """A vector for this piece's new values to arrive in. What it holds now does not matter."""
        return self.take(flat)

    def read(self, saved: Any) -> Tensor:
        """From a checkpoint's values for the whole parameter, a copy of this piece's."""
        return self.take(read_range(saved, 0, saved.numel())).clone()

    def add_to(self, entry: Any, values: Tensor, shape: Sequence[int]) -> Any:
        """For `save`: a parameter's `entry`, which starts as None, with this piece's values added.

        `read` undoes it. It is needed only if the rule has `own_parts`.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Slice(Piece):
    """Elements [start, stop) of a flattened parameter. Taking one copies nothing."""

    start: int
    stop: int

    @classmethod
    def of(cls, index: int, p: Tensor, start: int = 0, stop: int | None = None) -> Slice:
        """A slice that is the whole tensor keeps its shape, which some optimizers need."""
        stop = p.numel() if stop is None else stop
        shape = tuple(p.shape) if stop - start == p.numel() else (stop - start,)
        return cls(index, shape, start, stop)

    def take(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop]

    def put(self, flat: Tensor, values: Tensor) -> None:
        flat[self.start : self.stop] = values

    def read(self, saved: Tensor | Stored) -> Tensor:
        return read_range(saved, self.start, self.stop)

    def add_to(self, entry: Part | None, values: Tensor, shape: Sequence[int]) -> Part:
        entry = entry or Part(tuple(shape), {})
        entry.runs[self.start] = values
        return entry


@dataclass(frozen=True, eq=False)
class Bucket:
    """Parameters of one dtype that travel together. Rank r owns the pieces in `chunks[r]`."""

    indices: Sequence[int]
    chunks: Sequence[Sequence[Piece]]

    @property
    def sizes(self) -> list[int]:
        """The number of elements that each rank owns."""
        return [sum(piece.numel for piece in chunk) for chunk in self.chunks]

    def cut(self, flat: Mapping[int, Tensor]) -> list[list[Tensor]]:
        """From a vector for each parameter, by index, a vector for each piece, by owner."""
        return [[piece.take(flat[piece.parameter]) for piece in chunk] for chunk in self.chunks]

    def paste(self, flat: Mapping[int, Tensor], vectors: Sequence[Sequence[Tensor]]) -> None:
        """Undo `cut`."""
        for chunk, own in zip(self.chunks, vectors, strict=True):
            for piece, values in zip(chunk, own, strict=True):
                piece.put(flat[piece.parameter], values)
