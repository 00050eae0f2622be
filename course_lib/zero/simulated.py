"""ZeRO as an optimizer, for all ranks in one process. `real.py` has the same steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from course_lib.collectives import simulated
from course_lib.collectives.chunks import fill
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.simulated import SimulatedOptimizer
from course_lib.zero.layout import Partition
from course_lib.zero.plain import simulated_zero2_step
from course_lib.zero.shard import Shard

__all__ = ["SimulatedZero", "simulated_zero2_step"]


class SimulatedZero(SimulatedOptimizer[Shard]):
    """`Zero` over `replicas`, a list with a model for each rank."""

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: type[Optimizer],
        stage: int = 2,
        partition: Partition = "flat",
        *,
        bucket_bytes: float | None = None,
        **keywords: Any,
    ) -> None:
        keywords |= {"stage": stage, "partition": partition, "bucket_bytes": bucket_bytes}
        super().__init__(replicas, Shard, optimizer_class=optimizer_class, **keywords)

    def _reduce_bucket(self, bucket: Bucket) -> None:
        shards, ranks = self._replicas, range(self.world_size)

        # 1. Sum the bucket, a chunk on each owner.
        g = [torch.cat(shard.gradients_to_send(bucket)) for shard in shards]
        total = simulated.reduce_scatter(g, bucket.sizes)

        # 2. Divide that chunk by N, and keep it.
        for r in ranks:
            shards[r].keep(bucket, total[r].split(shards[r].lengths(bucket)))

    def _update(self) -> None:
        shards, ranks = self._replicas, range(self.world_size)

        # 3. Step the weights that this rank owns.
        w = [shard.flat_weights() for shard in shards]
        for r in ranks:
            shards[r].update_own(w[r])

        # 4. Collect the others' new weights.
        for b in shards[0].buckets:
            own = [torch.cat(b.of(w[r])).split(b.sizes)[r] for r in ranks]
            for r, whole in enumerate(simulated.all_gather(own, b.sizes)):
                fill(b.of(w[r]), whole)
        for r in ranks:
            shards[r].store(w[r])

    def _norms(self, norm_type: float) -> list[Tensor]:
        return self._norms_of_shards(norm_type)
