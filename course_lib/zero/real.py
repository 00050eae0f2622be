"""ZeRO as an optimizer, on one real rank. `simulated.py` has the same steps."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from course_lib.collectives import background
from course_lib.collectives.background import Operation
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.overlap import BucketedOptimizer
from course_lib.zero.layout import Partition
from course_lib.zero.plain import zero2_step
from course_lib.zero.shard import Shard

__all__ = ["Zero", "zero2_step"]


class Zero(BucketedOptimizer[Shard]):
    """Trains like `optimizer_class` on all ranks' batches, with 1/N of its state on each rank.

    Args:
        stage: 1 keeps this rank's own whole gradient in `.grad`, and reduces it in `step()`.
            2 reduces it during backward, and keeps only a shard: `.grad` is None.
        partition: "flat" cuts every bucket evenly, through tensors, and needs an optimizer that
            works element by element. "tensor" deals out whole tensors.
        bucket_bytes: gradients are sent once this many are ready. 0 sends each tensor alone. None
            means a sixteenth of the gradient, from 64 KiB to 25 MiB.
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here. The rest go to `optimizer_class`.

    No `.grad` ever holds the mean, so clip with this optimizer's own `clip_grad_norm_`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[Optimizer],
        stage: int = 2,
        partition: Partition = "flat",
        *,
        bucket_bytes: float | None = None,
        **keywords: Any,
    ) -> None:
        keywords |= {"stage": stage, "partition": partition, "bucket_bytes": bucket_bytes}
        super().__init__(model, Shard, optimizer_class=optimizer_class, **keywords)

    def _reduce_bucket(self, bucket: Bucket) -> Operation[None]:
        shard, via = self._replica, self._via

        # 1. Sum the bucket, a chunk on each owner.
        g = shard.gradients_to_send(bucket)
        total = yield from background.reduce_scatter(g, bucket.sizes, **via)

        # 2. Divide that chunk by N, and keep it.
        shard.keep(bucket, total)

    def _update(self) -> None:
        shard, via = self._replica, self._via

        # 3. Step the weights that this rank owns.
        w = shard.flat_weights()
        shard.update_own(w)

        # 4. Collect the others' new weights.
        gathers = (background.all_gather_(b.of(w), b.sizes, **via) for b in shard.buckets)
        background.finish(gathers)
        shard.store(w)

    def _norms(self, norm_type: float) -> list[Tensor]:
        return self._norms_of_shards(norm_type)
