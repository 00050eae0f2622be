"""Data parallelism for all ranks, in one process. `real.py` has the same steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from course_lib.collectives import simulated
from course_lib.data_parallel.replica import WholeReplica
from course_lib.optimizers.averaging import to_mean_
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.simulated import SimulatedOptimizer

__all__ = ["SimulatedDataParallelOptimizer"]


class SimulatedDataParallelOptimizer(SimulatedOptimizer[WholeReplica]):
    """`DataParallelOptimizer` over `replicas`, a list with a model for each rank."""

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: type[Optimizer],
        *,
        bucket_bytes: float | None = None,
        **keywords: Any,
    ) -> None:
        keywords |= {"optimizer_class": optimizer_class, "bucket_bytes": bucket_bytes}
        super().__init__(replicas, WholeReplica, **keywords)

    def _reduce_bucket(self, bucket: Bucket) -> None:
        replicas, N = self._replicas, self.world_size

        # Sum the bucket over the ranks.
        g = [torch.cat(replica.take_gradients(bucket)) for replica in replicas]
        total = simulated.all_reduce(g)

        # The mean becomes `.grad`.
        for r in range(N):
            replicas[r].give_gradients(bucket, to_mean_(total[r], N))

    def _update(self) -> None:
        for replica in self._replicas:
            replica.update()
