"""What both twins offer their caller, beyond what every optimizer does."""

import torch
from torch import Tensor

from course_lib.adacons.alphas import Alphas
from course_lib.adacons.voter import Voter
from course_lib.optimizers.base import BaseOptimizer
from course_lib.optimizers.checkpoint import PLAIN

__all__: list[str] = []


class Aggregating(BaseOptimizer[Voter]):
    _algorithm = "AdaCons"
    _also_reads = (PLAIN,)

    def aggregate(self) -> None:
        """Replace `.grad` by the aggregate, unless it is that already. Every rank must call it."""
        self._check_open()
        if self._reduced and self._stamps[0].changed():  # by hand, which no hook sees
            self._forget_reduction()
        with torch.no_grad(), self._computing():
            self._reduce_once()

    @property
    def stages(self) -> Alphas | None:
        """Every stage of the latest alphas. They are the same on all ranks."""
        return self._replicas[0].stages

    @property
    def alphas(self) -> Tensor | None:
        """The latest alphas, by rank, in float64 on the CPU."""
        return self.stages.normalized if self.stages else None

    def _update(self) -> None:
        for voter in self._replicas:
            voter.update()
