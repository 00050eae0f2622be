"""Data parallelism as an optimizer, for all ranks in one process."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from course_lib.compression import Compressor
from course_lib.data_parallel.parts import parts_for
from course_lib.optimizers import SimulatedOptimizer


class SimulatedDataParallelOptimizer(SimulatedOptimizer):
    """`DataParallelOptimizer` over `replicas`, a list with a model for each rank."""

    parts = staticmethod(parts_for)

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: type[Optimizer],
        *,
        bucket_bytes: float | None = None,
        compress: Compressor | None = None,
        **keywords: Any,
    ) -> None:
        rule, exchange, layout, keywords = self.parts(
            optimizer_class, bucket_bytes, compress, **keywords
        )
        super().__init__(replicas, rule, exchange, layout, **keywords)
