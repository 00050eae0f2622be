"""AdaCons as an optimizer, for all ranks in one process."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from course_lib.adacons.alphas import Unsort
from course_lib.adacons.common import Aggregating
from course_lib.adacons.parts import Passes, parts_for
from course_lib.optimizers import SimulatedOptimizer


class SimulatedAdaCons(Aggregating, SimulatedOptimizer):
    """`AdaCons` over `replicas`, a list with a model for each rank."""

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: type[Optimizer],
        alpha_momentum: float = 0.99,
        unsort: Unsort = "inverse",
        exchange: Passes | None = None,
        *,
        bucket_bytes: float | None = None,
        overlap: bool = False,
        **keywords: Any,
    ) -> None:
        passes = exchange or "one_pass"
        consensus, layout = parts_for(alpha_momentum, unsort, passes, bucket_bytes, overlap)
        super().__init__(replicas, optimizer_class, consensus, layout, **keywords)
