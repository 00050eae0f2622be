"""Local SGD as an optimizer, for all ranks in one process."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from course_lib.compression import Compressor
from course_lib.local_sgd.global_weights import Outer
from course_lib.local_sgd.parts import parts_for
from course_lib.local_sgd.rounds import Rounds
from course_lib.local_sgd.schedule import Schedule
from course_lib.optimizers import SimulatedOptimizer


class SimulatedLocalSGD(Rounds, SimulatedOptimizer):
    """`LocalSGD` over `replicas`, a list with a model for each rank."""

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: Callable[..., Optimizer],
        schedule: Schedule = 4,
        average_state: Iterable[str] = (),
        outer: Outer | None = None,
        start_step: int = 0,
        *,
        compress: Compressor | None = None,
        fragments: int | Sequence[Any] = 1,
        delay: int = 0,
        keep_local: float = 0.0,
        ranks_per_node: int | None = None,
        **keywords: Any,
    ) -> None:
        first = (
            replicas[0]
            if isinstance(replicas, list | tuple | nn.ModuleList) and len(replicas)
            else None
        )
        rule, exchange, layout, keywords = parts_for(
            first,
            optimizer_class,
            schedule,
            average_state,
            outer,
            start_step,
            compress,
            fragments,
            delay,
            keep_local,
            ranks_per_node,
            **keywords,
        )
        super().__init__(replicas, rule, exchange, layout, **keywords)
