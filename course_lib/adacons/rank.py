"""What an AdaCons rank keeps, and does alone: its sums of products, and the alphas.

The gradient, `g`, is listed by bucket, and becomes the aggregate in place.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from course_lib.adacons.alphas import Alphas, Unsort, compute_alphas, per_length, precise, products
from course_lib.adacons.ddp import FirstPass
from course_lib.collectives.background import cut_evenly
from course_lib.optimizers import Bucket, ExchangeState, Replica
from course_lib.optimizers.exchanges.replica import headroom
from course_lib.optimizers.guards.model import refuse_complex
from course_lib.optimizers.saved import snapshot

Parts = Sequence[Sequence[Tensor]]  # for each bucket, a vector for each parameter


class AdaConsRank(ExchangeState):
    def __init__(self, replica: Replica, momentum: float, unsort: Unsort) -> None:
        self.replica, self.momentum, self.unsort = replica, momentum, unsort
        self.smoothed: Tensor | None = None
        self.stages: Alphas | None = None
        self.first_pass: FirstPass | None = None  # under DDP
        self.arrived: dict[Bucket, list[Tensor]] = {}  # from the one pass's all-to-all
        self.warned = False

    def read_gradients(self) -> list[list[Tensor]]:
        buckets = self.replica.buckets
        return [list(self.replica.read_gradients(b.indices).values()) for b in buckets]

    def as_terms(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The first pass's sum travels back in the gradients' own dtype, so it must fit there."""
        scale = self.term_scale(parts[0].dtype)
        return [part if scale == 1 else part / scale for part in parts]

    def term_scale(self, dtype: torch.dtype) -> int:
        return headroom(self.replica.world_size) if dtype == torch.float16 else 1

    def sum_dtype(self, parts: Sequence[Tensor]) -> torch.dtype:
        return self.replica.sum_dtype(parts[0].dtype)

    # One pass: this rank has its shard of every rank's gradient, as matrices with N rows.

    def take_rows(self) -> list[list[Tensor]]:
        arrived, self.arrived = self.arrived, {}
        return [arrived[bucket] for bucket in self.replica.buckets]

    def own_terms(self, g: Parts) -> list[list[Tensor]]:
        """For each bucket, views of what lies in this rank's shard."""
        return [cut_evenly(parts, self.replica.world_size)[self.replica.rank] for parts in g]

    def shard_products(self, rows: Parts) -> Tensor:
        device = self.replica.device
        sums = torch.zeros(2, self.replica.world_size, dtype=torch.float64, device=device)
        for matrix in chain(*rows):
            sums += products(matrix).to(device)
        return sums

    def weigh_shard(self, g: Parts, rows: Parts, sums: Tensor) -> None:
        """Put the aggregate into this rank's shard of `g`, from the sum of all `shard_products`."""
        dots, squares = sums.cpu()
        alphas = self._alphas(per_length(dots, squares))
        weights = per_length(alphas, squares).to(self.replica.device)
        for part, matrix in zip(chain(*self.own_terms(g)), chain(*rows), strict=True):
            columns, by = matrix.to(precise(matrix)).T, weights.to(matrix.device, precise(matrix))
            if part.dtype == by.dtype:
                torch.mv(columns, by, out=part)
            else:
                part.copy_(columns @ by)

    # Two passes: this rank has its own whole gradient, and the sum of all.

    def own_coefficient(self, g: Parts, totals: Sequence[Tensor]) -> Tensor:
        """`totals` are the sums over ranks of `as_terms(g)`."""
        dots, squares, device = [], [], self.replica.device
        for parts, whole in zip(g, totals, strict=True):
            scale, dtype = self.term_scale(whole.dtype), precise(whole)
            for part, total in zip(parts, whole.split([len(p) for p in parts]), strict=True):
                own = part.to(dtype)
                dots.append((own @ total.to(dtype)).to(device).double() * scale)
                squares.append((own @ own).to(device).double())
        self._square = torch.stack(squares).sum()
        return per_length(torch.stack(dots).sum() / self.replica.world_size, self._square)

    def weigh_own(self, g: Parts, raw: Tensor) -> None:
        """Turn `g` into this rank's term of the aggregate, from all ranks' `own_coefficient`."""
        weight = per_length(self._alphas(raw.cpu())[self.replica.rank], self._square.cpu())
        for part in chain(*g):
            part.mul_(weight)

    def replace_gradients(self, aggregate: Parts) -> None:
        """A parameter that no rank used has no `.grad`, and gets none."""
        for bucket, parts in zip(self.replica.buckets, aggregate, strict=True):
            for index, values in zip(bucket.indices, parts, strict=True):
                if self.replica.params[index].grad is not None:
                    self.replica.set_gradient(index, values)
        if self.stages and self.stages.fell_back and not self.warned:
            self.warned = True
            warnings.warn(
                "The alphas add up to almost nothing, since the gradients are zero or cancel out. "
                "AdaCons uses equal weights on such steps, and will not warn again.",
                RuntimeWarning,
                stacklevel=2,
            )

    def check_group(self, group: Mapping[str, Any]) -> None:
        refuse_complex("AdaCons", self.replica.model, group)

    def tensors(self) -> Iterable[Tensor]:
        return () if self.smoothed is None else (self.smoothed,)

    def own_parts(self) -> dict[str, Any]:
        return {"smoothed_alphas": self.smoothed}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        smoothed, N = saved.get("smoothed_alphas"), self.replica.world_size
        if smoothed is not None and len(smoothed) != N:
            warnings.warn(
                f"The checkpoint's smoothed alphas are for {len(smoothed)} ranks, so on {N} they "
                "start again.",
                stacklevel=2,
            )
            smoothed = None

        def complete() -> None:
            self.smoothed, self.stages = snapshot(smoothed), None

        return complete

    def _alphas(self, raw: Tensor) -> Tensor:
        self.stages = compute_alphas(raw, self.smoothed, self.momentum, self.unsort)
        if raw.isfinite().all():  # a caller may skip a bad step, and must then be rid of it
            self.smoothed = self.stages.smoothed.clone()
        return self.stages.normalized
