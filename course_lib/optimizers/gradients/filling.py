"""Follow one rank's buckets as backward fills them.

They leave in one fixed order, and not as they happen to fill. Otherwise ranks whose graphs differ
would pair one bucket with another. At stage 3 the ranks are known to run the same units in the same
order, so there a unit's buckets go when backward leaves it, whether or not they are full.
"""

from collections import deque
from collections.abc import Container, Sequence

from torch import Tensor

from course_lib.optimizers.exchanges.exchange import Gradients
from course_lib.optimizers.gradients.rank import RankGradients
from course_lib.optimizers.layouts.pieces import Bucket


class Filling:
    """A bucket goes from `waiting` to `ready`, where it stays until it is sent."""

    def __init__(self, gradients: RankGradients, buckets: Sequence[Bucket]) -> None:
        self._gradients, self._arrived = gradients, set[int]()
        self.waiting = deque(buckets)
        self.ready: deque[tuple[Bucket, Gradients]] = deque()

    def arrive(self, index: int) -> None:
        self._arrived.add(index)
        by_unit = self._gradients.replica.shards is not None
        while not by_unit and self.waiting and self._is_full(self.waiting[0]):
            self.give_up(self.waiting[0])

    def leave_unit(self, params: Container[Tensor]) -> None:
        ours = self._gradients.replica.params
        for bucket in [bucket for bucket in self.waiting if ours[bucket.indices[0]] in params]:
            self.give_up(bucket)

    def give_up(self, bucket: Bucket) -> None:
        self.waiting.remove(bucket)
        self.ready.append((bucket, self._gradients.give_up(bucket, in_backward=True)))

    def take_back(self) -> None:
        while self.ready:
            self._gradients.take_back(dict(self.ready.pop()[1]))

    def _is_full(self, bucket: Bucket) -> bool:
        # The last parameter's gradient usually comes last, so one look at it is usually enough.
        return bucket.indices[-1] in self._arrived and self._arrived.issuperset(bucket.indices)
