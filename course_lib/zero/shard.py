"""What a `Zero` rank does alone: keep its shard of the gradient, and update its own weights.

The inner optimizer is built over *pieces*: views of the parameters' elements that this rank owns.
It never sees the rest, so it keeps no state for them.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from course_lib.optimizers.averaging import to_mean_
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.checkpoint import snapshot
from course_lib.optimizers.inner import InnerReplica
from course_lib.optimizers.replica import Seat
from course_lib.zero import checkpoint
from course_lib.zero.layout import (
    Partition,
    Piece,
    default_bucket_bytes,
    fit_cache,
    lay_out,
    pieces_of,
)
from course_lib.zero.probe import check_can_be_sharded

__all__: list[str] = []


class Shard(InnerReplica):
    state_differs = True
    step_reads_grad = False

    def __init__(
        self,
        seat: Seat,
        optimizer_class: type[Optimizer],
        stage: int,
        partition: Partition,
        bucket_bytes: float | None,
        **keywords: Any,
    ) -> None:
        _check_settings(stage, partition)
        super().__init__(seat, stage=stage, partition=partition, bucket_bytes=bucket_bytes)
        self.stage, self.reduces_in_backward = stage, stage == 2
        if bucket_bytes is None:
            bucket_bytes = default_bucket_bytes(sum(self.params[i].nbytes for i in self.trainable))
        self.buckets = lay_out(
            self.params, self.backward_order, partition, bucket_bytes, self.world_size
        )
        owned = [piece for b in self.buckets for piece in pieces_of(b, self.params, self.rank)]
        self.owned = {piece.parameter: piece for piece in sorted(owned)}
        self.pieces = [
            cut
            for index, piece in self.owned.items()
            for cut in (fit_cache(piece, self.params[index]) if partition == "flat" else [piece])
        ]
        self.mean: dict[int, Tensor] = {}  # the mean gradient of what is owned, by parameter
        self.used: set[int] = set()
        self.unowned_state: dict[int, Any] = {}  # loaded for frozen parameters, and only kept
        is_cut = self.world_size > 1 or len(self.pieces) > len(self.owned)
        check_can_be_sharded(optimizer_class, keywords, self.groups, partition, is_cut)
        self.wrap(optimizer_class, keywords, self._views(self.flat_weights()))

    def start(self) -> None:
        self.tensors = self._views(self.flat_weights())
        super().start()

    def gradients_to_send(self, bucket: Bucket) -> list[Tensor]:
        """Stage 2 lets go of them, so they are freed once sent. Stage 1 keeps them in `.grad`."""
        if self.stage == 2:
            return self.take_gradients(bucket)
        return self.as_terms(self.read_gradients(bucket))

    def keep(self, bucket: Bucket, totals: Sequence[Tensor]) -> None:
        """Keep the mean, from the sum over ranks of each piece that is owned in `bucket`.

        At stage 2 several backward passes add up here. At stage 1 they add up in `.grad`.
        """
        indices = [index for index in bucket.indices if index in self.owned]
        for index, total in zip(indices, totals, strict=True):
            mean = to_mean_(total, self.world_size)
            adds_up = self.stage == 2 and index in self.mean
            self.mean[index] = self.mean[index].add_(mean) if adds_up else mean

    def lengths(self, bucket: Bucket) -> list[int]:
        """Of the pieces that are owned in `bucket`."""
        return [self.owned[index].numel for index in bucket.indices if index in self.owned]

    def settle(self, used: set[int]) -> None:
        self.used = self.used | used if self.stage == 2 else used

    def update_own(self, weights: Mapping[int, Tensor]) -> None:
        """Step the elements of `weights` that this rank owns, and use up their gradient."""
        self._warn_if_state_was_asked_for()
        for piece, (index, tensor) in zip(self.pieces, self.tensors, strict=True):
            tensor.data = self._view(piece, weights[index])
            if index in self.used:
                start = piece.start - self.owned[index].start
                tensor.grad = self.mean[index][start : start + piece.numel].view(tensor.shape)
        try:
            self.update()
        finally:
            for _, tensor in self.tensors:
                tensor.grad = None
        self.mean, self.used = {}, set()

    def store(self, weights: Mapping[int, Tensor]) -> None:
        super().store(weights)
        for index, tensor in self.tensors:
            if not self.params[index].is_contiguous():
                tensor.data = tensor.clone()  # a view would keep the whole copy alive

    def gradients(self) -> list[Tensor]:
        return list(self.mean.values())

    def share_of_mean(self, p: Tensor) -> Tensor:
        """At stage 2, what has been reduced is no longer in any rank's `.grad`."""
        share = super().share_of_mean(p)
        for index, mean in self.mean.items() if self.stage == 2 else ():
            if self.params[index] is p:
                share.view(-1)[self.owned[index].start : self.owned[index].stop] += mean
        return share

    def held_gradients(self) -> list[Tensor]:
        return [*super().held_gradients(), *self.mean.values()]

    def held_parameters(self) -> Iterable[Tensor]:
        return [*super().held_parameters(), *(tensor for _, tensor in self.tensors)]

    def zero_grad(self, set_to_none: bool) -> None:
        super().zero_grad(set_to_none or self.stage == 2)
        self.mean, self.used = {}, set()

    def local_state(self) -> dict[str, Any]:
        states = [(index, self.state[t]) for index, t in self.tensors if self.state.get(t)]
        return {
            "state": checkpoint.join(snapshot(states), self.params) | snapshot(self.unowned_state)
        }

    def merge(self, local_states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        states = [entry for own in local_states for entry in own["state"].items()]
        return {"state": checkpoint.join(states, self.params)}

    def share_of(self, place: int, state: Mapping[str, Any]) -> Mapping[str, Any]:
        index = self.pieces[place].parameter
        return checkpoint.cut(state, self.pieces[place], self.params[index], self.names[index])

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        load_pieces = super().prepare_load(checkpoint)
        unowned = [i for i, p in enumerate(self.params) if i in self.frozen or not p.numel()]
        state = checkpoint["state"] if self.rank == 0 else {}
        kept = snapshot({index: state[index] for index in unowned if index in state})

        def complete() -> None:
            load_pieces()
            self.unowned_state = kept

        return complete

    def _warn_if_state_was_asked_for(self) -> None:
        """`state[p]` makes an empty entry, as it does in any optimizer, and so leaves a trace."""
        asked = [i for i, p in enumerate(self.params) if self.state.pop(p, None) is not None]
        if asked:
            warnings.warn(
                f"optimizer.state[{self.names[asked[0]]}] was read or edited, but under Zero it is "
                "empty and the step ignores it: a rank keeps state only for the pieces that it "
                "owns. Read the state with state_dict(all_ranks=True), and set it with "
                "load_state_dict().",
                RuntimeWarning,
                stacklevel=2,
            )

    def _views(self, weights: Mapping[int, Tensor]) -> list[tuple[int, Tensor]]:
        return [(p.parameter, self._view(p, weights[p.parameter])) for p in self.pieces]

    def _view(self, piece: Piece, flat: Tensor) -> Tensor:
        """A piece that is a whole tensor keeps its shape, which some optimizers need."""
        if piece.numel == flat.numel():
            return flat.view(self.params[piece.parameter].shape)
        return flat[piece.start : piece.stop]


def _check_settings(stage: int, partition: str) -> None:
    if stage not in (1, 2):
        raise ValueError(f"stage must be 1 or 2, not {stage!r}. For stage 3, use PyTorch's FSDP.")
    if partition not in ("flat", "tensor"):
        raise ValueError(f'partition must be "flat" or "tensor", not {partition!r}.')
