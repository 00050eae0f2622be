"""One rank's own pieces, with their mean gradients. This is what a rule sees of a replica."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from course_lib.optimizers.layouts.checks import check_shardable
from course_lib.optimizers.layouts.layout import Layout
from course_lib.optimizers.layouts.parameters import Parameters
from course_lib.optimizers.layouts.pieces import Bucket, Piece
from course_lib.optimizers.rules.masters import SIXTEEN_BITS, Masters


class Owner(Parameters):
    """The parameters under a layout, which has given this rank some pieces of them to update.

    Attributes:
        master_weights: whether 16-bit parameters, if there are any, have them.
        means: during a step, the mean gradient of each owned piece that has one.
        pieces_of: by index, the pieces of a parameter that this rank owns.
    """

    master_weights: bool
    param_dtype: torch.dtype | None

    def __init__(
        self,
        model: nn.Module,
        rank: int,
        world_size: int,
        ranks_per_node: int | None,
        layout: Layout,
    ) -> None:
        super().__init__(model, rank, world_size, ranks_per_node)
        self.layout = layout
        self.masters: Masters | None = None
        self.means: dict[Piece, Tensor] = {}
        self.pieces_of: dict[int, list[Piece]] = {}
        self._addresses: list[int] = []
        self._notices: list[str] = []

    @property
    def stepped(self) -> list[Tensor]:
        """Where every rank owns everything: by index, each parameter, or its master weights."""
        if not self.masters:
            return self.params
        return [self.masters.of_parameter.get(index, p) for index, p in enumerate(self.params)]

    def gradient_of(self, piece: Piece) -> Tensor | None:
        """An owned piece's mean gradient, as a vector. None means that no rank had one."""
        mean = self.means.get(piece)
        return mean.float() if mean is not None and self.has_master(mean) else mean

    def has_master(self, tensor: Tensor) -> bool:
        return self.master_weights and tensor.dtype in SIXTEEN_BITS

    @contextmanager
    def precise(self, weights: Mapping[Piece, Tensor]) -> Iterator[Mapping[Piece, Tensor]]:
        """A block with what the rule should step: `weights`, or their float32 masters.

        Afterwards the masters are rounded to 16 bits, into the weights.
        """
        if not (masters := self.masters):
            yield weights
            return
        masters.follow(weights)
        for index, master in masters.of_parameter.items():
            gradient = self.params[index].grad
            master.grad = None if gradient is None else gradient.float()
        try:
            yield {**weights, **masters.of_piece}
        finally:
            for master in masters.of_parameter.values():
                master.grad = None
        masters.round(weights)

    def check_weights(self) -> None:
        """Notice weights that have been converted or aliased. Either moves them in memory."""
        addresses = [self.slices.get(p, p).data_ptr() for p in self.params]
        if addresses != self._addresses:
            if self.layout.sharded:
                check_shardable(self)
            else:  # no state depends on these buckets, so they can follow the new dtypes
                self.buckets = self._buckets_for(self.trainable)
                self._list_pieces()
            self._addresses = addresses

    def warn_after_step(self, message: str) -> None:
        """A warning can be made an error, so it waits until no other rank needs this one."""
        self._notices.append(message)

    def take_warnings(self) -> list[str]:
        messages, self._notices = self._notices, []
        return messages

    def _assign(self, indices: Sequence[int]) -> list[Bucket]:
        self.trainable = sorted([*self.trainable, *indices])
        self.shapes |= {index: self.params[index].shape for index in indices}
        earlier, new = self.buckets, self._buckets_for(indices)
        self.buckets = [*earlier, *new]
        if earlier:  # each bucket holds up those behind it, so put them in the order that they fill
            self.buckets.sort(key=lambda b: -min(self._places[index] for index in b.indices))
        self._list_pieces()
        self._addresses = [] if self.layout.sharded else [p.data_ptr() for p in self.params]
        self.check_weights()
        return new

    def _list_pieces(self) -> None:
        self.pieces_of = {}
        for piece in self.owned:
            self.pieces_of.setdefault(piece.parameter, []).append(piece)

    def _buckets_for(self, indices: Sequence[int]) -> list[Bucket]:
        # Gradients arrive in about the reverse of the model's order, whatever the groups' order.
        backward_order = sorted(indices, key=self._places.__getitem__)[::-1]
        return [
            bucket for bucket in self.layout.buckets_for(self, backward_order) if any(bucket.sizes)
        ]
