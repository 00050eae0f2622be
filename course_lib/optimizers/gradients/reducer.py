"""Follow the gradients from backward to the step. The `Reducer` owns all of an optimizer's hooks.

It hands each bucket to the exchange as soon as its gradients are there. Buckets start in one fixed
order, and not as they happen to fill. Otherwise ranks whose graphs differ would pair one bucket
with another. Those that are still waiting start when backward ends.

A *reduction* is one such pass over the buckets. In it, each replica has a `_Queue` of them.

Where the gradients stay in `.grad`, the caller may still add to them or edit them after backward.
So that reduction *pauses* when backward ends, and the step finishes it. If any rank's gradients
have changed by then, all the ranks send theirs again.

At stage 3 the ranks are known to run the same units in the same order, so there a unit's buckets
start when backward leaves it, whether or not they are full.

Under reentrant activation checkpointing, a shared weight's gradient can grow after its bucket has
left, and is then reduced in two parts. A simulated rank gives up each bucket at the same moment as
a real one, so that the parts, and so the bits, are the same.
"""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from course_lib.optimizers.exchanges.exchange import Gradients
from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.gradients.used import UsedMask, gather_used_mask
from course_lib.optimizers.layouts.pieces import Bucket
from course_lib.torch_internals import call_after_backward, running_node, version_of


class Reducer:
    """Reduces the gradients once after each time that they change.

    Attributes:
        syncing: False inside `no_sync()`.
        reduced: whether the gradients have been reduced since they last changed.
        reduced_in_backward: and whether backward itself did that.
        listeners: functions to call whenever the gradients change.
        before_sending_the_rest, after_simulated_failure: stage 3's, which has more to do then.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.syncing, self.reduced, self.reduced_in_backward = True, False, False
        self.listeners: list[Callable[[], None]] = []
        self.before_sending_the_rest = self.after_simulated_failure = _do_nothing
        self._ranks, self._replicas, self._exchange = ranks, ranks.replicas, ranks.exchange
        self._reduction: _Reduction | None = None
        self._versions: list[_Versions] = []  # of each replica's gradients, when they were reduced
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        self._add_hooks(self._replicas[0].trainable)

    def reduce(self) -> None:
        """Reduce the gradients, unless that has been done."""
        if not self._exchange.every_step:
            for replica in self._replicas:  # with no mask, each rank goes by what it sees
                if unfrozen := replica.unfrozen():
                    replica.assign(unfrozen, {})
        elif self.reduced:
            for replica, versions in zip(self._replicas, self._versions, strict=True):
                _warn_of_late_edits(replica, versions)
        else:
            self._drop_failed_reduction_if_cleared()
            used = self._finish_reductions()
            for replica in self._replicas:
                replica.mark_used(used)
            if used and "reduce" in self._ranks.exchange_methods:
                self._ranks.call("reduce")
            self.reduced = True
            self.note_versions()

    def simulate_backward(self, losses: Sequence[Tensor]) -> None:
        """Each rank's backward in turn. It gives up each bucket just when a real rank would."""
        reduces = self.syncing and self._exchange.in_backward
        if reduces:
            self._reduction = self._new_reduction()
        try:
            for loss in losses:
                loss.backward()
        except BaseException:
            if reduces and self._reduction is not None:
                for queue in self._reduction.queues:
                    queue.give_back()
                self._reduction = None
            self.after_simulated_failure()
            raise
        if reduces:
            self.reduced = False
            self._end_backward()

    @property
    def is_sending(self) -> bool:
        """Whether buckets leave in the backward pass that is running."""
        can_send = self._ranks.overlaps or self._reduction is not None
        return self.syncing and self._exchange.in_backward and can_send

    def begin_backward(self) -> None:
        """Backward is running, so open a reduction unless this pass has one."""
        if not (self.is_sending and self._ranks.overlaps):
            return
        if self._reduction is None or self._reduction.backward_is_over:
            self._drop_failed_reduction_if_cleared()
            self._changed()
            self._reduction = self._new_reduction()
            on_drop = partial(_call_if_alive, weakref.WeakMethod(self._leave_marker))
            self._reduction.ending = weakref.ref(after_backward(self._end_backward), on_drop)

    def send(self, local_rank: int, params: Container[Tensor]) -> None:
        """At stage 3, backward has left the unit that has these parameters, so its buckets go."""
        self._reduction = self._reduction or self._new_reduction()
        self._reduction.send(local_rank, params)

    def assign(self, indices: Sequence[int]) -> list[list[Bucket]]:
        """Start to train new or unfrozen parameters. Returns each replica's buckets of them."""
        if not indices:
            return [[] for _ in self._replicas]
        saved = {}
        if self._replicas[0].layout.sharded:  # rank 0 has kept any state that was loaded for them
            kept = self._replicas[0].unowned_state
            saved = self._ranks.gather_objects([{i: kept[i] for i in indices if i in kept}])[0]
        buckets = [replica.assign(indices, saved) for replica in self._replicas]
        self._add_hooks(indices)
        return buckets

    def note_versions(self) -> None:
        """Note each `.grad` as it is now, so that a later edit can be noticed."""
        if self._exchange.every_step:
            self._versions = [_Versions(replica.params) for replica in self._replicas]

    def were_edited(self) -> bool:
        """Whether reduced gradients have since been changed by hand, which no hook sees."""
        return self.reduced and bool(self._versions[0].changed())

    def forget(self) -> None:
        """The gradients have been used or discarded."""
        self._changed()
        self._abandon_reduction()

    def close(self) -> None:
        self.listeners.clear()
        _remove(self._hooks)

    def _add_hooks(self, indices: Iterable[int]) -> None:
        # A weak reference, so that a deleted optimizer stops at once, and on every rank alike.
        on_gradient = weakref.WeakMethod(self._on_gradient)
        for index in indices if self._exchange.every_step else ():
            for local_rank, replica in enumerate(self._replicas):
                hook = partial(_call_if_alive, on_gradient, local_rank, index)
                self._hooks.append(replica.params[index].register_post_accumulate_grad_hook(hook))

    def _changed(self) -> None:
        self.reduced = self.reduced_in_backward = False
        for listener in self.listeners:
            listener()

    def _on_gradient(self, local_rank: int, index: int, _: Tensor) -> None:
        """Backward has just added to the gradient of parameter `index`, in one of our replicas."""
        self._changed()
        self._drop_failed_reduction_if_cleared(just_arrived=index)
        self.begin_backward()
        if self.is_sending and self._reduction is not None:
            self._reduction.arrive(local_rank, index)

    def _end_backward(self) -> None:
        self.before_sending_the_rest()
        with torch.no_grad(), self._ranks.working():
            if self._exchange.takes_gradients:
                self.reduce()
                self.reduced_in_backward = True
            elif self._reduction is not None:
                self._reduction.pause()

    def _new_reduction(self) -> "_Reduction":
        self._abandon_reduction()
        self._ranks.announce()
        return self._reduction_of_everything()

    def _reduction_of_everything(self) -> "_Reduction":
        for replica in self._replicas:
            replica.check_weights()
            if not self._exchange.takes_gradients:  # `.grad` still has all that was reduced before
                replica.drop_means()
        return _Reduction(self._ranks, [replica.buckets for replica in self._replicas])

    def _finish_reductions(self) -> set[int]:
        """Send what is left of the gradients. Returns the parameters that had one on any rank."""
        if self._reduction and self._reduction.has_failed and not self._exchange.takes_gradients:
            self._abandon_reduction()  # what it sent is still in `.grad`, unless that was cleared
        current, self._reduction = self._reduction or self._new_reduction(), None
        used: set[int] = set()
        try:
            while True:
                mask = current.finish()
                if self._exchange.takes_gradients or not mask.late:
                    used |= mask.used
                if not (mask.late or mask.unfrozen):
                    return used
                # Go round again: for new parameters alone, or for all if a gradient came late, as
                # those of shared weights do under reentrant activation checkpointing.
                new = self.assign(mask.unfrozen)
                current = (
                    self._reduction_of_everything() if mask.late else _Reduction(self._ranks, new)
                )
        finally:
            for replica in self._replicas:
                replica.means_to_grad()

    # If backward raises, some of its gradients have already left `.grad`, where `model.zero_grad()`
    # cannot reach them. So one parameter is left with a `.grad` as a marker. If the marker is later
    # found to have been cleared, the gradients that had left are dropped too.

    def _leave_marker(self, _: object) -> None:
        """Autograd has let go of its callback. If the reduction is open, backward has raised."""
        if (
            self._reduction is not None
            and self._reduction.has_failed
            and self._exchange.takes_gradients
        ):
            params, arrived = self._replicas[0].params, self._reduction.queues[0].arrived
            if not arrived:
                return
            index = min(arrived, key=lambda i: params[i].numel())  # memory may have run out
            if params[index].grad is None:
                params[index].grad = torch.zeros_like(params[index])
            self._reduction.marker = index, _Versions([params[index]])

    def _drop_failed_reduction_if_cleared(self, just_arrived: int | None = None) -> None:
        if self._reduction is not None and self._reduction.marker is not None:
            (index, versions), self._reduction.marker = self._reduction.marker, None
            if versions.changed(allowed_writes=int(index == just_arrived)):
                self._abandon_reduction()
                self._replicas[0].drop_means()

    def _abandon_reduction(self) -> None:
        """Let the messages of a backward pass that raised arrive, and drop the rest of it."""
        if self._reduction is not None:
            self._reduction = None
            with torch.no_grad():
                self._ranks.finish_buckets()


class _Queue:
    """One replica's buckets, as they fill."""

    def __init__(self, replica: Replica, buckets: Sequence[Bucket]) -> None:
        self.replica, self.waiting = replica, deque(buckets)
        self.taken: deque[tuple[Bucket, Gradients]] = deque()  # full, and not yet sent
        self.arrived: set[int] = set()  # the parameters that backward has given a gradient
        self.gone: set[int] = set()  # those whose bucket has been taken
        self.late = False  # a gradient grew after its bucket had left

    def arrive(self, index: int) -> None:
        self.arrived.add(index)
        self.late |= index in self.gone
        while self.replica.shards is None and self.waiting and self._is_full(self.waiting[0]):
            self.taken.append(self._take())

    def take_buckets_of(self, params: Container[Tensor]) -> None:
        for bucket in [b for b in self.waiting if self.replica.params[b.indices[0]] in params]:
            self.waiting.remove(bucket)
            self.waiting.appendleft(bucket)
            self.taken.append(self._take())

    def pop(self) -> tuple[Bucket, Gradients]:
        return self.taken.popleft() if self.taken else self._take()

    def give_back(self) -> None:
        for _, gradients in self.taken if self.replica.exchange.takes_gradients else ():
            for index, vector in gradients.items():
                self.replica.add_to_grad(index, vector)

    def _is_full(self, bucket: Bucket) -> bool:
        # The last parameter's gradient usually comes last, so one look at it is usually enough.
        return bucket.indices[-1] in self.arrived and self.arrived.issuperset(bucket.indices)

    def _take(self) -> tuple[Bucket, Gradients]:
        bucket, replica = self.waiting.popleft(), self.replica
        self.gone.update(bucket.indices)
        if replica.exchange.takes_gradients:
            return bucket, replica.take_gradients(bucket.indices)
        return bucket, replica.read_gradients(bucket.indices)


class _Reduction:
    """One pass over some buckets, which ends with the used-parameter mask."""

    def __init__(self, ranks: Ranks, buckets: Sequence[Sequence[Bucket]]) -> None:
        self.ranks = ranks
        self.queues = [
            _Queue(replica, own if "reduce_bucket" in ranks.exchange_methods else ())
            for replica, own in zip(ranks.replicas, buckets, strict=True)
        ]
        self.ending: Callable[[], object] | None = None  # autograd's callback, held weakly
        self.marker: tuple[int, _Versions] | None = None
        self.sent: list[_Versions] = []  # of each replica's gradients, if it has paused

    @property
    def has_failed(self) -> bool:
        """Autograd drops its callback without calling it if backward raises."""
        return not self.sent and self.ending is not None and self.ending() is None

    @property
    def backward_is_over(self) -> bool:
        return bool(self.sent) or self.has_failed

    def arrive(self, local_rank: int, index: int) -> None:
        self.queues[local_rank].arrive(index)
        while self.ranks.overlaps and self.queues[0].taken:
            with torch.no_grad(), self.ranks.working():
                self._start_next()

    def send(self, local_rank: int, params: Container[Tensor]) -> None:
        """A simulated bucket starts when the last rank has given it up."""
        self.queues[local_rank].take_buckets_of(params)
        while all(queue.taken for queue in self.queues):
            self._start_next()

    def pause(self) -> None:
        self._start_the_rest()
        self.ranks.finish_buckets()
        self.sent = [_Versions(queue.replica.params) for queue in self.queues]

    def finish(self) -> UsedMask:
        self._start_the_rest()
        for queue, versions in zip(self.queues, self.sent, strict=False):
            queue.late |= bool(versions.changed())
        try:
            return gather_used_mask(self.ranks, [queue.late for queue in self.queues])
        finally:
            self.ranks.finish_buckets()

    def _start_the_rest(self) -> None:
        while self.queues[0].taken or self.queues[0].waiting:
            self._start_next()

    def _start_next(self) -> None:
        bucket, gradients = zip(*(queue.pop() for queue in self.queues), strict=True)
        self.ranks.start_bucket(bucket, gradients)


def after_backward(end: Callable[[], None]) -> "_Ending":
    """Have autograd call `end` when the outermost backward pass that is running ends."""
    ending = _Ending(end)
    call_after_backward(ending)
    return ending


class _Ending:
    """Autograd calls this when a backward pass ends. It waits for the outermost one.

    Reentrant activation checkpointing runs a backward pass of its own for each block, inside a node
    of the outer pass. Reducing after each of those would send every bucket once for each block.
    """

    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def __call__(self) -> None:
        if (node := running_node()) is None:
            return self._end()

        def after_node(*_: Any) -> None:
            hook.remove()
            call_after_backward(self)

        hook = node.register_hook(after_node)


class _Versions:
    """Which tensor each `.grad` is now, and its version counter, which counts changes in place."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._versions = [
            (p, None, 0) if (g := p.grad) is None else (p, weakref.ref(g), version_of(g))
            for p in params
        ]

    def replaced(self) -> list[int]:
        """The parameters, by place, that have since been given another tensor as `.grad`."""
        return [
            place
            for place, (p, then, _) in enumerate(self._versions)
            if p.grad is not None and (then is None or then() is not p.grad)
        ]

    def changed(self, allowed_writes: int = 0) -> list[int]:
        """Those whose `.grad` has since been replaced, cleared or written to."""

        def is_same(p: Tensor, then: Any, version: int) -> bool:
            if p.grad is None or then is None:
                return p.grad is then
            return then() is p.grad and version_of(p.grad) <= version + allowed_writes

        return [place for place, own in enumerate(self._versions) if not is_same(*own)]


def _warn_of_late_edits(replica: Replica, versions: _Versions) -> None:
    """A plain optimizer reads `.grad` when it steps, so loops edit it freely. Ours has sent it.

    Where the step reads `.grad`, an edit takes effect. One in place cannot be told from clipping,
    which is right. But a new tensor is usually the sum of `.grad` and this rank's own extra term.
    """
    if not replica.layout.sharded and (replaced := versions.replaced()):
        problem = (
            f"{replica.names[replaced[0]]}.grad was replaced after the gradients were reduced. The "
            "step will use it without averaging it, so unless it is the same on every rank, the "
            "ranks' weights will drift apart. To add a term of this rank's own, add it to the loss."
        )
    elif replica.layout.sharded and (changed := versions.changed()):
        problem = (
            f"{replica.names[changed[0]]}.grad was changed after the gradients were reduced, and "
            "the step will ignore that, because it uses the shards that were sent to their owners. "
            "To add a term, add it to the loss. To clip or to discard the gradients, use this "
            "optimizer's clip_grad_norm_() or zero_grad()."
        )
    else:
        return
    warnings.warn(problem, RuntimeWarning, stacklevel=2)


def _do_nothing() -> None:
    pass


def _call_if_alive(method: Callable[[], Any], *args: Any) -> None:
    if (alive := method()) is not None:
        alive(*args)


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
