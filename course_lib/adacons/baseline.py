"""The baseline that AdaCons must beat: it normalizes the gradients too, but has no alphas."""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.adacons.alphas import EPS, precise
from course_lib.collectives import RealGroup, SimulatedGroup, real, simulated
from course_lib.collectives.flat import copy_into, flatten
from course_lib.optimizers import Exchange, Replica


class MeanOfNormalized(Exchange):
    """Use it as `RealOptimizer(model, torch.optim.SGD, MeanOfNormalized(), lr=0.1)`."""

    def reduce(self, replica: Replica, group: RealGroup) -> None:
        total = real.all_reduce(_unit_gradient(replica), process_group=group)
        copy_into(list(replica.gradients().values()), total / group.world_size)

    def simulated_reduce(self, replicas: Sequence[Replica], group: SimulatedGroup) -> None:
        totals = simulated.all_reduce(list(map(_unit_gradient, replicas)), process_group=group)
        for replica, total in zip(replicas, totals, strict=True):
            copy_into(list(replica.gradients().values()), total / group.world_size)


def _unit_gradient(replica: Replica) -> Tensor:
    g = flatten(list(replica.gradients().values()))
    g = g.to(precise(g))
    return g / (torch.linalg.vector_norm(g) + EPS)
