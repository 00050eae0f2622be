"""What a local-SGD rank keeps and does alone: it takes each fragment, and later merges it."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from course_lib.compression.compressor import Kept
from course_lib.compression.feedback import Result
from course_lib.local_sgd.averaged_state import find_slots
from course_lib.local_sgd.fragments import indices_by_fragment
from course_lib.local_sgd.global_weights import GlobalWeights
from course_lib.local_sgd.loaded import Loaded
from course_lib.local_sgd.schedule import Schedule
from course_lib.local_sgd.settings import Settings
from course_lib.local_sgd.syncing import SyncingRank
from course_lib.local_sgd.transfer import Transfer
from course_lib.optimizers import Piece, Replica
from course_lib.optimizers.guards.agreement import checksum


class LocalSGDRank(SyncingRank):
    """Plain local SGD and DiLoCo are the case of one fragment, which has no delay.

    Attributes:
        fragments: the indices of each one's parameters.
        kept: what the compressor keeps for each piece.
        is_together: whether all the workers hold the same weights.
        leaving: the parameters that are travelling. None between flights.
        sent: this rank's pieces of those, as they were when they left.
        transfer, result: their messages on a real rank, and what those come to.
        merged: the parameters that have been merged since the latest step.
        for_frozen: what a checkpoint had for parameters that may yet be unfrozen.
    """

    leaving: list[int] | None
    sent: dict[Piece, Tensor]
    transfer: Transfer | None
    result: Result | None

    def __init__(self, replica: Replica, settings: Settings) -> None:
        super().__init__(replica, settings)
        self.fragments = indices_by_fragment(settings.fragments, replica)
        self.weights = self.new_global_weights()
        self.kept: dict[Piece, Kept] = {}
        self.merged: set[int] = set()
        self.is_together = True
        self.for_frozen: Loaded | None = None
        self.land()

    def new_global_weights(self) -> GlobalWeights:
        outer = self.settings.outer
        return GlobalWeights(self.replica, outer, self.settings.streams or outer is not None)

    def begin_step(self, schedule: Schedule) -> None:
        # The caller may have set the weights, as by loading a model. Only a plain mean would bring
        # together streaming ranks that were given different ones, so otherwise they must compare.
        if self.is_together and self.weights.differ_from_local():
            self.weights.take_from_local(self.weights.of_piece)
            if self.settings.streams and (self.weights.outer or self.settings.compress is not None):
                self.edit = " ".join(map(checksum, self.weights.of_piece.values()))
        super().begin_step(schedule)
        self.merged, self.is_together = set(), False

    def next_merge(self) -> tuple[int, int]:
        """After a step: which fragment is merged next, and after how many more steps."""
        assert self.clock.h is not None
        interval, done = self.clock.h // len(self.fragments), self.clock.steps_in_round
        return (done - 1) // interval, -done % interval

    def take(self, fragment: int) -> None:
        """Copy the fragment as it is now. Training will go on changing the weights themselves."""
        self.leaving = [index for index in self.fragments[fragment] if index not in self.merged]
        pieces = self.weights.pieces_of(self.leaving)
        with self.weights.local() as local:
            if not self.settings.streams:  # the message that ended the round has averaged them
                self.sent = {piece: local[piece] for piece in pieces}
                self.result = list(self.sent.values()), []
                return
            dtype = reduce(torch.promote_types, {local[p].dtype for p in pieces}, torch.float32)
            form: Any = {"dtype": dtype, "device": self.replica.device}
            self.sent = {
                p: local[p].new_empty(local[p].shape, **form).copy_(local[p]) for p in pieces
            }

    @property
    def must_send(self) -> bool:
        """A fragment has just been taken, or was travelling when a checkpoint was saved."""
        return bool(self.sent) and self.transfer is None and self.result is None

    def outer_gradients(self) -> tuple[list[Tensor], list[Kept]]:
        """global − local for each travelling piece, and what the compressor has kept for it."""
        g = [self.weights.of_piece[piece].to(own) - own for piece, own in self.sent.items()]
        return g, [
            self.kept.get(piece, {}) if self._is_trained(piece) else {} for piece in self.sent
        ]

    def merge(
        self, fragment: int, keep_local: float, vectors: Mapping[Piece, Tensor] | None
    ) -> None:
        """Step the global weights with what has arrived, and move the worker's own towards them."""
        weights, (means, kept) = self.weights, self.result or ([], [])
        mean = dict(zip(self.sent, means, strict=True))
        # A frozen weight is only averaged, since momentum or a residual would go on moving it.
        trained = dict.fromkeys(filter(self._is_trained, mean))
        if self.settings.compress is not None:
            self.kept |= {p: own for p, own in zip(self.sent, kept, strict=True) if p in trained}
            weights.step({piece: mean.pop(piece) for piece in trained})
            mean = {p: (own := weights.of_piece[p]) - mean[p].to(own) for p in mean}
        elif weights.outer:  # the weights themselves travelled
            weights.step({p: (own := weights.of_piece[p]) - mean.pop(p).to(own) for p in trained})
        for piece in mean:
            weights.of_piece[piece].copy_(mean[piece])

        self.merged.update(self.leaving or ())
        with weights.local(vectors) as local:
            for piece in weights.pieces_of(self.merged.intersection(self.fragments[fragment])):
                if keep_local:
                    local[piece].mul_(keep_local).add_(
                        weights.of_piece[piece], alpha=1 - keep_local
                    )
                else:
                    local[piece].copy_(weights.of_piece[piece])
        self.is_together = not keep_local and self.merged.issuperset(self.replica.trainable)
        if self.clock.sync_steps[-1:] != [self.clock.steps_done]:
            self.clock.sync_steps.append(self.clock.steps_done)
        self.land()

    def _is_trained(self, piece: Piece) -> bool:
        return self.replica.params[piece.parameter].requires_grad

    def wait(self) -> None:
        transfer, self.transfer = self.transfer, None
        if transfer:
            self.result = transfer.finish()

    def land(self) -> None:
        self.leaving, self.sent, self.transfer, self.result = None, {}, None, None

    def end_round(self) -> None:
        """New parameters join the last fragment, now that all ranks are known to have them."""
        placed = {index for own in self.fragments for index in own}
        self.fragments[-1] += [index for index in self.agreed if index not in placed]
        self.clock.steps_in_round = 0

    def grow(self) -> None:
        self.slots = find_slots(self.replica, self.settings.average_state)
        if (new := self.weights.grow()) and self.for_frozen:
            self.kept |= self.for_frozen.give_to(self.weights, new)
