"""The course's five methods, each with settings that suit the character transformer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from course_lib.adacons import AdaCons, SimulatedAdaCons
from course_lib.data_parallel import DataParallelOptimizer, SimulatedDataParallelOptimizer
from course_lib.local_sgd import LocalSGD, QuadraticRule, SimulatedLocalSGD
from course_lib.shampoo import Shampoo, SimulatedShampoo
from course_lib.zero import SimulatedZero, Zero

__all__ = ["METHODS", "SHAMPOO_TOLERANCE", "Method"]

WARM_UP = 10
# An inverse root magnifies rounding in the smallest eigenvalues by up to 1e8, even in float64.
SHAMPOO_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Method:
    """Two twins, their keywords, and the learning rate's peak."""

    label: str
    twins: tuple[Any, Any]  # simulated, real
    peak: float
    keywords: dict[str, Any] = field(default_factory=dict)
    tolerance: float | None = None  # between the twins in float64, where bits cannot be demanded

    def simulated(self, total_steps: int | None = None) -> Callable[..., Any]:
        """For `train_simulated`. A quadratic rule ends its last round at `total_steps`."""
        return partial(self.twins[0], **self._keywords(total_steps))

    def real(self, total_steps: int | None = None) -> Callable[..., Any]:
        """For `train_real`."""
        return partial(self.twins[1], **self._keywords(total_steps))

    def at(self, peak: float) -> "Method":
        return replace(self, peak=peak)

    def _keywords(self, total_steps: int | None) -> dict[str, Any]:
        if self.twins[1] is not LocalSGD:
            return self.keywords
        rule = QuadraticRule(2 * self.peak, total_steps or 10**9, 4, WARM_UP, warmup_h=2)
        return {"schedule": rule, **self.keywords}


_ADAMW = {"optimizer_class": torch.optim.AdamW}

# The peaks are those that the `capstone_race` benchmark finds.
METHODS = {
    "data_parallel": Method(
        "data parallel", (SimulatedDataParallelOptimizer, DataParallelOptimizer), 0.01, _ADAMW
    ),
    "zero": Method("ZeRO-2", (SimulatedZero, Zero), 0.01, _ADAMW),
    "shampoo": Method(
        "Shampoo",
        (SimulatedShampoo, Shampoo),
        0.02,
        {"block_size": 64, "precondition_frequency": 10, "weight_decay": 0.01},
        SHAMPOO_TOLERANCE,
    ),
    "local_sgd": Method("local SGD", (SimulatedLocalSGD, LocalSGD), 0.01, _ADAMW),
    "adacons": Method("AdaCons", (SimulatedAdaCons, AdaCons), 0.01, _ADAMW),
}
