"""One rank's model and optimizer state: all that a rank does without communicating.

A real optimizer has one `Replica`, and a simulated one has a list of them, so the twins share this
arithmetic. A parameter's *index* is its place in the parameter groups, as in `torch.optim`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.memory import held_bytes, tensors_in
from course_lib.optimizers import census
from course_lib.optimizers.averaging import as_term
from course_lib.optimizers.buckets import Bucket
from course_lib.optimizers.checkpoint import snapshot

__all__: list[str] = []

Group = dict[str, Any]


@dataclass(frozen=True)
class Seat:
    """What every replica is built from."""

    model: nn.Module
    params: Iterable[Any] | None  # tensors or groups, as for `torch.optim`; None is the model's
    rank: int
    world_size: int


class Replica:
    """Subclasses add the optimizer's state, and the update."""

    accepts_ddp = False
    watches_backward = True  # so that it knows when gradients need reducing again
    reduces_in_backward = False
    needs_own_gradients = False  # and so would be wrong if something else averaged them first
    step_reads_grad = True  # and not shards that are kept apart from `.grad`
    state_differs = False  # among ranks, so that a checkpoint takes a collective

    defaults: dict[str, Any]
    state: dict[Any, Any]

    def __init__(self, seat: Seat, **settings: Any) -> None:
        """`settings` are the algorithm's own, which all ranks must share."""
        self.model, self.rank, self.world_size = seat.model, seat.rank, seat.world_size
        self.settings = settings
        _check_model(seat.model, self.accepts_ddp)
        self.groups = _as_groups(seat.model.parameters() if seat.params is None else seat.params)
        self.params: list[Tensor] = [p for group in self.groups for p in group["params"]]
        self.group_of = [g for g, group in enumerate(self.groups) for _ in group["params"]]
        self.trainable = [index for index, p in enumerate(self.params) if p.requires_grad]
        self.frozen = [index for index, p in enumerate(self.params) if not p.requires_grad]

        in_model: dict[Tensor, tuple[int, str]]
        in_model = {p: (place, n) for place, (n, p) in enumerate(seat.model.named_parameters())}
        found = [
            in_model.get(p, (len(in_model), f"params[{i}]")) for i, p in enumerate(self.params)
        ]
        self.names = [name for _, name in found]
        # Gradients arrive in about the reverse of the model's order, whatever the groups' order.
        self.backward_order = sorted(self.trainable, key=lambda i: found[i][0])[::-1]
        self.buckets: list[Bucket] = []
        self._marks = [census.NONE] * len(self.params)

    @property
    def device(self) -> torch.device:
        return self.params[0].device

    def everything(self) -> dict[str, Tensor]:
        """The model's parameters, and any others that the optimizer was given, by name."""
        return dict(self.model.named_parameters()) | dict(zip(self.names, self.params, strict=True))

    def refuse_complex(self, algorithm: str) -> None:
        for index in (index for index in self.trainable if self.params[index].is_complex()):
            raise ValueError(f"{algorithm} takes real parameters; {self.names[index]} is complex.")

    def start(self) -> None:
        """Called once this rank has rank 0's weights."""

    def flat_weights(self) -> dict[int, Tensor]:
        """The trainable parameters as vectors: views, or copies of those in another layout."""
        return {i: self.params[i].detach().contiguous().view(-1) for i in self.trainable}

    def store(self, weights: Mapping[int, Tensor]) -> None:
        """Put back those of `flat_weights()` that were copies."""
        for index, flat in weights.items():
            if not self.params[index].is_contiguous():
                self.params[index].copy_(flat.view(self.params[index].shape))
        # Autograd cannot see what a backend writes, yet must refuse a graph of the old weights.
        torch.autograd.graph.increment_version([self.params[index] for index in weights])

    # Gradients.

    def read_gradients(self, bucket: Bucket) -> list[Tensor]:
        """The bucket's gradients as vectors. One that this rank lacks counts as zero."""
        return [self.read_gradient(index).contiguous().view(-1) for index in bucket.indices]

    def read_gradient(self, index: int) -> Tensor:
        p, gradient = self.params[index], self.params[index].grad
        self._marks[index] = census.mark(gradient)
        if gradient is None or self._marks[index] == census.SPARSE:
            return p.new_zeros(p.shape)
        return gradient if gradient.dtype == p.dtype else gradient.to(p.dtype)

    def as_terms(self, gradients: Iterable[Tensor]) -> list[Tensor]:
        """What this rank sends to be summed. `to_mean_` turns the sum into the mean."""
        return [as_term(gradient, self.world_size) for gradient in gradients]

    def take_gradients(self, bucket: Bucket) -> list[Tensor]:
        """The bucket's gradients as terms of the sum. The parameters let go of them."""
        gradients = self.as_terms(self.read_gradients(bucket))
        for index in bucket.indices:
            self.params[index].grad = None
        return gradients

    def give_gradients(self, bucket: Bucket, flat: Tensor) -> None:
        """Make the slices of `flat` the parameters' `.grad`."""
        lengths = [self.params[index].numel() for index in bucket.indices]
        for index, values in zip(bucket.indices, flat.split(lengths), strict=True):
            self.give_gradient(index, values)

    def give_gradient(self, index: int, values: Tensor) -> None:
        p = self.params[index]
        gradient = values.view(p.shape)
        if not p.is_contiguous():  # fused optimizers need a gradient in its parameter's layout
            gradient = torch.empty_like(p).copy_(gradient)
        p.grad = gradient if p.grad is None else gradient.add_(p.grad)

    def census_entry(self, late: bool = False) -> Tensor:
        """What this rank has to report of the gradients that it has just read, on the CPU."""
        marks = list(self._marks)
        for index in self.frozen:
            marks[index] = census.UNFROZEN if self.params[index].requires_grad else census.NONE
        return torch.tensor([*marks, late], dtype=torch.uint8, device="cpu")

    def settle(self, used: set[int]) -> None:
        """After a reduction: only the parameters in `used` had a gradient on any rank."""
        for index in self.trainable:
            if index not in used:
                self.params[index].grad = None

    def gradients(self) -> list[Tensor]:
        """The gradients that this rank's update will use."""
        return [g for index in self.trainable if (g := self.params[index].grad) is not None]

    def share_of_mean(self, p: Tensor) -> Tensor:
        """This rank's part of p's mean gradient, in float32 or better. The ranks' parts add up."""
        if not any(p is own for own in self.params):
            raise ValueError("full_gradient() takes one of this optimizer's own parameters.")
        share = p.new_zeros(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
        return share if p.grad is None else share.add_(p.grad.detach()).div_(self.world_size)

    def held_gradients(self) -> list[Tensor]:
        return [p.grad for p in self.params if p.grad is not None]

    def norm(self, norm_type: float) -> Tensor:
        """The norm of `gradients()`, in float32 or better."""
        precise = any(p.dtype in (torch.float64, torch.complex128) for p in self.params)
        dtype = torch.float64 if precise else torch.float32
        norms = [
            torch.linalg.vector_norm(g, norm_type, dtype=torch.promote_types(g.dtype, dtype))
            for g in self.gradients()
            if g.numel()
        ]
        # A rank may own nothing. Its zero is made on the device, since a copy to a GPU would wait.
        norms = norms or [torch.zeros((), dtype=dtype, device=self.device)]
        together = torch.stack([norm.to(self.device) for norm in norms])
        return torch.linalg.vector_norm(together, norm_type)

    def clip(self, norm: Tensor, max_norm: float) -> None:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
        for gradient in self.held_gradients():
            gradient.mul_(scale.to(gradient.device))

    def zero_grad(self, set_to_none: bool) -> None:
        for p in self.params:
            if p.grad is not None:
                p.grad = None if set_to_none else p.grad.detach().zero_()

    # Memory and checkpoints.

    def memory(self) -> dict[str, int]:
        return {
            "parameters": held_bytes(*self.held_parameters()),
            "gradients": held_bytes(*(g for g in self.held_gradients() if not g.is_sparse)),
            "state": held_bytes(*self.held_state()),
        }

    def held_parameters(self) -> Iterable[Tensor]:
        return self.everything().values()

    def reset_state(self) -> None:
        """Start a new state. The old one is left whole, since the caller may have kept it."""
        self.state = {}

    def held_state(self) -> Iterator[Tensor]:
        return tensors_in(self.state)

    def local_state(self) -> dict[str, Any]:
        """A copy of all that this rank would add to a checkpoint, on the CPU."""
        state = {i: self.state[p] for i, p in enumerate(self.params) if self.state.get(p)}
        return {"state": snapshot(state)}

    def merge(self, local_states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The checkpoint's entries, from every rank's `local_state()`."""
        return local_states[0]

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """Do all of a load that can fail, and change nothing. The result completes it."""
        raise NotImplementedError


def hyperparameters(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _check_model(model: nn.Module, accepts_ddp: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"This optimizer takes the model itself, not a {type(model).__name__}. "
            "To train some of its parameters, add params=."
        )
    wrapped = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    if wrapped and not (accepts_ddp and wrapped == [model]):
        raise TypeError(
            "This optimizer averages the gradients itself, so give it a model that is not wrapped "
            "in DistributedDataParallel (DDP)."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy modules. Run one forward pass to give them shapes.")


class _Groups(torch.optim.Optimizer):
    """Borrows torch's reading and checking of `params`."""


def _as_groups(params: Iterable[Any]) -> list[Group]:
    if not isinstance(params, Tensor):
        params = [dict(item) if isinstance(item, dict) else item for item in params]
    groups = _Groups(params, {}).param_groups
    tensors = [p for group in groups for p in group["params"]]
    if not tensors:
        raise ValueError("The optimizer got no parameters.")
    if len(set(tensors)) < len(tensors):
        raise ValueError("params= lists a parameter twice. List tied weights only once.")
    return groups
