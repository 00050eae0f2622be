"""A local-SGD rank as the engine sees it: the state that it counts, saves and loads.

A checkpoint has "round", which is the clock, and "outer", the outer optimizer's state dict or None.
If the weights are streamed, it also has "residuals" and "streaming", and docs/checkpoints.md lists
what is in those. Otherwise the global weights are the "anchors" in "outer".

It has a travelling fragment as it left, and not as it arrived. So saving waits for no fragment, and
the twins hold the same state at every step.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from course_lib.local_sgd.global_weights import GlobalWeights
from course_lib.local_sgd.loaded import Loaded, name_of
from course_lib.local_sgd.rank import LocalSGDRank
from course_lib.local_sgd.syncing import Clock
from course_lib.memory import tensors_in
from course_lib.optimizers.exchanges.state import ExchangeState
from course_lib.optimizers.guards.model import refuse_complex
from course_lib.optimizers.saved import RESIDUALS, only_at, snapshot


class LocalSGDState(LocalSGDRank, ExchangeState):
    differs = reads_stored = True

    def check_group(self, group: Mapping[str, Any]) -> None:
        if self.settings.compress is not None:
            refuse_complex("Compression", self.replica.model, group)

    def tensors(self) -> Iterable[Tensor]:
        outer = self.weights.outer.state if self.weights.outer else {}
        held = (self.weights.of_piece, outer, self.kept, self.sent)
        return tensors_in([list(own.values()) for own in held])

    def own_parts(self) -> dict[str, Any]:
        replica, weights, outer = self.replica, self.weights, self.weights.outer_parts()
        if outer and self.for_frozen:
            frozen = self.for_frozen.outer["state"].items()
            outer["state"] |= {i: own for i, own in frozen if i not in replica.trainable}
        if self.settings.streams:
            return {"round": asdict(self.clock), "outer": outer} | self._streaming_parts()
        if outer and weights.outer:  # its state is then numbered as in its own state dict
            places = enumerate(weights.outer_order)
            outer = {
                "state": {n: outer["state"][i] for n, i in places if i in outer["state"]},
                "param_groups": weights.outer.state_dict()["param_groups"],
                "anchors": weights.parts(weights.of_piece),
            }
        return {"round": asdict(self.clock), "outer": outer}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        if "round" not in saved:
            warnings.warn(
                "This is a plain optimizer's checkpoint. Every rank takes its state, and a new "
                f"round starts from step {self.clock.steps_done}: set that with start_step=.",
                stacklevel=2,
            )
            return self._start_a_round
        replica, weights = self.replica, self.new_global_weights()
        clock, theirs = Clock(**snapshot(saved["round"])), saved.get("streaming", {})
        is_together = theirs.get("together", not clock.steps_in_round)
        self._check_can_resume(saved, is_together)
        if saved["outer"] and not theirs:
            saved = {**saved, "outer": _by_parameter(saved["outer"], weights)}

        loaded = Loaded.of(saved, replica, self.settings.compress is not None)
        kept = loaded.give_to(weights, list(weights.of_piece))
        for_frozen = loaded.without(replica.trainable)
        stored = theirs["global"] if theirs else loaded.outer.get("anchors", {})
        known = weights.pieces_of(stored)
        for piece in known:
            weights.of_piece[piece].copy_(weights.read(stored[piece.parameter], piece))
        own = theirs["sent"][replica.worker] if theirs.get("leaving") else {}
        sent = {p: weights.read(own[p.parameter], p) for p in weights.pieces_of(own)}

        def complete() -> None:
            weights.take_from_local(weights.of_piece.keys() - known)
            self.land()
            self.clock, self.weights, self.kept, self.sent = clock, weights, kept, sent
            self.leaving, self.merged = snapshot(theirs.get("leaving")), {*theirs.get("merged", ())}
            self.is_together, self.for_frozen = is_together, for_frozen
            if theirs and theirs["settings"] == self._timing():  # parameters may have joined since
                self.fragments = snapshot(theirs["fragments"])
            self.agreed = sorted(index for own in self.fragments for index in own)

        return complete

    def _streaming_parts(self) -> dict[str, Any]:
        replica, weights = self.replica, self.weights
        residuals = {p: own["residual"] for p, own in self.kept.items() if "residual" in own}
        others = {
            name_of(piece): {k: value for k, value in self.kept[piece].items() if k != "residual"}
            for piece in weights.of_piece
            if piece in self.kept
        }
        streaming = {
            "settings": self._timing(),
            "fragments": self.fragments,
            "together": self.is_together,
            "merged": sorted(self.merged),
            "global": weights.parts(weights.of_piece),
            "leaving": self.leaving,
            "sent": only_at(replica.worker, replica.workers, weights.parts(self.sent)),
            "compressor": only_at(replica.overall_rank, replica.overall_size, others),
        }
        kept = {index: {"residual": own} for index, own in weights.parts(residuals).items()}
        return {"streaming": streaming, RESIDUALS: only_at(replica.worker, replica.workers, kept)}

    def _start_a_round(self) -> None:
        self.clock.steps_in_round = 0
        self.is_together |= not self.settings.streams
        self.land()

    def _check_can_resume(self, saved: Mapping[str, Any], is_together: bool) -> None:
        N = len(saved["ranks"])
        if not is_together and self.replica.workers != N:
            workers = "ranks" if self.replica.exchange.inner is None else "nodes"
            raise ValueError(
                f"The checkpoint was saved in mid-round, when its {N} {workers} had different "
                f"weights, so {self.replica.workers} cannot resume it. Load it on {N}, call "
                "synchronize(), and save again."
            )
        if not is_together and saved.get("streaming", {}).get("settings") != self._timing():
            raise ValueError(
                "The checkpoint was saved in mid-round, with other settings of fragments, delay, "
                "compress or ranks_per_node. Load it with those, call synchronize(), and save "
                "again."
            )
        if (saved["outer"] is None) != (self.weights.outer is None):
            has = "has no" if saved["outer"] is None else "has an"
            raise ValueError(
                f"The checkpoint {has} outer optimizer. Give outer= as it was given then."
            )

    def _timing(self) -> dict[str, Any] | None:
        """The settings that decide when the weights travel, if they are streamed."""
        given = self.settings.fragments
        fragments = given if isinstance(given, tuple) else int(given)
        timing = {"fragments": fragments, "delay": int(self.settings.delay)}
        return timing if self.settings.streams else None


def _by_parameter(outer: Mapping[str, Any], weights: GlobalWeights) -> dict[str, Any]:
    """An outer optimizer's own state dict, with its state keyed by parameter index."""
    if not weights.replica.layout.sharded:
        order = weights.outer_order
        return {**outer, "state": {order[place]: own for place, own in outer["state"].items()}}
    if len(outer["param_groups"]) > 1:
        raise ValueError(
            "The checkpoint's outer optimizer has several groups, and was saved with no nodes. It "
            "can be loaded only without them."
        )
    return dict(outer)
