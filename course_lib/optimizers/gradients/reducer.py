"""Say when the gradients are sent: each bucket as backward fills it, and the rest in `reduce`.

`reduce` runs when backward ends, and again in the step. It asks all ranks what is still their own,
and sends that. Usually nothing is. But a gradient may have been made under `no_sync()`, or assigned
by hand, or have grown after its bucket left, as a shared weight's does under reentrant activation
checkpointing.

So nothing needs to know that a backward has failed. The next one carries on with the buckets that
had not left, and the gradients of those that had are found by `reduce`.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.exchange import Gradients
from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.gradients.filling import Filling
from course_lib.optimizers.gradients.held import Held
from course_lib.optimizers.gradients.hooks import Hooks, after_backward, weakly
from course_lib.optimizers.gradients.norms import share_norms, share_norms_on_request
from course_lib.optimizers.gradients.rank import RankGradients
from course_lib.optimizers.gradients.used import UsedMask, gather_used_mask
from course_lib.optimizers.layouts.pieces import Bucket
from course_lib.torch_internals import current_backward_id


class Reducer:
    """For the ranks in this process that reduce their gradients together.

    Attributes:
        syncing: False inside `no_sync()`.
        before_sending_the_rest, after_simulated_failure: stage 3's, which has more to do then.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.syncing = True
        self.before_sending_the_rest = self.after_simulated_failure = _do_nothing
        self._ranks, self._replicas, self._exchange = ranks, ranks.replicas, ranks.exchange
        self.gradients = [RankGradients(own, weakly(self._measure)) for own in self._replicas]
        numbered = enumerate(self.gradients)
        self._hooks = [Hooks(own, weakly(self._on_gradient, number)) for number, own in numbered]
        self._filling: list[Filling] = []  # by replica, while a backward pass sends buckets
        self._passes: set[int] = set()  # the backward passes that will tell us when they end
        self._is_under_way = False  # a reduction has begun, and has not ended
        self._has_announced = False  # one has begun since the last step
        for hooks in self._hooks:
            hooks.add(self._replicas[0].trainable)

    # In backward.

    @property
    def is_sending(self) -> bool:
        """Whether buckets leave in the backward pass that is running."""
        can_send = self._ranks.overlaps or bool(self._filling)
        return self.syncing and self._exchange.in_backward and can_send

    def begin_backward(self) -> None:
        """Backward is running on a real rank. This may be called any number of times in it."""
        if self.is_sending and self._ranks.overlaps and current_backward_id() not in self._passes:
            self._start_filling()
            self._passes.add(current_backward_id())
            after_backward(self._end_backward)

    def leave_unit(self, number: int, params: Container[Tensor]) -> None:
        """At stage 3, a replica's backward has left the unit that has these parameters."""
        self._start_filling()
        self._filling[number].leave_unit(params)
        self._send_what_is_ready()

    def finish_buckets(self) -> None:
        """Let whatever is travelling arrive."""
        self._ranks.finish_buckets()
        for own in self.gradients:
            own.collect()

    def simulate_backward(self, losses: Sequence[Tensor]) -> None:
        """Each rank's backward in turn. It gives up each bucket just when a real rank would."""
        if self.syncing and self._exchange.in_backward:
            self._start_filling()
        try:
            for loss in losses:
                loss.backward()
        except BaseException:
            for filling in self._filling:
                filling.take_back()
            self._stop_filling()
            self.after_simulated_failure()
            raise
        self._end_backward()

    def _on_gradient(self, number: int, index: int) -> None:
        self.begin_backward()
        if self.is_sending:
            self._filling[number].arrive(index)
            if self._ranks.overlaps:
                self._send_what_is_ready()

    def _start_filling(self) -> None:
        if not self._filling:
            self._begin_reduction()
            for replica in self._replicas:
                replica.state.forget_gradients()
            self._filling = [Filling(own, self._buckets_of(own)) for own in self.gradients]

    def _send_what_is_ready(self) -> None:
        while all(filling.ready for filling in self._filling):
            with torch.no_grad(), self._ranks.working():
                self._send([filling.ready.popleft() for filling in self._filling])

    def _end_backward(self) -> None:
        if not self._filling:
            return
        self.before_sending_the_rest()
        self._send_what_is_ready()
        with torch.no_grad(), self._ranks.working():
            while self._filling[0].ready or self._filling[0].waiting:
                for filling in (filling for filling in self._filling if not filling.ready):
                    filling.give_up(filling.waiting[0])
                self._send([filling.ready.popleft() for filling in self._filling])
            if self.gradients[0].takes:
                self.reduce()
            else:  # `.grad` is still the rank's own, and may change before the step
                self._stop_filling()

    # When backward ends, and in the step.

    def reduce(self) -> None:
        """Reduce whatever has not been. Every rank must call it."""
        for hooks in self._hooks:
            hooks.follow_swaps()
        if not self._exchange.every_step:
            for replica, hooks in zip(self._replicas, self._hooks, strict=True):
                if unfrozen := replica.unfrozen():  # with no mask, each rank goes by what it sees
                    replica.assign(unfrozen, {})
                    hooks.add(unfrozen)
            return
        if not self._has_announced:
            self._announce()
        try:
            mask = gather_used_mask(self._ranks, self.gradients)
        finally:
            self._stop_filling()
        self.assign(mask.unfrozen)
        if mask.own or self._is_under_way:
            self._send_own(mask)
            for own in self.gradients:
                own.end_reduction(mask.used)
            if mask.used and "reduce" in self._ranks.exchange_methods:
                self._ranks.call("reduce")
            self._is_under_way = False
            if self._replicas[0].layout.sharded:
                share_norms(self._ranks, self.gradients, order=2.0)
            for own in () if self._replicas[0].layout.sharded else self.gradients:
                own.mark_reduced()
        for replica in self._replicas:
            replica.check_not_replaced(set(replica.trainable) - mask.used)

    def assign(self, indices: Sequence[int]) -> None:
        """Start to train new or unfrozen parameters."""
        if not indices:
            return
        saved = {}
        if self._replicas[0].layout.sharded:  # rank 0 has kept any state that was loaded for them
            kept = self._replicas[0].unowned_state
            saved = self._ranks.gather_objects([{i: kept[i] for i in indices if i in kept}])[0]
        for replica, hooks in zip(self._replicas, self._hooks, strict=True):
            replica.assign(indices, saved)
            hooks.add(indices)

    def use_up(self) -> None:
        """A step has used the gradients, or they have been discarded."""
        self._stop_filling()
        self._is_under_way = self._has_announced = False
        for own in self.gradients:
            own.use_up()
            own.replica.state.forget_gradients()

    def zero_grad(self, set_to_none: bool) -> None:
        for p in (p for replica in self._replicas for p in replica.params):
            if set_to_none:
                p.grad = None
            elif p.grad is not None:
                if p.grad.requires_grad:  # after a backward with create_graph=True
                    p.grad = p.grad.detach()
                p.grad.zero_()
        self.use_up()
        for hooks in self._hooks:
            hooks.follow_swaps()

    def close(self) -> None:
        for hooks, own in zip(self._hooks, self.gradients, strict=True):
            hooks.remove()
            own.use_up()

    def _send_own(self, mask: UsedMask) -> None:
        takes = self.gradients[0].takes
        if not (mask.own and (takes or mask.unsent or mask.unfrozen)):
            return
        for replica in self._replicas:
            replica.check_weights()
            replica.arrived.clear()
        for same in zip(*map(self._buckets_of, self.gradients), strict=True):
            if not (takes and mask.own.isdisjoint(same[0].indices)):
                pairs = zip(self.gradients, same, strict=True)
                self._send([(b, own.give_up(b, in_backward=False)) for own, b in pairs])
        self._stop_filling()

    def _begin_reduction(self) -> None:
        self._announce()
        self._is_under_way = True
        for replica in self._replicas:
            replica.check_weights()

    def _announce(self) -> None:
        self._ranks.announce()
        self._has_announced = True

    def _buckets_of(self, own: RankGradients) -> Sequence[Bucket]:
        return own.replica.buckets if "reduce_bucket" in self._ranks.exchange_methods else ()

    def _send(self, by_replica: list[tuple[Bucket, Gradients]]) -> None:
        self._ranks.start_bucket(*zip(*by_replica, strict=True))
        for own in self.gradients:
            own.collect()

    def _stop_filling(self) -> None:
        self._filling, self._passes = [], set()
        with torch.no_grad():
            self._ranks.finish_buckets()
            for own in self.gradients:
                own.collect(all_arrived=True)

    def _measure(self, held: Held, order: float) -> None:
        with torch.no_grad(), self._ranks.working():
            share_norms_on_request(self._ranks, self.gradients, held, order)


def _do_nothing() -> None:
    pass
