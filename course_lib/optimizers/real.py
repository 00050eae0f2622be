"""What every real optimizer communicates. `simulated.py` has the same methods."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from course_lib.collectives import Flavour, real
from course_lib.collectives.backend import (
    choose_flavour,
    gather_objects,
    rank_and_world_size,
    takes_cpu_tensors,
)
from course_lib.collectives.real import Options
from course_lib.optimizers import census, packing
from course_lib.optimizers.agreement import check_agree, describe
from course_lib.optimizers.base import BaseOptimizer, R
from course_lib.optimizers.ddp_guard import DdpGuard
from course_lib.optimizers.replica import Seat

__all__: list[str] = []


class RealOptimizer(BaseOptimizer[R]):
    """One rank's optimizer. `build(seat, **keywords)` makes its replica."""

    def __init__(
        self,
        model: nn.Module,
        build: Callable[..., R],
        /,
        *,
        params: Iterable[Any] | None = None,
        collectives: Flavour | None = None,
        broadcast_buffers: bool = True,
        process_group: ProcessGroup | None = None,
        **keywords: Any,
    ) -> None:
        self.rank, world_size = rank_and_world_size(process_group)
        self._via = Options(process_group=process_group, collectives=collectives)
        # A rank that cannot start still answers the others, or they would wait for it for ever.
        try:
            self._replica = build(Seat(model, params, self.rank, world_size), **keywords)
            flavour = choose_flavour(collectives, self._replica.device)
            facts = {**describe(self._replica, broadcast_buffers), "collectives": flavour}
        except Exception as error:
            gather_objects(f"{type(error).__name__}: {error}", process_group)
            raise
        answers = gather_objects(facts, process_group)
        for rank, answer in enumerate(answers):
            if isinstance(answer, str):
                raise ValueError(f"Rank {rank} could not build its optimizer. {answer}")
        check_agree(answers, "The models or the settings differ among ranks")
        super().__init__([self._replica], broadcast_buffers)
        self._hooks.append(DdpGuard(self._replica, process_group))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Scale the gradient down to a norm of `max_norm`, and return the norm that it had."""
        return self._clip(max_norm, norm_type)[0]

    def full_gradient(self, p: Tensor) -> Tensor:
        """A copy of p's gradient, whole and averaged over the ranks. Every rank must call it."""
        return real.all_reduce(self._replica.share_of_mean(p), **self._via).to(p.dtype)

    def memory(self) -> dict[str, int]:
        """The bytes of storage that this rank holds: "parameters", "gradients" and "state"."""
        return self._replica.memory()

    def local_state(self) -> dict[str, Any]:
        """A copy of the state that this rank holds, for inspection. It sends nothing."""
        return self._replica.local_state()

    def _take_census(self, late: bool = False) -> tuple[set[int], bool]:
        entry = self._replica.census_entry(late)
        if not takes_cpu_tensors(self._via["process_group"]):  # then reading it waits for the GPU
            entry = entry.to(self._replica.device, non_blocking=True)
        return census.read(real.all_gather(entry, **self._via), self._replica.names)

    def _norms_of_shards(self, norm_type: float) -> list[Tensor]:
        norms = real.all_gather(self._replica.norm(norm_type), **self._via)
        return [torch.linalg.vector_norm(norms, norm_type)]

    def _copy_from_rank_0(self, tensors_of: Callable[[R], Iterable[Tensor]]) -> None:
        for tensors in packing.batches(tensors_of(self._replica)):
            packed = real.broadcast(packing.pack(tensors, self._replica.device), **self._via)
            if self.rank:
                packing.unpack(packed, tensors)

    def _gather(self, values: list[Any], recipient_rank: int | None) -> list[Any]:
        return gather_objects(values[0], self._via["process_group"], recipient_rank)
