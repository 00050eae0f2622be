"""ZeRO as an optimizer, for all ranks in one process."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from course_lib.optimizers import SimulatedOptimizer
from course_lib.optimizers.layouts.sharded import Partition
from course_lib.zero.layout import exchange_for, layout_for

__all__ = ["SimulatedZero"]


class SimulatedZero(SimulatedOptimizer):
    """`Zero` over `replicas`, a list with a model for each rank."""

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
        layout = layout_for(stage, partition, bucket_bytes, units, initialize, device)
        exchange = exchange_for(stage, overlap, prefetch, ranks_per_node)
        super().__init__(replicas, optimizer_class, exchange, layout, **keywords)
