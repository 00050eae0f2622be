"""Data parallelism as an optimizer, on one real rank. Its exchange is `Mean`."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from course_lib.compression import Compressor
from course_lib.data_parallel.parts import parts_for
from course_lib.optimizers import RealOptimizer


class DataParallelOptimizer(RealOptimizer):
    """Averages the gradients during backward, and then steps `optimizer_class` on every rank.

    After `loss.backward()`, each `.grad` is the mean over ranks.

    Args:
        bucket_bytes: gradients are sent once this many are ready. 0 sends each tensor alone, and
            None means 25 MiB.
        compress: a `Compressor`, such as `PowerSGD()`. `.grad` is then the decoded mean, and a
            bucket is by default a quarter of the gradient, from 1 MiB to 25 MiB.
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here. The rest go to `optimizer_class`.
    """

    parts = staticmethod(parts_for)

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[Optimizer],
        *,
        bucket_bytes: float | None = None,
        compress: Compressor | None = None,
        **keywords: Any,
    ) -> None:
        rule, exchange, layout, keywords = self.parts(
            optimizer_class, bucket_bytes, compress, **keywords
        )
        super().__init__(model, rule, exchange, layout, **keywords)
