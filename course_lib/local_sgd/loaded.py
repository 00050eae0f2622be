"""What a checkpoint has for each parameter's outer step, and how a rank takes its pieces."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from course_lib.compression.compressor import Kept
from course_lib.compression.feedback import mean_of_kept
from course_lib.local_sgd.global_weights import GlobalWeights
from course_lib.optimizers import Piece, Replica
from course_lib.optimizers.saved import RESIDUALS, snapshot


@dataclass(frozen=True)
class Loaded:
    outer: dict[str, Any]  # the outer optimizer's state dict
    residuals: Sequence[Mapping[int, Any]]  # this worker's, or those whose mean it is to take
    compressor: Mapping[str, Kept]  # whatever else the compressor keeps, by the name of a piece

    @classmethod
    def of(cls, saved: Mapping[str, Any], replica: Replica, compresses: bool) -> Self:
        outer, by_worker = saved["outer"] or {"state": {}}, saved.get(RESIDUALS)
        if not (compresses and by_worker):
            return cls(outer, [{}], {})
        by_rank, n = saved["streaming"]["compressor"], replica.overall_size // replica.workers
        has_same_pieces = len(by_rank) == n * len(by_worker)
        compressor = by_rank[replica.overall_rank % len(by_rank)] if has_same_pieces else {}
        fits = len(by_worker) == replica.workers
        return cls(outer, [by_worker[replica.worker]] if fits else by_worker, compressor)

    def give_to(self, weights: GlobalWeights, pieces: Sequence[Piece]) -> dict[Piece, Kept]:
        """Load the outer state of these pieces, and return what the compressor keeps for them."""
        if weights.outer:
            weights.load_outer(self.outer, pieces)
        kept, device = {}, weights.replica.device
        for piece in pieces:
            kept[piece] = snapshot(self.compressor.get(name_of(piece), {}), device)
            if piece.parameter in self.residuals[0]:
                saved = [own[piece.parameter]["residual"] for own in self.residuals]
                kept[piece] |= mean_of_kept([{"residual": weights.read(e, piece)} for e in saved])
        return {piece: own for piece, own in kept.items() if own}

    def without(self, indices: Container[int]) -> "Loaded":
        """A copy of what is there for the other parameters, which may yet be unfrozen."""

        def others(entries: Mapping[Any, Any]) -> Any:
            pairs = entries.items()
            return snapshot({k: v for k, v in pairs if int(str(k).split()[0]) not in indices})

        outer = {"state": others(self.outer["state"])}
        return Loaded(outer, list(map(others, self.residuals)), others(self.compressor))


def name_of(piece: Piece) -> str:
    """A rank's pieces of one parameter differ in shape."""
    return f"{piece.parameter} {'x'.join(map(str, piece.shape))}"
