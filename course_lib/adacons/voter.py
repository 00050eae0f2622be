"""What an AdaCons rank does alone: its sums of products, the alphas, and the inner step.

The gradient, `g`, has a bucket for each dtype, and becomes the aggregate in place.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from course_lib.adacons.alphas import (
    Alphas,
    Unsort,
    check_settings,
    compute_alphas,
    per_length,
    precise,
    products,
)
from course_lib.collectives.chunks import cut_parts
from course_lib.optimizers.averaging import term_scale
from course_lib.optimizers.buckets import Bucket, fill_buckets
from course_lib.optimizers.checkpoint import snapshot
from course_lib.optimizers.inner import InnerReplica
from course_lib.optimizers.replica import Seat

__all__: list[str] = []

Exchange = Literal["two_pass", "one_pass"]
Parts = Sequence[Sequence[Tensor]]  # for each bucket, a vector for each parameter


class Voter(InnerReplica):
    accepts_ddp = True
    needs_own_gradients = True

    def __init__(
        self,
        seat: Seat,
        optimizer_class: type[Optimizer],
        alpha_momentum: float,
        unsort: Unsort,
        exchange: Exchange | None,
        **keywords: Any,
    ) -> None:
        check_settings(alpha_momentum, unsort)
        if exchange not in ("two_pass", "one_pass", None):
            raise ValueError(f'exchange must be "two_pass", "one_pass" or None, not {exchange!r}.')
        ddp = isinstance(seat.model, DistributedDataParallel)
        self.exchange = exchange or ("two_pass" if ddp else "one_pass")
        super().__init__(seat, alpha_momentum=alpha_momentum, unsort=unsort, exchange=self.exchange)
        self.refuse_complex("AdaCons")
        self.momentum, self.unsort = alpha_momentum, unsort
        self.buckets = [
            Bucket.even(indices, self.params, self.world_size)
            for indices in fill_buckets(self.params, torch.inf, self.trainable)
        ]
        self.wrap(optimizer_class, keywords)
        self.smoothed: Tensor | None = None
        self.stages: Alphas | None = None
        self.warned = False

    # One pass: this rank has its shard of every rank's gradient, as matrices with N rows.

    def own_parts(self, g: Parts) -> list[list[Tensor]]:
        """For each bucket, views of what lies in this rank's shard."""
        pairs = zip(g, self.buckets, strict=True)
        return [cut_parts(parts, bucket.sizes)[self.rank] for parts, bucket in pairs]

    def shard_products(self, rows: Parts) -> Tensor:
        sums = torch.zeros(2, self.world_size, dtype=torch.float64, device=self.device)
        for matrix in chain(*rows):
            sums += products(matrix).to(self.device)
        return sums

    def weigh_shard(self, g: Parts, rows: Parts, sums: Tensor) -> None:
        """Put the aggregate into this rank's shard of `g`, from the sum of all `shard_products`."""
        dots, squares = sums.cpu()
        weights = per_length(self._alphas(per_length(dots, squares)), squares).to(self.device)
        for part, matrix in zip(chain(*self.own_parts(g)), chain(*rows), strict=True):
            part.copy_(weights.to(matrix.device, precise(matrix)) @ matrix.to(precise(matrix)))

    # Two passes: this rank has its own whole gradient, and the sum of all.

    def own_coefficient(self, g: Parts, totals: Sequence[Tensor]) -> Tensor:
        """`totals` are the sums over ranks of `as_terms(g)`."""

        def unscaled(total: Tensor) -> Tensor:
            scale = term_scale(total.dtype, self.world_size)
            return total.to(precise(total)) if scale == 1 else total.to(precise(total)) * scale

        pairs = [
            (part.to(precise(part)), unscaled(total))
            for parts, whole in zip(g, totals, strict=True)
            for part, total in zip(parts, whole.split([len(part) for part in parts]), strict=True)
        ]
        dot, self._square = (
            torch.stack([(pair[0] @ pair[side]).to(self.device).double() for pair in pairs]).sum()
            for side in (1, 0)
        )
        return per_length(dot / self.world_size, self._square)

    def weigh_own(self, g: Parts, raw: Tensor) -> None:
        """Turn `g` into this rank's term of the aggregate, from all ranks' `own_coefficient`."""
        weight = per_length(self._alphas(raw.cpu())[self.rank], self._square.cpu())
        for part in chain(*g):
            part.mul_(weight)

    def replace_gradients(self, aggregate: Parts, used: set[int]) -> None:
        self.zero_grad(set_to_none=True)
        for bucket, parts in zip(self.buckets, aggregate, strict=True):
            for index, values in zip(bucket.indices, parts, strict=True):
                self.give_gradient(index, values)
        self.settle(used)
        if self.stages and self.stages.fell_back and not self.warned:
            self.warned = True
            warnings.warn(
                "The alphas add up to almost nothing, since the gradients are zero or cancel out. "
                "AdaCons uses equal weights on such steps, and will not warn again.",
                RuntimeWarning,
                stacklevel=2,
            )

    def held_state(self) -> Iterator[Tensor]:
        yield from super().held_state()
        yield from () if self.smoothed is None else (self.smoothed,)

    def local_state(self) -> dict[str, Any]:
        return super().local_state() | {"smoothed_alphas": snapshot(self.smoothed)}

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        load_inner, smoothed = super().prepare_load(checkpoint), checkpoint.get("smoothed_alphas")
        if smoothed is not None and len(smoothed) != self.world_size:
            warnings.warn(
                f"The checkpoint's smoothed alphas are for {len(smoothed)} ranks, so on "
                f"{self.world_size} they start again.",
                stacklevel=2,
            )
            smoothed = None

        def complete() -> None:
            load_inner()
            self.smoothed, self.stages = snapshot(smoothed), None

        return complete

    def _alphas(self, raw: Tensor) -> Tensor:
        self.stages = compute_alphas(raw, self.smoothed, self.momentum, self.unsort)
        if raw.isfinite().all():  # a caller may skip a bad step, and must then be rid of it
            self.smoothed = self.stages.smoothed.clone()
        return self.stages.normalized
