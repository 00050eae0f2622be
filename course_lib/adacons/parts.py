"""From the settings of AdaCons to the exchange and the layout that both twins are built from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from course_lib.adacons.alphas import Unsort
from course_lib.adacons.exchange import OnePass, TwoPasses
from course_lib.optimizers import Bucket, Replicated
from course_lib.optimizers.exchanges.exchange import Exchange
from course_lib.optimizers.layouts.buckets import part_of
from course_lib.optimizers.layouts.parameters import Parameters

Passes = Literal["two_pass", "one_pass"]


def parts_for(
    alpha_momentum: float, unsort: Unsort, passes: Passes, bucket_bytes: float | None, overlap: bool
) -> tuple[Exchange, Replicated]:
    """The exchange and the layout for the settings that `AdaCons` explains."""
    if passes not in ("two_pass", "one_pass"):
        raise ValueError(f'exchange must be "two_pass", "one_pass" or None, not {passes!r}.')
    if not isinstance(overlap, bool):
        raise TypeError(f"overlap must be True or False, not {overlap!r}.")
    if passes == "one_pass":
        return OnePass(alpha_momentum, unsort, overlap), FewBuckets(bucket_bytes)
    if overlap:
        raise ValueError(
            'overlap=True is for exchange="one_pass", on a model that is not wrapped. To overlap '
            "the first of two passes with backward, give AdaCons a DistributedDataParallel model."
        )
    layout = Replicated(math.inf if bucket_bytes is None else bucket_bytes)
    return TwoPasses(alpha_momentum, unsort), layout


@dataclass(frozen=True)
class FewBuckets(Replicated):
    """By default a bucket is a quarter of the gradient, from 1 MiB to 25 MiB.

    Small buckets would save no memory here, since a rank keeps all that arrives until it knows the
    alphas. The buckets decide which rank adds up which elements, so they are the same with and
    without overlap, and that is why overlap changes no bit. More of them would overlap a little
    better, but slow down the step that does not overlap.
    """

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        quarter = part_of(sum(replica.params[index].nbytes for index in replica.trainable), 4)
        limit = quarter if self.bucket_bytes is None else self.bucket_bytes
        return Replicated(limit).buckets_for(replica, indices)
