"""What a layout must do: decide which rank owns which piece of which parameter.

A layout depends only on the parameters' shapes, so every rank works out the same one alone. It
comes as a list of buckets, each of which travels in one collective.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from course_lib.optimizers.layouts.buckets import LARGE_BYTES, fill_buckets, part_of
from course_lib.optimizers.layouts.parameters import Parameters, Slices
from course_lib.optimizers.layouts.pieces import Bucket, Slice


class Layout:
    """Assigns parameters to buckets and ranks. Its attributes are its settings."""

    sharded: ClassVar[bool] = True  # each element has one owner, and is not owned by every rank
    copies: ClassVar[bool] = False  # `Piece.take` makes a copy, and not a view

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        """The buckets for these parameters, which come in the order that their gradients do.

        It is called again for any that are added or unfrozen later. The earlier ones stay where
        they are, so that no state has to move.
        """
        raise NotImplementedError

    def cut_weights(self, replica: Parameters) -> Slices | None:
        """This rank's slices, if it is not to keep the weights whole. It is called once, first."""
        return None


@dataclass(frozen=True)
class Replicated(Layout):
    """Every rank owns everything. A bucket closes at `bucket_bytes`, by default 25 MiB."""

    sharded = False
    bucket_bytes: float | None = None

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        limit = LARGE_BYTES if self.bucket_bytes is None else self.bucket_bytes
        return [
            Bucket(own, [[Slice.of(i, replica.params[i]) for i in own]] * replica.world_size)
            for own in fill_buckets(replica.params, limit, indices)
        ]


@dataclass(frozen=True)
class FewBuckets(Replicated):
    """By default a bucket is a quarter of the gradient, from 1 MiB to 25 MiB.

    Compression and AdaCons work bucket by bucket, and all but the last can travel during backward.
    More buckets would overlap a little better, but each has a cost, and they would save no memory.
    """

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        quarter = part_of(sum(replica.params[index].nbytes for index in replica.trainable), 4)
        limit = quarter if self.bucket_bytes is None else self.bucket_bytes
        return Replicated(limit).buckets_for(replica, indices)
