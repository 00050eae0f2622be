"""AdaCons for all ranks, in one process. `real.py` has the same steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from course_lib.adacons.alphas import Unsort
from course_lib.adacons.common import Aggregating
from course_lib.adacons.voter import Exchange, Parts, Voter
from course_lib.collectives import simulated
from course_lib.collectives.chunks import fill, rows_by_part
from course_lib.optimizers.simulated import SimulatedOptimizer

__all__ = ["SimulatedAdaCons"]


class SimulatedAdaCons(Aggregating, SimulatedOptimizer[Voter]):
    """`AdaCons` over `replicas`, a list with a model for each rank."""

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        optimizer_class: type[Optimizer],
        alpha_momentum: float = 0.99,
        unsort: Unsort = "published",
        exchange: Exchange | None = None,
        **keywords: Any,
    ) -> None:
        keywords |= {"alpha_momentum": alpha_momentum, "unsort": unsort, "exchange": exchange}
        super().__init__(replicas, Voter, optimizer_class=optimizer_class, **keywords)

    def _reduce(self) -> None:
        voters = self._replicas
        # Copies, in case a caller has given two replicas one tensor as their gradient.
        g = [[[v.clone() for v in o.read_gradients(b)] for b in o.buckets] for o in voters]
        if used := self._take_census()[0]:
            exchange = self._one_pass if voters[0].exchange == "one_pass" else self._two_pass
            exchange(g)
            for voter, aggregate in zip(voters, g, strict=True):
                voter.replace_gradients(aggregate, used)

    def _two_pass(self, g: Sequence[Parts]) -> None:
        voters, ranks = self._replicas, range(self.world_size)
        buckets = range(len(g[0]))

        # 1. Sum the gradients.
        totals = [simulated.all_reduce(voters[0].as_terms(_flat(g, i))) for i in buckets]

        # 2. Tell everyone this rank's raw coefficient.
        raw = [voters[r].own_coefficient(g[r], [t[r] for t in totals]) for r in ranks]
        raw = simulated.all_gather(raw)

        # 3. Weigh this rank's gradient, and sum again.
        for r in ranks:
            voters[r].weigh_own(g[r], raw[r])
        for i in buckets:
            _fill(g, i, simulated.all_reduce(_flat(g, i)))

    def _one_pass(self, g: Sequence[Parts]) -> None:
        voters, N = self._replicas, self.world_size
        pairs = [(i, b.sizes) for i, b in enumerate(voters[0].buckets)]

        # 1. Get this rank's shard of every gradient.
        got = [simulated.all_to_all(_flat(g, i), sizes) for i, sizes in pairs]
        own = [voters[r].own_parts(g[r]) for r in range(N)]
        rows = [[rows_by_part(got[i][r], own[r][i], N) for i, _ in pairs] for r in range(N)]

        # 2. Complete the 2N dot products and squared norms.
        sums = [voters[r].shard_products(rows[r]) for r in range(N)]
        sums = simulated.all_reduce(sums)

        # 3. Weigh this rank's shard.
        for r in range(N):
            voters[r].weigh_shard(g[r], rows[r], sums[r])

        # 4. Collect the rest of the aggregate.
        for i, sizes in pairs:
            shards = [v.split(sizes)[r] for r, v in enumerate(_flat(g, i))]
            _fill(g, i, simulated.all_gather(shards, sizes))


def _flat(g: Sequence[Parts], bucket: int) -> list[Tensor]:
    return [torch.cat(list(own[bucket])) for own in g]


def _fill(g: Sequence[Parts], bucket: int, vectors: Sequence[Tensor]) -> None:
    for own, vector in zip(g, vectors, strict=True):
        fill(own[bucket], vector)
