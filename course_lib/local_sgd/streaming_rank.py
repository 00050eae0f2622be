"""What a rank keeps and does alone, when fragments, compression or nodes are in use.

Besides "round" and "outer", its checkpoint has "residuals", with an entry for each worker, and
"streaming". docs/checkpoints.md lists what is in those.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from course_lib.compression.compressor import Compressor, Kept
from course_lib.compression.feedback import Result
from course_lib.local_sgd.fragments import Fragments, indices_by_fragment
from course_lib.local_sgd.global_weights import GlobalWeights
from course_lib.local_sgd.journey import Journey
from course_lib.local_sgd.loaded import Loaded, name_of
from course_lib.local_sgd.message import Message
from course_lib.local_sgd.rank import LocalSGDRank, Outer
from course_lib.local_sgd.schedule import Schedule
from course_lib.memory import tensors_in
from course_lib.optimizers import Piece, Replica
from course_lib.optimizers.guards.agreement import checksum
from course_lib.optimizers.guards.model import refuse_complex
from course_lib.optimizers.saved import RESIDUALS, snapshot

__all__: list[str] = []


class Settings(Protocol):
    """Those of the exchange that a rank needs."""

    schedule: Schedule
    average_state: tuple[str, ...]
    outer: Outer | None
    start_step: int
    compress: Compressor | None
    fragments: Fragments
    delay: int


class StreamingRank(LocalSGDRank):
    """The weights travel by fragment, so a round's closing message has only the other things.

    Attributes:
        fragments: the indices of each one's parameters.
        leaving: those of the parameters that are travelling. None between flights.
        sent: this rank's pieces of those, as they were when they left.
        journey, result: their messages on a real rank, and what those come to.
        merged: the parameters that have been merged since the latest step.
    """

    sends_weights = False
    leaving: list[int] | None
    sent: dict[Piece, Tensor]
    journey: Journey | None
    result: Result | None

    def __init__(self, replica: Replica, settings: Settings) -> None:
        super().__init__(
            replica, settings.schedule, settings.average_state, None, settings.start_step
        )
        self.settings = settings
        self.fragments = indices_by_fragment(settings.fragments, replica)
        self.weights = GlobalWeights(replica, settings.outer)
        self.kept: dict[Piece, Kept] = {}
        self.merged: set[int] = set()
        self._is_together = True
        self._for_frozen: Loaded | None = None
        self.land()

    @property
    def is_together(self) -> bool:
        return self._is_together

    @property
    def has_outer(self) -> bool:
        return self.weights.outer is not None

    def begin_step(self, schedule: Schedule) -> None:
        # The caller may have set the weights, as by loading a model. Only a plain mean would bring
        # together ranks that were given different ones, so otherwise they must compare.
        if self._is_together and self.weights.differ_from_local():
            self.weights.take_from_local(self.weights.of_piece)
            if self.has_outer or self.settings.compress is not None:
                self.edit = " ".join(map(checksum, self.weights.of_piece.values()))
        super().begin_step(schedule)
        self.merged, self._is_together = set(), False

    def next_merge(self) -> tuple[int, int]:
        """After a step: which fragment is merged next, and after how many more steps."""
        assert self.clock.h is not None
        interval, done = self.clock.h // len(self.fragments), self.clock.steps_in_round
        return (done - 1) // interval, -done % interval

    # A fragment's flight.

    def take(self, fragment: int) -> None:
        """Copy the fragment as it is now. Training will go on changing the weights themselves."""
        self.leaving = [index for index in self.fragments[fragment] if index not in self.merged]
        pieces = self.weights.pieces_of(self.leaving)
        with self.weights.local() as local:
            dtype = reduce(torch.promote_types, {local[p].dtype for p in pieces}, torch.float32)
            form: Any = {"dtype": dtype, "device": self.replica.device}
            self.sent = {
                p: local[p].new_empty(local[p].shape, **form).copy_(local[p]) for p in pieces
            }

    @property
    def must_send(self) -> bool:
        """A fragment has just been taken, or was travelling when a checkpoint was saved."""
        return bool(self.sent) and self.journey is None and self.result is None

    def outer_gradients(self) -> tuple[list[Tensor], list[Kept]]:
        """global − local for each travelling piece, and what the compressor has kept for it."""
        g = [self.weights.of_piece[piece].to(own) - own for piece, own in self.sent.items()]
        return g, [self.kept.get(piece, {}) for piece in self.sent]

    def merge(
        self, fragment: int, keep_local: float, vectors: Mapping[Piece, Tensor] | None
    ) -> None:
        """Step the global weights with what has arrived, and move the worker's own towards them."""
        weights, (means, kept) = self.weights, self.result or ([], [])
        mean = dict(zip(self.sent, means, strict=True))
        if self.settings.compress is not None:
            self.kept |= dict(zip(self.sent, kept, strict=True))
            weights.step(mean)
        elif weights.outer:  # the weights themselves travelled, as they do with no fragments
            weights.step({p: (own := weights.of_piece[p]) - mean[p].to(own) for p in mean})
        else:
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
        self._is_together = not keep_local and self.merged.issuperset(self.replica.trainable)
        self.note_sync()
        self.land()

    def wait(self) -> None:
        journey, self.journey = self.journey, None
        if journey:
            self.result = journey.finish()

    def land(self) -> None:
        self.leaving, self.sent, self.journey, self.result = None, {}, None, None

    # The end of a round. In a node, its first rank alone sends the buffers.

    def message(self, indices: Sequence[int], with_buffers: bool) -> Message:
        return super().message(indices, with_buffers and self.replica.leads_worker)

    def integer_buffers(self) -> list[Tensor]:
        return super().integer_buffers() if self.replica.leads_worker else []

    def end_round(self) -> None:
        """New parameters join the last fragment, now that all ranks are known to have them."""
        placed = {index for own in self.fragments for index in own}
        self.fragments[-1] += [index for index in self.agreed if index not in placed]
        self.clock.steps_in_round = 0

    # State.

    def check_group(self, group: Mapping[str, Any]) -> None:
        if self.settings.compress is not None:
            refuse_complex("Compression", self.replica.model, group)

    def grow(self) -> None:
        super().grow()
        if (new := self.weights.grow()) and self._for_frozen:
            self.kept |= self._for_frozen.give_to(self.weights, new)

    def tensors(self) -> Iterable[Tensor]:
        outer = self.weights.outer.state if self.weights.outer else {}
        held = (self.weights.of_piece, outer, self.kept, self.sent)
        return tensors_in([list(own.values()) for own in held])

    def own_parts(self) -> dict[str, Any]:
        replica, weights = self.replica, self.weights
        residuals = {p: own["residual"] for p, own in self.kept.items() if "residual" in own}
        others = {
            name_of(piece): {k: value for k, value in self.kept[piece].items() if k != "residual"}
            for piece in weights.of_piece
            if piece in self.kept
        }
        outer = weights.outer_parts()
        if outer and self._for_frozen:
            frozen = self._for_frozen.outer["state"].items()
            outer["state"] |= {i: own for i, own in frozen if i not in replica.trainable}

        def by_worker(own: Any) -> list[Any]:
            return [own if w == replica.worker else None for w in range(replica.workers)]

        streaming = {
            "settings": self._timing(),
            "fragments": self.fragments,
            "together": self._is_together,
            "merged": sorted(self.merged),
            "global": weights.parts(weights.of_piece),
            "leaving": self.leaving,
            "sent": by_worker(weights.parts(self.sent)),
            "compressor": [
                others if r == replica.overall_rank else None for r in range(replica.overall_size)
            ],
        }
        kept = {index: {"residual": own} for index, own in weights.parts(residuals).items()}
        entries = {"round": asdict(self.clock), "outer": outer, "streaming": streaming}
        return entries | {RESIDUALS: by_worker(kept)}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        if "round" not in saved:
            restart = super().prepare_load(saved)

            def start_a_round() -> None:
                restart()
                self.land()

            return start_a_round
        clock, theirs = self.read_clock(saved), saved.get("streaming", {})
        replica, weights = self.replica, GlobalWeights(self.replica, self.settings.outer)
        if weights.outer and not theirs and len(saved["outer"]["param_groups"]) > 1:
            raise ValueError(
                "The checkpoint's outer optimizer has several groups, and was saved with no "
                "fragments, compression or nodes. It can be loaded only without them."
            )
        loaded = Loaded.of(saved, replica, self.settings.compress is not None)
        kept = loaded.give_to(weights, list(weights.of_piece))
        for_frozen = loaded.without(replica.trainable)
        known = weights.pieces_of(theirs.get("global", ()))
        for piece in known:
            weights.of_piece[piece].copy_(weights.read(theirs["global"][piece.parameter], piece))
        own = theirs["sent"][replica.worker] if theirs.get("leaving") else {}
        sent = {p: weights.read(own[p.parameter], p) for p in weights.pieces_of(own)}

        def complete() -> None:
            weights.take_from_local(weights.of_piece.keys() - known)
            self.land()
            self.clock, self.weights, self.kept, self.sent = clock, weights, kept, sent
            self.leaving, self.merged = snapshot(theirs.get("leaving")), {*theirs.get("merged", ())}
            self._is_together, self._for_frozen = theirs.get("together", True), for_frozen
            if self.can_resume_apart(saved):  # parameters may have joined since they were cut
                self.fragments = snapshot(theirs["fragments"])
            self.agreed = sorted(index for own in self.fragments for index in own)

        return complete

    def can_resume_apart(self, saved: Mapping[str, Any]) -> bool:
        return saved.get("streaming", {}).get("settings") == self._timing()

    def _timing(self) -> dict[str, Any]:
        given = self.settings.fragments
        fragments = given if isinstance(given, tuple) else int(given)
        return {"fragments": fragments, "delay": int(self.settings.delay)}
