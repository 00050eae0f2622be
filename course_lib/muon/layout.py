"""Muon's layout: a hidden matrix has one owner, and everything else is cut evenly, as by ZeRO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from course_lib.muon.choice import possible_matrices
from course_lib.muon.matrices import assign_matrices, iteration_cost
from course_lib.optimizers import Bucket, ByUnit, Layout, fill_buckets
from course_lib.optimizers.layouts.parameters import Parameters
from course_lib.optimizers.layouts.pieces import Slice
from course_lib.optimizers.layouts.sharded import (
    LEAST_BYTES,
    default_bucket_bytes,
    even_chunks,
)

Owned = list[tuple[int, Slice]]  # pieces, each after its owner


class Matrix(Slice):
    """The whole of a parameter that may take Muon. Any other slice takes AdamW."""


@dataclass(frozen=True)
class Matrices(Layout):
    """Who owns what does not depend on the buckets, so they change no bit."""

    least_bytes: int = LEAST_BYTES  # of a bucket

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        params = replica.params
        loads = [
            sum(iteration_cost(piece.shape) for piece in own) for own in matrices_by_rank(replica)
        ]
        pieces = _matrices(replica, params, sorted(indices), loads)
        pieces += _slices(params, indices, pieces, replica.world_size)
        model_bytes = sum(params[index].nbytes for index in replica.trainable)
        limit = default_bucket_bytes(model_bytes, self.least_bytes)
        return _buckets(fill_buckets(params, limit, indices), pieces, replica.world_size)


@dataclass(frozen=True)
class MatricesByUnit(ByUnit):
    """`Matrices` at stage 3. A matrix rests whole on its owner, so stepping it needs no message."""

    def buckets_by_unit(
        self, replica: Parameters, params: Sequence[Tensor], units: Sequence[Sequence[int]]
    ) -> list[list[Bucket]]:
        # In the optimizer's order, so that the owners are those of stage 2.
        places = sorted(chain(*units), key=lambda n: replica.index_of.get(params[n], n))
        matrices, N = (
            _matrices(replica, params, places, [0] * replica.world_size),
            replica.world_size,
        )
        return [
            _buckets(
                fill_buckets(params, math.inf, own), matrices + _slices(params, own, matrices, N), N
            )
            for own in units
        ]

    def whole_buckets(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        return Matrices().buckets_for(replica, indices)


def matrices_by_rank(replica: Parameters) -> list[list[Matrix]]:
    return [
        [piece for b in replica.buckets for piece in b.chunks[rank] if isinstance(piece, Matrix)]
        for rank in range(replica.world_size)
    ]


def _matrices(
    replica: Parameters, params: Sequence[Tensor], indices: Sequence[int], loads: Sequence[int]
) -> Owned:
    """Those of these parameters that may take Muon, given out by the cost of their iterations."""
    hidden = possible_matrices(replica.model)

    def may_take_muon(p: Tensor) -> bool:
        index = replica.index_of.get(p)
        asked = None if index is None else replica.groups[replica.group_of[index]]["muon"]
        return p in hidden if asked is None else asked

    chosen = [i for i in indices if may_take_muon(params[i]) and params[i].numel()]
    owners = assign_matrices([params[i].shape for i in chosen], replica.world_size, loads)
    return [(owner, Matrix.of(i, params[i])) for i, owner in zip(chosen, owners, strict=True)]


def _slices(params: Sequence[Tensor], indices: Sequence[int], matrices: Owned, N: int) -> Owned:
    """The rest of these parameters, cut evenly."""
    whole = {matrix.parameter for _, matrix in matrices}
    chunks = even_chunks(params, [index for index in indices if index not in whole], N)
    return [(owner, piece) for owner, chunk in enumerate(chunks) for piece in chunk]


def _buckets(filled: Sequence[Sequence[int]], pieces: Owned, N: int) -> list[Bucket]:
    of_parameter: dict[int, Owned] = {}
    for owner, piece in pieces:
        of_parameter.setdefault(piece.parameter, []).append((owner, piece))
    buckets = []
    for indices in filled:
        chunks: list[list[Slice]] = [[] for _ in range(N)]
        for owner, piece in (pair for index in indices for pair in of_parameter.get(index, ())):
            chunks[owner].append(piece)
        buckets.append(Bucket(indices, chunks))
    return buckets
