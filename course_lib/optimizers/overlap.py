"""Reduce buckets during backward, each as soon as its gradients are there.

Buckets start in one fixed order, and not as they happen to fill. Otherwise ranks whose graphs
differ would pair one bucket with another. Those that are still waiting start when backward ends.

If backward raises, some of its gradients have already left `.grad`, where `model.zero_grad()`
cannot reach them. So one parameter is left with a `.grad` as a marker. If the marker is later found
to have been cleared, the gradients that had left are dropped too.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch

from course_lib.collectives.background import Operation, Pipeline
from course_lib.optimizers.base import R
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.edits import GradientStamps
from course_lib.optimizers.real import RealOptimizer
from course_lib.torch_internals import call_after_backward

__all__: list[str] = []


class _Round:
    """One pass over all the buckets."""

    def __init__(self, buckets: Sequence[Bucket], depth: int) -> None:
        self.waiting, self.pipeline = deque(buckets), Pipeline(depth)
        self.missing = {index for bucket in buckets for index in bucket.indices}
        self.arrived: set[int] = set()
        self.started: set[int] = set()
        self.marker: tuple[int, GradientStamps] | None = None  # only if backward has raised
        self.late = False  # a gradient grew after its bucket had left
        self.callback: Callable[[], object] = lambda: None

    def arrive(self, index: int) -> None:
        self.missing.discard(index)
        self.arrived.add(index)
        self.late |= index in self.started

    def start_full_buckets(self, reduce: Callable[[Bucket], Operation[None]]) -> None:
        while self.waiting and self.missing.isdisjoint(self.waiting[0].indices[::-1]):
            self.started.update(self.waiting[0].indices)
            with torch.no_grad():
                self.pipeline.start(reduce(self.waiting.popleft()))


class BucketedOptimizer(RealOptimizer[R]):
    """Subclasses say how one bucket is reduced. This class says when."""

    _buckets_in_flight = 1
    _round: _Round | None = None

    def _reduce_bucket(self, bucket: Bucket) -> Operation[None]:
        raise NotImplementedError

    def _on_gradient(self, index: int) -> None:
        super()._on_gradient(index)
        self._drop_failed_round_if_cleared(just_arrived=index)
        if not (self._syncing and self._replica.reduces_in_backward):
            return
        # Autograd drops the callback without calling it if backward raises.
        if self._round is None or self._round.callback() is None:
            self._round = self._new_round()
            callback = self._end_backward
            this = weakref.ref(self)
            self._round.callback = weakref.ref(callback, lambda _: _leave_marker(this()))
            call_after_backward(callback)
        self._round.arrive(index)
        self._round.start_full_buckets(self._reduce_bucket)

    def _end_backward(self) -> None:
        with torch.no_grad():
            self._reduce_once()
        self._reduced_in_backward = True

    def _reduce(self) -> None:
        self._drop_failed_round_if_cleared()
        late = True
        while late:  # goes round again only after nested backward passes over shared weights
            current, self._round = self._round or self._new_round(), None
            current.missing.clear()
            current.start_full_buckets(self._reduce_bucket)
            try:
                used, late = self._take_census(current.late)
            finally:
                current.pipeline.drain()
            self._replica.settle(used)

    def _new_round(self) -> _Round:
        self._abandon_round()
        return _Round(self._replica.buckets, self._buckets_in_flight)

    def _forget_reduction(self) -> None:
        super()._forget_reduction()
        self._abandon_round()

    def _drop_failed_round_if_cleared(self, just_arrived: int | None = None) -> None:
        if self._round is None or self._round.marker is None:
            return
        (index, stamps), self._round.marker = self._round.marker, None
        if stamps.changed(allowed_writes=int(index == just_arrived)):
            params = self._replica.params
            newer = [p.grad for p in params]
            self._replica.zero_grad(set_to_none=True)  # or the messages would be added to those
            self._abandon_round()
            self._replica.zero_grad(set_to_none=True)
            for p, gradient in zip(params, newer, strict=True):
                p.grad = gradient

    def _abandon_round(self) -> None:
        """Let the messages of a backward pass that raised arrive, and drop the rest of it."""
        abandoned, self._round = self._round, None
        if abandoned:
            with torch.no_grad():
                abandoned.pipeline.drain()


def _leave_marker(optimizer: BucketedOptimizer | None) -> None:
    """Autograd has let go of the callback. If the round is still open, backward has raised."""
    failed = optimizer and optimizer._round
    if optimizer and failed and failed.callback() is None:
        params = optimizer._replica.params
        index = min(failed.arrived, key=lambda i: params[i].numel())  # memory may have run out
        if params[index].grad is None:
            params[index].grad = torch.zeros_like(params[index])
        failed.marker = index, GradientStamps([params[index]])
