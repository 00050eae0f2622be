"""AdaCons as an optimizer, on one real rank. Its communication is `exchange.py`."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from course_lib.adacons.alphas import Unsort
from course_lib.adacons.common import Aggregating
from course_lib.adacons.ddp import FirstPass
from course_lib.adacons.parts import Passes, parts_for
from course_lib.optimizers import RealOptimizer


class AdaCons(Aggregating, RealOptimizer):
    """Steps `optimizer_class` on Σ αᵢ·gᵢ/‖gᵢ‖, in place of the mean of the ranks' gradients.

    The aggregate has a norm of about 1 at most, unless ranks conflict, so tune lr afresh.

    Args:
        model: unwrapped, or a `DistributedDataParallel`, whose communication hook it then takes.
        alpha_momentum: for the running average of the sorted alphas.
        unsort: "inverse" gives each rank the value of its own place. "published" applies the
            sorting permutation again, as the authors' code does.
        exchange: "two_pass" sends two all-reduces, and "one_pass" as much as one. None means
            "two_pass" for a DDP model, and otherwise "one_pass".
        bucket_bytes: a bucket closes at this size. For "one_pass", None means a quarter of the
            gradient, from 1 MiB to 25 MiB.
        overlap: send each bucket of the one pass's all-to-all during backward.
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here. The rest go to `optimizer_class`.

    `.grad` is this rank's own until `aggregate()`, `clip_grad_norm_()` or `step()`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[Optimizer],
        alpha_momentum: float = 0.99,
        unsort: Unsort = "inverse",
        exchange: Passes | None = None,
        *,
        bucket_bytes: float | None = None,
        overlap: bool = False,
        **keywords: Any,
    ) -> None:
        is_ddp = isinstance(model, DistributedDataParallel)
        if is_ddp and not keywords.get("process_group"):
            keywords["process_group"] = model.process_group
        passes = exchange or ("two_pass" if is_ddp else "one_pass")
        consensus, layout = parts_for(alpha_momentum, unsort, passes, bucket_bytes, overlap)
        if is_ddp and overlap:
            raise ValueError(
                "overlap=True sends the gradients during backward, while DistributedDataParallel "
                "is rewriting them. Give AdaCons the model without its wrapper."
            )
        super().__init__(model, optimizer_class, consensus, layout, **keywords)
        if is_ddp:
            reducer = weakref.proxy(self._reducer)
            first_pass = FirstPass(
                self._replica, self._group, lambda: passes == "two_pass" and reducer.syncing
            )
            self._replica.state.first_pass = first_pass

    def close(self) -> None:
        """Remove the hooks. A DDP model goes back to averaging."""
        super().close()
        self._replica.state.first_pass = None
