"""What every simulated optimizer communicates. `real.py` has the same methods."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.collectives import Flavour, simulated
from course_lib.collectives.backend import choose_flavour
from course_lib.optimizers import census, packing
from course_lib.optimizers.agreement import check_agree, describe
from course_lib.optimizers.base import BaseOptimizer, R
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.replica import Seat
from course_lib.threads import one_thread

__all__: list[str] = []


class SimulatedOptimizer(BaseOptimizer[R]):
    """Every rank's optimizer. `build(seat, **keywords)` makes each replica.

    `collectives` and `process_group` are accepted so that both twins take the same keywords. A
    simulation always adds in rank order, and has no use for a group.
    """

    def __init__(
        self,
        replicas: Sequence[nn.Module],
        build: Callable[..., R],
        /,
        *,
        params: Sequence[Iterable[Any]] | None = None,
        collectives: Flavour | None = None,
        broadcast_buffers: bool = True,
        process_group: object = None,
        **keywords: Any,
    ) -> None:
        _check_by_rank("replicas", "model", replicas)
        N = len(replicas)
        if params is not None:
            _check_by_rank("params", "list of parameters or groups", params, N)
        seats = [Seat(replicas[r], params[r] if params else None, r, N) for r in range(N)]
        built = [build(seat, **keywords) for seat in seats]
        choose_flavour(collectives, built[0].device)
        _check_apart([replica.everything().values() for replica in built])
        answers = [describe(replica, broadcast_buffers) for replica in built]
        check_agree(answers, "The models or the settings differ among ranks")
        super().__init__(built, broadcast_buffers)

    def backward(self, losses: Sequence[Tensor]) -> None:
        """One backward pass on every rank, with the reductions that real ranks would make in it."""
        self._check_open()
        _check_by_rank("losses", "loss", losses, self.world_size)
        with one_thread():
            for loss in losses:
                loss.backward()
            if self._syncing and self._replicas[0].reduces_in_backward:
                with torch.no_grad():
                    self._reduce_once()
                self._reduced_in_backward = True

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2) -> list[Tensor]:
        """Scale the gradient down to a norm of `max_norm`. Returns the norm it had, by rank."""
        return self._clip(max_norm, norm_type)

    def full_gradient(self, p: Sequence[Tensor]) -> list[Tensor]:
        """From one parameter of each replica, a copy of its mean gradient for each rank."""
        _check_by_rank("p", "parameter", p, self.world_size)
        shares = [
            replica.share_of_mean(own) for replica, own in zip(self._replicas, p, strict=True)
        ]
        return [total.to(p[0].dtype) for total in simulated.all_reduce(shares)]

    def memory(self) -> list[dict[str, int]]:
        """By rank, the bytes of storage that it holds: "parameters", "gradients" and "state"."""
        return [replica.memory() for replica in self._replicas]

    def local_state(self) -> list[dict[str, Any]]:
        """By rank, a copy of the state that it holds, for inspection."""
        return [replica.local_state() for replica in self._replicas]

    def _reduce(self) -> None:
        for bucket in self._replicas[0].buckets:
            self._reduce_bucket(bucket)
        for replica, used in zip(self._replicas, self._take_census(), strict=True):
            replica.settle(used)

    def _reduce_bucket(self, bucket: Bucket) -> None:
        raise NotImplementedError

    def _take_census(self) -> list[set[int]]:
        entries = simulated.all_gather([replica.census_entry() for replica in self._replicas])
        return [census.read(own, self._replicas[0].names)[0] for own in entries]

    def _norms_of_shards(self, norm_type: float) -> list[Tensor]:
        norms = simulated.all_gather([replica.norm(norm_type) for replica in self._replicas])
        return [torch.linalg.vector_norm(own, norm_type) for own in norms]

    def _copy_from_rank_0(self, tensors_of: Callable[[R], Iterable[Tensor]]) -> None:
        device = self._replicas[0].device
        for tensors in zip(*(packing.batches(tensors_of(r)) for r in self._replicas), strict=True):
            packed = simulated.broadcast([packing.pack(own, device) for own in tensors])
            for r in range(1, self.world_size):
                packing.unpack(packed[r], tensors[r])

    def _gather(self, values: list[Any], recipient_rank: int | None) -> list[Any]:
        return values

    def _computing(self) -> AbstractContextManager[None]:
        return one_thread()


def _check_by_rank(name: str, item: str, values: Any, world_size: int | None = None) -> None:
    if not isinstance(values, list | tuple | nn.ModuleList):
        raise TypeError(
            f"{name} must be a list with a {item} for each rank, not a {type(values).__name__}."
        )
    if not len(values) or len(values) != (world_size or len(values)):
        raise ValueError(
            f"{name} must have a {item} for each of {world_size or 'one or more'} ranks, "
            f"but has {len(values)}."
        )


def _check_apart(tensors_by_rank: Sequence[Iterable[Tensor]]) -> None:
    holder: dict[Tensor, int] = {}
    for rank, tensors in enumerate(tensors_by_rank):
        for tensor in tensors:
            if holder.setdefault(tensor, rank) != rank:
                raise ValueError(
                    f"Ranks {holder[tensor]} and {rank} share a parameter, which real ranks cannot "
                    "do. Give each a model of its own, as from copy.deepcopy(model)."
                )
