"""ZeRO as an optimizer, for all ranks in one process."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from course_lib.optimizers import SimulatedOptimizer
from course_lib.optimizers.layouts.sharded import Partition
from course_lib.zero.parts import parts_for


class SimulatedZero(SimulatedOptimizer):
    """`Zero` over `replicas`, a list with a model for each rank."""

    parts = staticmethod(parts_for)

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: type[Optimizer],
        stage: int = 2,
        partition: Partition = "flat",
        *,
        bucket_bytes: float | None = None,
        overlap: bool = False,
        units: Iterable[Any] | None = None,
        prefetch: int = 1,
        initialize: Callable[[nn.Module], Any] | None = None,
        device: torch.device | str | None = None,
        ranks_per_node: int | None = None,
        **keywords: Any,
    ) -> None:
        rule, exchange, layout, keywords = self.parts(
            optimizer_class,
            stage,
            partition,
            bucket_bytes,
            overlap,
            units,
            prefetch,
            initialize,
            device,
            ranks_per_node,
            **keywords,
        )
        super().__init__(replicas, rule, exchange, layout, **keywords)
