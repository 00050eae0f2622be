"""One rank's gradients, as buckets leave and come back. Nothing here communicates.

A `.grad` is None, a whole tensor, or a `ShardedGradient`. A whole one is the rank's own, unless a
reduction put it there. When a bucket leaves, each of its parameters gets a `ShardedGradient`, in
which the result will land. So if backward fails, `model.zero_grad()` discards what is travelling
too. Where every rank owns everything, those become whole tensors again when the reduction ends.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.gradients.fingerprints import Fingerprints
from course_lib.optimizers.gradients.held import Held
from course_lib.optimizers.gradients.sharded import ShardedGradient, held_by
from course_lib.optimizers.layouts.pieces import Bucket, Piece


class RankGradients:
    """Parameters are given by index.

    Attributes:
        lent: of gradients that were sent in backward by an exchange that does not take them.
    """

    def __init__(self, replica: Replica, measure: Callable[[Held, float], None]) -> None:
        self.replica, self._params, self._measure = replica, replica.params, measure
        self.takes = replica.exchange.takes_gradients or replica.layout.sharded
        self.lent = Fingerprints(replica.params)
        self._awaited: dict[int, Held] = {}
        self._reduced: dict[int, weakref.ref[Tensor]] = {}  # the whole ones that are not its own
        self._sums = WeakIdKeyDictionary()  # behind a 16-bit `.grad` that several passes have made

    def held(self, index: int) -> Held | None:
        return held_by(self._params[index].grad)

    def is_reduced(self, index: int) -> bool:
        """Whether a whole `.grad` is a reduction's result, at most edited in place since."""
        gradient = self._params[index].grad
        return (
            gradient is not None and index in self._reduced and self._reduced[index]() is gradient
        )

    def tensors(self) -> Iterator[Tensor]:
        """What `memory()` should count."""
        yield from (p.grad for p in self._params if p.grad is not None)
        yield from self._sums.values()

    # In backward.

    def adds_by_itself(self, index: int) -> bool:
        """Whether autograd must not add a new gradient to `.grad`, since it would do it wrongly."""
        gradient = self._params[index].grad
        if gradient is None or isinstance(gradient, ShardedGradient):
            return gradient is not None
        is_plain = not (gradient.is_sparse or gradient.requires_grad)
        return is_plain and self.replica.has_master(gradient)

    def add(self, index: int, earlier: Tensor | None) -> None:
        """Backward has given a parameter a gradient. `earlier` was taken out of its way."""
        p, self.replica.is_unscaled = self._params[index], False
        if earlier is not None and (new := p.grad) is not None:
            p.grad = earlier
            if held_by(earlier) or (self.takes and self.is_reduced(index)):
                self._hold(index).add_own(new.detach())
            else:
                self._sums[earlier] = self._in_float32(earlier).add_(new.detach())
                earlier.copy_(self._sums[earlier])
        self._reduced.pop(index, None)

    # As a bucket leaves, and comes back.

    def give_up(self, bucket: Bucket, in_backward: bool) -> dict[int, Tensor]:
        """What this rank has not sent yet of a bucket's gradients, as vectors."""
        if not self.takes:
            self.lent.note(bucket.indices if in_backward else ())
            return self.replica.read_gradients(bucket.indices)
        vectors = {}
        for index in bucket.indices:
            held = self._awaited[index] = self._hold(index)
            vectors[index] = vector = self.replica.as_vector(index, held.own)
            if held.own is not None and not held.own.is_sparse:  # which the mask will report
                held.own = None
            if self.replica.exchange.keeps_whole_gradient and not held.means:
                held.buffer = vector if in_backward else vector.clone()  # it may be the caller's
            held.is_mean &= not held.is_used_up
            held.is_awaited, held.is_used_up, held.norms = True, False, {}
        return vectors

    def take_back(self, vectors: dict[int, Tensor]) -> None:
        """Undo `give_up`, for a bucket that will not leave after all."""
        for index, vector in vectors.items() if self.takes else ():
            held = self._awaited.pop(index)
            held.is_awaited, held.buffer = False, held.buffer if held.means else None
            if held.exists:
                held.add_own(vector.view(held.shape))
            if not (held.means or held.is_mean):
                self._params[index].grad = held.own

    def collect(self, all_arrived: bool = False) -> None:
        """Move the means that the exchange has kept to where they are awaited."""
        while self.takes and self.replica.arrived:
            piece, mean = self.replica.arrived.popitem()
            if (held := self._awaited[piece.parameter]).is_awaited:
                held.add_mean(piece, mean, self.replica.gradient_dtype(piece.parameter))
        while all_arrived and self._awaited:
            self._awaited.popitem()[1].is_awaited = False

    def end_reduction(self, used: set[int]) -> None:
        """The parameters in `used` had a gradient on some rank, and the others get none."""
        replica = self.replica
        for index in replica.trainable:
            p = self._params[index]
            if index not in used:
                p.grad = None
            elif replica.layout.sharded:
                held = self._hold(index)
                held.exists, held.is_mean, held.own, held.edits = True, True, None, 0
            elif held_by(p.grad):
                self._make_whole(index)
            elif p.grad is None:
                replica.set_gradient(index, replica.as_vector(index, None))
        while replica.arrived:  # kept by an exchange that left `.grad` where it was
            piece, mean = replica.arrived.popitem()
            if (gradient := self._params[piece.parameter].grad) is not None:
                gradient.add_(mean.view(gradient.shape))
        self.lent.clear()

    def mark_reduced(self) -> None:
        gradients = enumerate(p.grad for p in self._params)
        self._reduced = {index: weakref.ref(g) for index, g in gradients if g is not None}

    # In and after the step.

    def means(self) -> dict[Piece, Tensor]:
        """Under a sharded layout, the gradient of each owned piece that has one."""
        helds = filter(None, map(self.held, self.replica.trainable))
        return {piece: held.mean_of(piece) for held in helds for piece in held.pieces}

    def use_up(self) -> None:
        """They stay, as in one process. Whatever is now written into them is this rank's own."""
        self._reduced, self.replica.is_unscaled = {}, False
        self._sums.clear()
        self.lent.clear()
        for p in self._params:
            if held := held_by(p.grad):
                held.is_used_up = True
            elif p.grad is not None and p.grad.dtype != p.dtype:  # unscaling has widened it
                p.grad.data = p.grad.data.to(p.dtype)

    def _hold(self, index: int) -> Held:
        """Make `.grad` a `ShardedGradient`, if it is not one, without changing what it means."""
        replica, p = self.replica, self._params[index]
        if held := held_by(gradient := p.grad):
            return held
        pieces, add_in = replica.pieces_of.get(index, []), replica.sum_dtype(p.dtype)
        held = Held(replica.names[index], pieces, p, add_in, self._measure)
        held.exists, held.note = gradient is not None, replica.state.note_of(gradient)
        # An earlier mean can simply be averaged again, unless sending it would round it.
        if gradient is not None and self.is_reduced(index) and replica.has_master(gradient):
            whole = self._in_float32(gradient).contiguous().view(-1)
            held.means, held.is_mean = dict.fromkeys(pieces, whole), True
        elif gradient is not None:
            held.own = gradient.detach()
        p.grad = ShardedGradient(held)
        return held

    def _make_whole(self, index: int) -> None:
        replica, p, held = self.replica, self._params[index], self._hold(index)
        mean = held.mean_of(held.pieces[0]) if held.pieces else replica.as_vector(index, None)
        replica.set_gradient(index, mean, held.note)
        if p.grad is not None and p.grad.dtype != mean.dtype:
            self._sums[p.grad] = mean.view(p.shape)

    def _in_float32(self, gradient: Tensor) -> Tensor:
        """Where `.grad` is no longer the float32 sum rounded, the loop has set it, and it wins."""
        if (total := self._sums.pop(gradient, None)) is None:
            return gradient.float()
        return torch.where(total.to(gradient.dtype) == gradient, total, gradient)


def drop_sharded(params: Sequence[Tensor]) -> None:
    """Pieces of a gradient are of no use without their optimizer."""
    for p in params:
        if held_by(p.grad):
            p.grad = None
