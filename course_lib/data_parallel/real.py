"""Data parallelism on one real rank. `simulated.py` has the same steps."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from course_lib.collectives import background
from course_lib.collectives.background import Operation
from course_lib.data_parallel.replica import WholeReplica
from course_lib.optimizers.averaging import to_mean_
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.overlap import BucketedOptimizer

__all__ = ["DataParallelOptimizer"]


class DataParallelOptimizer(BucketedOptimizer[WholeReplica]):
    """Averages the gradients during backward, and then steps `optimizer_class` on every rank.

    After `loss.backward()`, each `.grad` is the mean over ranks.

    Args:
        bucket_bytes: gradients are sent once this many are ready. 0 sends each tensor alone, and
            None means 25 MiB.
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here. The rest go to `optimizer_class`.
    """

    _buckets_in_flight = 4

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[Optimizer],
        *,
        bucket_bytes: float | None = None,
        **keywords: Any,
    ) -> None:
        keywords |= {"optimizer_class": optimizer_class, "bucket_bytes": bucket_bytes}
        super().__init__(model, WholeReplica, **keywords)

    def _reduce_bucket(self, bucket: Bucket) -> Operation[None]:
        replica, N = self._replica, self.world_size

        # Start the sum. Backward goes on at `yield from`.
        g = replica.take_gradients(bucket)
        total = yield from background.all_reduce(g, **self._via)

        # The mean becomes `.grad`.
        replica.give_gradients(bucket, to_mean_(total, N))

    def _update(self) -> None:
        self._replica.update()
