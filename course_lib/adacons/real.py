"""AdaCons on one real rank. `simulated.py` has the same steps."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from course_lib.adacons.alphas import Unsort
from course_lib.adacons.common import Aggregating
from course_lib.adacons.ddp import FirstPass
from course_lib.adacons.voter import Exchange, Parts, Voter
from course_lib.collectives import background, real
from course_lib.collectives.background import wait
from course_lib.optimizers.real import RealOptimizer

__all__ = ["AdaCons"]


class AdaCons(Aggregating, RealOptimizer[Voter]):
    """Steps `optimizer_class` on Σ αᵢ·gᵢ/‖gᵢ‖, in place of the mean of the ranks' gradients.

    The aggregate has a norm of about 1 at most, unless ranks conflict, so tune lr afresh.

    Args:
        model: unwrapped, or a `DistributedDataParallel`, whose communication hook it then takes.
        alpha_momentum: for the running average of the sorted alphas.
        unsort: "published" applies the sorting permutation again, as the authors' code does.
            "inverse" gives each rank the value of its own place.
        exchange: "two_pass" sends two all-reduces, and "one_pass" as much as one. None means
            "two_pass" for a DDP model, and otherwise "one_pass".
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here. The rest go to `optimizer_class`.

    `.grad` is this rank's own until `aggregate()`, `clip_grad_norm_()` or `step()`.
    """

    _first_pass: FirstPass | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[Optimizer],
        alpha_momentum: float = 0.99,
        unsort: Unsort = "published",
        exchange: Exchange | None = None,
        **keywords: Any,
    ) -> None:
        keywords |= {"alpha_momentum": alpha_momentum, "unsort": unsort, "exchange": exchange}
        if isinstance(model, DistributedDataParallel) and not keywords.get("process_group"):
            keywords["process_group"] = model.process_group
        super().__init__(model, Voter, optimizer_class=optimizer_class, **keywords)
        if isinstance(model, DistributedDataParallel):
            this, two = weakref.proxy(self), self._replica.exchange == "two_pass"
            self._first_pass = FirstPass(self._replica, self._via, lambda: two and this._syncing)

    def close(self) -> None:
        """Remove the hooks. A DDP model goes back to averaging."""
        super().close()
        self._first_pass = None

    def _reduce(self) -> None:
        voter = self._replica
        g = [voter.read_gradients(bucket) for bucket in voter.buckets]
        if used := self._take_census()[0]:
            exchange = self._one_pass if voter.exchange == "one_pass" else self._two_pass
            exchange(g)
            voter.replace_gradients(g, used)

    def _two_pass(self, g: Parts) -> None:
        voter, via = self._replica, self._via

        # 1. Sum the gradients, unless DDP's hook has.
        totals = self._first_pass.take() if self._first_pass else None
        totals = totals or [wait(background.all_reduce(voter.as_terms(v), **via)) for v in g]

        # 2. Tell everyone this rank's raw coefficient.
        raw = voter.own_coefficient(g, totals)
        raw = real.all_gather(raw, **via)

        # 3. Weigh this rank's gradient, and sum again.
        voter.weigh_own(g, raw)
        for parts in g:
            wait(background.all_reduce_(parts, **via))

    def _one_pass(self, g: Parts) -> None:
        voter, via = self._replica, self._via
        pairs = [(g[i], b.sizes) for i, b in enumerate(voter.buckets)]

        # 1. Get this rank's shard of every gradient.
        rows = [wait(background.all_to_all(*pair, **via)) for pair in pairs]

        # 2. Complete the 2N dot products and squared norms.
        sums = voter.shard_products(rows)
        sums = real.all_reduce(sums, **via)

        # 3. Weigh this rank's shard.
        voter.weigh_shard(g, rows, sums)

        # 4. Collect the rest of the aggregate.
        for parts, sizes in pairs:
            wait(background.all_gather_(parts, sizes, **via))

    def _on_gradient(self, index: int) -> None:
        super()._on_gradient(index)
        if self._first_pass:
            self._first_pass.complete = False

    def _forget_reduction(self) -> None:
        super()._forget_reduction()
        if self._first_pass:
            self._first_pass.totals, self._first_pass.complete = {}, False
