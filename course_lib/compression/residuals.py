"""What the compressor keeps on one rank of `DataParallelOptimizer`, by parameter index.

A bucket is compressed during backward, before anyone knows whether the step will be taken, or what
the loss scale is. So its new residual is only *pending* until the step. And the old residual is
added at the loss scale that the last step leads us to expect. If that was not quite right, the
difference stays in the new residual, so nothing is lost.

Its checkpoint adds "residuals": for each rank, what is kept, with no loss scale.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from course_lib.compression.compressor import Kept
from course_lib.compression.decoded import DecodedGradient, Pending, norm_of
from course_lib.compression.feedback import Result, mean_of_kept
from course_lib.memory import tensors_in
from course_lib.optimizers import Bucket, ExchangeState, Replica
from course_lib.optimizers.exchanges.exchange import Gradients
from course_lib.optimizers.gradients.sharded import held_by
from course_lib.optimizers.guards.model import refuse_complex
from course_lib.optimizers.saved import RESIDUALS, snapshot

_RESIDUAL = "residual"
_SURPRISE = 4  # how many times too large the expected loss scale may turn out to be


class Residuals(ExchangeState):
    differs = listed_by_rank = reads_stored = True

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.kept: dict[int, Kept] = {}
        self._pending: dict[int, Pending] = {}  # of the gradients that have been put in `.grad`
        self._expected_scale = 1.0

    def check_group(self, group: Mapping[str, Any]) -> None:
        refuse_complex("Compression", self.replica.model, group)

    def prepare(
        self, bucket: Bucket, gradients: Gradients
    ) -> tuple[list[Tensor], list[Kept], Callable[[Result], None]]:
        """A bucket's gradients, what is kept for them, and a function that takes the result.

        A gradient may be compressed several times before a step, as each micro-batch is. Only the
        first time has the old residual, and what the others leave out is added to the new one.
        """
        params, scale = self.replica.params, self._scale_now()
        helds = {
            i: held for i in gradients if params[i].numel() and (held := held_by(params[i].grad))
        }
        earlier = {i: held.note or self._pending.get(i) for i, held in helds.items()}
        kept = [
            _without_residual(own.kept)
            if own and own.kept is not None
            else _scaled(self.kept.get(i, {}), scale)
            for i, own in earlier.items()
        ]

        def take(result: Result) -> None:
            means = dict(zip(helds, result[0], strict=True))
            for (index, held), new in zip(helds.items(), result[1], strict=True):
                own, carried = earlier[index], scale
                if own and own.kept is not None:
                    carried = own.carried
                    if _RESIDUAL in new:
                        new[_RESIDUAL] += own.kept[_RESIDUAL]
                held.note = Pending(new, carried) if held.is_awaited else None
            self.replica.keep(bucket, [means.get(i, g).reshape(-1) for i, g in gradients.items()])

        return [gradients[index].view(params[index].shape) for index in helds], kept, take

    def as_grad(self, index: int, mean: Tensor, note: Pending | None) -> Tensor:
        if note is None:
            return mean
        self._pending[index] = note
        return DecodedGradient.of(mean, note)

    def note_of(self, gradient: Tensor | None) -> Pending | None:
        return gradient.pending if isinstance(gradient, DecodedGradient) else None

    def unscale(self, scale: float, overflowed: bool) -> None:
        self._expected_scale = scale / 2 if overflowed else scale
        if not overflowed:
            self._divide_pending(scale)

    def forget_gradients(self) -> None:
        self._pending = {}

    def commit(self) -> None:
        """The step is being taken. A gradient that has been discarded leaves no residual."""
        if not self.replica.is_unscaled:
            self.unscale(1.0, overflowed=False)
        for index, own in self._pending.items():
            p = self.replica.params[index]
            if p.grad is None or own.kept is None:
                continue
            if own.unclipped is not None and _RESIDUAL in own.kept:
                own.kept[_RESIDUAL] *= (norm_of(p.grad) / own.unclipped).nan_to_num(1).clamp(max=1)
            self.kept[index], own.kept = own.kept, None
            p.grad.__class__ = Tensor

    def tensors(self) -> Iterable[Tensor]:
        return tensors_in([self.kept, [own.kept for own in self._pending.values()]])

    def own_parts(self) -> dict[str, Any]:
        return {RESIDUALS: dict(sorted(self.kept.items()))}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        replica, by_rank = self.replica, saved.get(RESIDUALS, [{}])
        if len(by_rank) == replica.world_size:
            by_rank = [by_rank[replica.rank]]
        kept = {
            index: mean_of_kept([snapshot(own[index], replica.device) for own in by_rank])
            for index in by_rank[0]
        }

        def complete() -> None:
            self.kept, self._pending = kept, {}

        return complete

    def _scale_now(self) -> float:
        return 1.0 if self.replica.is_unscaled else self._expected_scale

    def _divide_pending(self, scale: float) -> None:
        for index, own in self._pending.items():
            if own.unclipped is not None and scale != 1:
                own.unclipped = None  # a look at the scaled norm was only for logging
            if own.kept is None or _RESIDUAL not in own.kept or own.carried == scale == 1:
                continue
            old, share = self.kept.get(index, {}).get(_RESIDUAL), own.carried / scale
            if old is not None and share > _SURPRISE:
                raise RuntimeError(
                    f"The loss scale has fallen from {own.carried:g} to {scale:g}, so this "
                    "gradient has far too much of compression's residuals in it. Nothing has been "
                    "stepped. Call zero_grad(), and run backward again."
                )
            own.kept, own.carried = _scaled(own.kept, 1 / scale), 1.0
            if old is not None and share != 1:
                own.kept[_RESIDUAL] = own.kept[_RESIDUAL].add(old, alpha=1 - share)


def _scaled(kept: Kept, scale: float) -> Kept:
    is_needed = scale != 1 and _RESIDUAL in kept
    return kept | {_RESIDUAL: kept[_RESIDUAL] * scale} if is_needed else kept


def _without_residual(kept: Kept) -> Kept:
    return {key: value for key, value in kept.items() if key != _RESIDUAL}
