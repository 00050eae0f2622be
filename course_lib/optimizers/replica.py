"""One rank's parameters and their gradients. Nothing here communicates.

A real optimizer has one `Replica`, and a simulated one has a list of them, so the twins share this
arithmetic. A parameter's *index* is its place in the parameter groups, as in `torch.optim`.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.collectives.background import Operation
from course_lib.collectives.nodes import check_ranks_per_node
from course_lib.memory import held_bytes, tensors_in
from course_lib.optimizers import checks
from course_lib.optimizers.arriving import ArrivingWeights
from course_lib.optimizers.exchange import Exchange, StateDict
from course_lib.optimizers.layouts import Bucket, Layout, Piece
from course_lib.optimizers.masters import SIXTEEN_BITS, Masters
from course_lib.optimizers.rule import Entries, Rule
from course_lib.optimizers.shards import Shards
from course_lib.optimizers.units import ByUnit

__all__ = ["Replica"]

Group = dict[str, Any]


class Replica:
    """What one rank has.

    Every exchange may use `gradients`, `weights`, `model`, `device` and the attributes below.
    Rules, layouts and exchanges of buckets may also use `groups`, `group_of`, `buckets`, `owned`,
    `emptiest_ranks`, `as_terms`, `sum_dtype`, `to_mean_`, `keep`, `gradient_of` and
    `warn_after_step`. The rest is for the engine, and may change.

    Attributes:
        rank, world_size: its place in the optimizer's group, and that group's size. If the exchange
            has `ranks_per_node`, they are its place in its node, and the node's size.
        node, nodes: which node it is in, and how many there are.
        overall_rank, overall_size: its place among all the optimizer's ranks, and their number.
        state: what the exchange keeps on this rank between steps. It is a dict, unless the
            exchange has replaced it.
        params, names: by index, the optimizer's parameters and their names in the model.
        trainable: the indices of those that the layout has dealt out.
    """

    def __init__(
        self,
        model: nn.Module,
        params: Iterable[Any] | None,
        rank: int,
        world_size: int,
        build_rule: Callable[["Replica"], Rule],
        exchange: Exchange,
        layout: Layout,
        broadcast_buffers: bool,
        master_weights: bool = False,
    ) -> None:
        checks.check_model(model, exchange.accepts_ddp)
        if not isinstance(master_weights, bool):
            raise TypeError(f"master_weights must be True or False, not {master_weights!r}.")
        checks.check_parts(exchange, layout)
        self.model, self.overall_rank, self.overall_size = model, rank, world_size
        self.world_size = world_size if exchange.ranks_per_node is None else exchange.ranks_per_node
        check_ranks_per_node(self.world_size, world_size)
        (self.node, self.rank), self.nodes = (
            divmod(rank, self.world_size),
            world_size // self.world_size,
        )
        self.exchange, self.layout, self.broadcast_buffers = exchange, layout, broadcast_buffers
        self.groups: list[Group] = []
        self.params: list[Tensor] = []
        self.names: list[str] = []
        self.group_of: list[int] = []
        self.trainable: list[int] = []
        self.buckets: list[Bucket] = []
        self._places: list[int] = []  # each parameter's place in the model
        self._shapes: dict[int, torch.Size] = {}  # as they were dealt out
        self._addresses: list[int] = []
        self._arriving: ArrivingWeights | None = None
        self.master_weights = master_weights
        self.masters: Masters | None = None
        self.shards: Shards | None = None  # at stage 3
        self.slices: Mapping[Tensor, Tensor] = {}  # of the parameters that are not kept whole

        self._means: dict[Piece, Tensor] = {}  # the mean gradients that have arrived
        self._used: set[int] = set()  # the parameters that had a gradient on any rank
        self._seen: dict[int, torch.layout] = {}  # the gradients read since the last census
        self._unscale = 1.0  # what the gradients of master weights are still to be multiplied by
        self._notices: list[str] = []
        self._strays: set[int] = set()
        self.unowned_state: Entries = {}  # loaded for parameters that have no owner, and only kept

        # The parts see this replica weakly, so that its memory is freed as soon as it is dropped.
        self.rule = build_rule(weakref.proxy(self))
        for group in checks.read_groups(model.parameters() if params is None else params):
            self.rule.check_group(group)
            self._list_group(group)
        if isinstance(layout, ByUnit):
            self.shards = Shards(self, layout)
            self.slices = self.shards.slices
        self._deal(self.unfrozen())

    def start(self) -> None:
        """Begin with no state, from the weights as they are now."""
        self.state: Any = StateDict(weakref.proxy(self))
        self.masters = None  # first, so that the old ones are freed
        self.masters = Masters(weakref.proxy(self)) if self.master_weights else None
        self.rule.start()
        self.exchange.start(weakref.proxy(self))
        for group in self.groups:
            self.state.check_group(group)

    # Where weights drift apart, each *worker* has its own. A worker is a node, or else one rank.

    @property
    def worker(self) -> int:
        return self.rank if self.exchange.ranks_per_node is None else self.node

    @property
    def workers(self) -> int:
        return self.world_size if self.exchange.ranks_per_node is None else self.nodes

    @property
    def leads_worker(self) -> bool:
        return self.exchange.ranks_per_node is None or self.rank == 0

    # Parameters.

    @property
    def device(self) -> torch.device:
        return self.params[0].device if self.shards is None else self.shards.device

    @property
    def owned(self) -> list[Piece]:
        return [piece for bucket in self.buckets for piece in bucket.chunks[self.rank]]

    @property
    def has_only_shards(self) -> bool:
        """Whether a gradient that has been reduced is gone from `.grad`, as at ZeRO's stage 2."""
        return self.layout.sharded and self.exchange.takes_gradients

    def weights(self) -> Mapping[str, Tensor]:
        """The trainable parameters, by name."""
        return MappingProxyType({self.names[i]: self.params[i] for i in self.trainable})

    @property
    def stepped(self) -> list[Tensor]:
        """Where every rank owns everything: by index, each parameter, or its master weights."""
        if self.masters is None:
            return self.params
        return [self.masters.of_parameter.get(index, p) for index, p in enumerate(self.params)]

    def unfrozen(self) -> list[int]:
        """The parameters that require a gradient, and have not been dealt out yet."""
        params = enumerate(self.params)
        return [index for index, p in params if index not in self._shapes and p.requires_grad]

    def emptiest_ranks(self) -> list[int]:
        """The ranks, from the one that owns the fewest elements to the one that owns the most."""
        sizes = [bucket.sizes for bucket in self.buckets]
        return sorted(range(self.world_size), key=lambda rank: sum(own[rank] for own in sizes))

    def add_group(self, group: Group) -> None:
        """Take in a group that has been checked. Its parameters are dealt out afterwards."""
        self._list_group(group)
        self.rule.add_group(group)
        self.state.grow()

    def deal_out(self, indices: Sequence[int], saved: Entries) -> list[Bucket]:
        """Start to train these parameters too, with any `saved` state. Returns their buckets."""
        for number in {self.group_of[index] for index in indices}:
            self.rule.check_group(self.groups[number])
            self.state.check_group(self.groups[number])
        buckets = self._deal(indices)
        if self.masters is not None:
            self.masters.grow()
        self.rule.add_pieces([piece for b in buckets for piece in b.chunks[self.rank]], saved)
        self.unowned_state = {i: own for i, own in self.unowned_state.items() if i not in saved}
        self.state.grow()
        return buckets

    def check_weights(self) -> None:
        """Notice weights that have been converted or aliased. Either moves them in memory."""
        addresses = [self.slices.get(p, p).data_ptr() for p in self.params]
        if addresses != self._addresses:
            if self.layout.sharded:
                checks.check_shardable(self.params, self.names, self._shapes, self.buckets)
            else:  # no state depends on these buckets, so they can follow the new dtypes
                self.buckets = self._buckets_for(self.trainable)
            self._addresses = addresses

    def flat_weights(self) -> dict[int, Tensor]:
        """The whole trainable parameters as vectors: views, or copies of strided ones."""
        whole = [index for index in self.trainable if self.params[index] not in self.slices]
        return {index: self.params[index].detach().contiguous().view(-1) for index in whole}

    def weights_of(
        self, pieces: Iterable[Piece], flat: Mapping[int, Tensor] | None = None
    ) -> dict[Piece, Tensor]:
        """A vector for each of these owned pieces. `flat` is the result of `flat_weights()`."""
        flat = self.flat_weights() if flat is None else flat
        return {
            piece: piece.take(flat[index])
            if (index := piece.parameter) in flat
            else self.slices[self.params[index]]
            for piece in pieces
        }

    def receive_weights(self, gathers: Sequence[tuple[Operation[None], Bucket]]) -> None:
        """Start these gathers of new weights. Whoever reads a weight will wait for its own."""
        filling = [(gather, [self.params[i] for i in b.indices]) for gather, b in gathers]
        torch.autograd.graph.increment_version([p for _, params in filling for p in params])
        self._arriving = ArrivingWeights(self.model, filling)

    def wait_for_weights(self) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving is not None:
            arriving.wait_for_all()

    # Gradients on their way out.

    def gradients(self) -> Mapping[str, Tensor]:
        """The trainable parameters' `.grad`, by name, leaving out those that have none.

        In an exchange's `reduce`, every rank gets the same names: where only some ranks used a
        parameter, the others have been given zeros. Change the tensors in place: the mapping is
        read-only, because a new entry would not reach the parameter.
        """
        pairs = ((self.names[index], self.params[index].grad) for index in self.trainable)
        return MappingProxyType({name: g for name, g in pairs if g is not None})

    def read_gradients(self, indices: Iterable[int]) -> dict[int, Tensor]:
        """These parameters' gradients as vectors. A missing or sparse one counts as zero."""
        vectors = {}
        for index in indices:
            p, gradient = self.params[index], self.params[index].grad
            if gradient is not None:
                self._seen[index] = gradient.layout
            if gradient is None or gradient.layout != torch.strided:
                gradient = p.new_zeros(p.shape)
            vectors[index] = gradient.detach().to(p.dtype).contiguous().view(-1)
        return vectors

    def take_gradients(self, indices: Iterable[int]) -> dict[int, Tensor]:
        """As `read_gradients`, but the parameters let go of them, so they are freed once sent."""
        vectors = self.read_gradients(indices)
        for index in vectors:
            self.params[index].grad = None
        return vectors

    def gradients_seen(self) -> dict[int, torch.layout]:
        """For the census: each gradient that this rank has had since the last one."""
        now = {i: g.layout for i in self.trainable if (g := self.params[i].grad) is not None}
        seen, self._seen = now | self._seen, {}
        return seen

    def as_terms(self, gradients: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """What this rank sends to be summed: usually the gradients themselves, and not copies."""
        return {
            index: g if (scale := self.term_scale(g.dtype)) == 1 else g / scale
            for index, g in gradients.items()
        }

    def to_mean_(self, total: Tensor) -> Tensor:
        """In place: turn the sum of all ranks' `as_terms` into the mean of their gradients."""
        divisor = self.divisor(total.dtype)
        return total if divisor == 1 else total.div_(divisor)

    def divisor(self, dtype: torch.dtype) -> float:
        """What `to_mean_` divides by."""
        return self.world_size / self.term_scale(dtype)

    def term_scale(self, dtype: torch.dtype) -> int:
        """What a gradient is divided by before the sum.

        float16 ends at 65,504, so three gradients of 30,000 have a mean but no sum. The factor is a
        power of two, so it changes no digit of a number above about N · 6e-5.
        """
        return headroom(self.overall_size) if self.sum_dtype(dtype) == torch.float16 else 1

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What the ranks' gradients are added in, if they travel in `dtype`."""
        return torch.float32 if self.master_weights and dtype in SIXTEEN_BITS else dtype

    # Gradients that have come back.

    def keep(self, bucket: Bucket, means: Sequence[Tensor]) -> None:
        """Keep the mean gradient of each piece that this rank owns in `bucket`.

        If several backward passes are reduced before a step, their means add up here.
        """
        for piece, mean in zip(bucket.chunks[self.rank], means, strict=True):
            mean = mean.to(self.params[piece.parameter].dtype)  # it may have been added in float32
            self._means[piece] = self._means[piece].add_(mean) if piece in self._means else mean

    def mark_used(self, used: set[int]) -> None:
        """A reduction has ended, and the parameters in `used` had a gradient on some rank."""
        if self.layout.sharded:
            self._used |= used
        for index in () if self.layout.sharded else self.trainable:
            if index not in used:
                self.params[index].grad = None
            elif self.params[index].grad is None:
                self.params[index].grad = torch.zeros_like(self.params[index])
        self.check_unused(set(self.trainable) - used)

    def check_unused(self, unused: set[int]) -> None:
        """A parameter may have had no gradient because the model no longer has it."""
        if unused := unused - self._strays:
            self._strays |= checks.warn_of_strays(self, unused)

    def means_to_grad(self) -> None:
        """A rank that owns everything has whole gradients, so they can go back into `.grad`."""
        while self._means and not self.layout.sharded:
            piece, mean = self._means.popitem()
            self.add_to_grad(piece.parameter, mean)

    def add_to_grad(self, index: int, vector: Tensor) -> None:
        """Make `vector` a parameter's `.grad`, and add in any that it has."""
        p = self.params[index]
        gradient = vector.view(p.shape)
        if not p.is_contiguous():  # fused optimizers need a gradient in its parameter's layout
            gradient = torch.empty_like(p).copy_(gradient)
        p.grad = gradient if p.grad is None else gradient.add_(p.grad)

    def gradient_of(self, piece: Piece) -> Tensor | None:
        """An owned piece's mean gradient, as a vector. None means that no rank had one."""
        mean = self._means.get(piece) if piece.parameter in self._used else None
        return self.widen(mean) if mean is not None and self._has_master(mean) else mean

    def widen(self, gradient: Tensor) -> Tensor:
        """A 16-bit gradient as its master weights need it: in float32, with no loss scale."""
        return gradient.float() if self._unscale == 1 else gradient.float().mul_(self._unscale)

    def has_overflowed(self) -> Tensor:
        """Whether any gradient that this rank holds has an inf or a NaN."""
        dense = [g for g in self._held_gradients() if not g.is_sparse]
        finite = [g.isfinite().all().to(self.device) for g in dense]
        return ~torch.stack([torch.ones((), dtype=torch.bool, device=self.device), *finite]).all()

    def unscale(self, scale: float, later: bool) -> None:
        """Divide the gradients by a loss scale. `later`: for master weights, only in float32."""
        self._unscale = 1 / scale if later else 1.0
        for gradient in self._held_gradients():
            if not (later and self._has_master(gradient)):
                gradient.mul_(1 / scale)

    def share_of_mean(self, p: Tensor) -> Tensor:
        """This rank's part of p's mean gradient, in float32 or better. The ranks' parts add up."""
        if not any(p is own for own in self.params):
            raise ValueError("full_gradient() takes one of this optimizer's own parameters.")
        share = p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
        if p.grad is not None:
            share.add_(p.grad.detach()).div_(self.overall_size)
        if self.has_only_shards:
            for piece in (piece for piece in self._means if self.params[piece.parameter] is p):
                own = self._means[piece].to(share.dtype) / self.nodes
                piece.put(share.view(-1), piece.take(share.view(-1)) + own)
        return share.mul_(self._unscale) if self._has_master(p) else share

    def norm(self, norm_type: float) -> Tensor:
        """The norm of the gradients that this rank's update will use, in float32 or better."""
        gradients = list(self.gradients().values())
        if self.layout.sharded:  # in the parameters' order, so that buckets do not change the sum
            gradients = [self._means[p] for p in sorted(self._means, key=lambda p: p.parameter)]
        precise = any(p.dtype in (torch.float64, torch.complex128) for p in self.params)
        dtype = torch.float64 if precise else torch.float32
        norms = [
            torch.linalg.vector_norm(
                self.widen(g) if self._has_master(g) else g,
                norm_type,
                dtype=torch.promote_types(g.dtype, dtype),
            )
            for g in gradients
            if g.numel() and not g.is_sparse
        ]
        # A rank may own nothing. Its zero is made on the device, since a copy to a GPU would wait.
        norms = norms or [torch.zeros((), dtype=dtype, device=self.device)]
        together = torch.stack([norm.to(self.device) for norm in norms])
        return torch.linalg.vector_norm(together, norm_type)

    def clip(self, norm: Tensor, max_norm: float) -> None:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
        for gradient in self._held_gradients():
            gradient.mul_(scale.to(gradient.device))

    def drop_means(self) -> None:
        self._means, self._used, self._seen, self._unscale = {}, set(), {}, 1.0

    def zero_grad(self, set_to_none: bool) -> None:
        self.drop_means()
        for p in self.params:
            if p.grad is not None:
                p.grad = None if set_to_none or self.has_only_shards else p.grad.detach().zero_()

    # Reporting.

    def warn_after_step(self, message: str) -> None:
        """A warning can be made an error, so it waits until no other rank needs this one."""
        self._notices.append(message)

    def take_warnings(self) -> list[str]:
        messages, self._notices = self._notices, []
        return messages

    def everything(self) -> dict[str, Tensor]:
        """The model's parameters, and any others that the optimizer was given, by name."""
        return dict(self.model.named_parameters()) | dict(zip(self.names, self.params, strict=True))

    def memory(self) -> dict[str, int]:
        slices = () if self.shards is None else self.shards.tensors()
        masters = () if self.masters is None else self.masters.tensors()
        return {
            "parameters": held_bytes(*self.everything().values(), *slices),
            "gradients": held_bytes(*(g for g in self._held_gradients() if not g.is_sparse)),
            "state": held_bytes(*tensors_in(self.rule.state), *self.state.tensors(), *masters),
        }

    def _has_master(self, tensor: Tensor) -> bool:
        return self.master_weights and tensor.dtype in SIXTEEN_BITS

    def _held_gradients(self) -> list[Tensor]:
        return [*(p.grad for p in self.params if p.grad is not None), *self._means.values()]

    def _list_group(self, group: Group) -> None:
        for p, (place, name) in zip(
            group["params"], checks.locate(self.model, group, len(self.params)), strict=True
        ):
            self.params.append(p)
            self.names.append(name)
            self.group_of.append(len(self.groups))
            self._places.append(place)
        self.groups.append(group)

    def _deal(self, indices: Sequence[int]) -> list[Bucket]:
        self.trainable = sorted([*self.trainable, *indices])
        self._shapes |= {index: self.params[index].shape for index in indices}
        earlier, new = self.buckets, self._buckets_for(indices)
        self.buckets = [*earlier, *new]
        if earlier:  # each bucket holds up those behind it, so put them in the order that they fill
            self.buckets.sort(key=lambda b: -min(self._places[index] for index in b.indices))
        self._addresses = [] if self.layout.sharded else [p.data_ptr() for p in self.params]
        self.check_weights()
        return new

    def _buckets_for(self, indices: Sequence[int]) -> list[Bucket]:
        # Gradients arrive in about the reverse of the model's order, whatever the groups' order.
        backward_order = sorted(indices, key=self._places.__getitem__)[::-1]
        return [bucket for bucket in self.layout.deal(self, backward_order) if any(bucket.sizes)]


def hyperparameters(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def headroom(world_size: int) -> int:
    """The least power of two that is at least `world_size`."""
    return 1 << (world_size - 1).bit_length()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give one of the model's parameters or buffers new values."""
    if 0 in tensor.stride():  # an expanded tensor cannot be written to
        tensor.data = values.to(tensor, copy=True)
    elif isinstance(tensor, nn.Parameter):
        tensor.detach().copy_(values)
    else:
        # Batch normalization saves its buffers for backward, though in training it never reads
        # them. A write that autograd saw would spoil a graph that another optimizer still needs.
        tensor.data.copy_(values)
