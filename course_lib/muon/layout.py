"""Muon's layout: a hidden matrix has one owner, and everything else is cut evenly, as by ZeRO."""

from collections.abc import Sequence
from dataclasses import dataclass

from course_lib.muon.choice import possible_matrices
from course_lib.muon.matrices import assign_matrices, iteration_cost
from course_lib.optimizers import Bucket, Layout, fill_buckets
from course_lib.optimizers.layouts.parameters import Parameters
from course_lib.optimizers.layouts.pieces import Slice
from course_lib.optimizers.layouts.sharded import (
    LEAST_BYTES_TO_OVERLAP,
    default_bucket_bytes,
    even_chunks,
)


class Matrix(Slice):
    """The whole of a parameter that may take Muon. Any other slice takes AdamW."""


@dataclass(frozen=True)
class Matrices(Layout):
    """Who owns what does not depend on the buckets, so they change no bit."""

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        params, N = replica.params, replica.world_size
        hidden = possible_matrices(replica.model)

        def may_take_muon(index: int) -> bool:
            asked = replica.groups[replica.group_of[index]]["muon"]
            return params[index] in hidden if asked is None else asked

        chosen = [i for i in sorted(indices) if may_take_muon(i) and params[i].numel()]
        loads = [
            sum(iteration_cost(piece.shape) for piece in own) for own in matrices_by_rank(replica)
        ]
        owners = assign_matrices([params[i].shape for i in chosen], N, loads)
        pieces: dict[int, list[tuple[int, Slice]]] = {index: [] for index in indices}
        for index, owner in zip(chosen, owners, strict=True):
            pieces[index].append((owner, Matrix.of(index, params[index])))
        others = [index for index in indices if not pieces[index]]
        for owner, chunk in enumerate(even_chunks(params, others, N)):
            for piece in chunk:
                pieces[piece.parameter].append((owner, piece))

        model_bytes = sum(params[index].nbytes for index in replica.trainable)
        limit, buckets = default_bucket_bytes(model_bytes, LEAST_BYTES_TO_OVERLAP), []
        for own in fill_buckets(params, limit, indices):
            chunks: list[list[Slice]] = [[] for _ in range(N)]
            for owner, piece in (pair for index in own for pair in pieces[index]):
                chunks[owner].append(piece)
            buckets.append(Bucket(own, chunks))
        return buckets


def matrices_by_rank(replica: Parameters) -> list[list[Matrix]]:
    return [
        [piece for b in replica.buckets for piece in b.chunks[rank] if isinstance(piece, Matrix)]
        for rank in range(replica.world_size)
    ]
