"""Follow which ranks' data each tensor was computed from, through torch's dispatcher."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from course_lib.memory import tensors_in
from course_lib.torch_internals import DispatchMode

aten = torch.ops.aten


class Source(NamedTuple):
    """A tensor that a rank was given: an argument, or the result of a collective."""

    rank: int
    name: str  # as a message gives it
    known_to: frozenset[int]  # that rank, and any to which one collective gave the same values


class Origin(NamedTuple):
    sources: frozenset[Source] = frozenset()
    joined: frozenset[Source] = frozenset()  # those that were laid end to end with other ranks'


class Provenance(DispatchMode):
    """Keeps an `Origin` for each storage, so views and changes in place need no special care."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, tuple[Any, Origin]] = {}  # the storage is kept, to keep its id
        self._stacks: list[Tensor] = []  # that have a row for each of several ranks

    def label(self, tensor: Tensor, source: Source) -> None:
        """Say where a tensor comes from. What several ranks know is not followed."""
        self._set(tensor, Origin(frozenset([source] if len(source.known_to) == 1 else [])))

    def origin(self, *tensors: Tensor) -> Origin:
        keys = [id(tensor.untyped_storage()) for tensor in tensors if not tensor.is_sparse]
        known = [self._origins[key][1] for key in keys if key in self._origins]
        return Origin(*(frozenset().union(*parts) for parts in zip(*known, strict=True)))

    def owner(self, tensor: Tensor) -> int | None:
        """The rank whose data this tensor was computed from, if there is just one."""
        ranks = {source.rank for source in self.origin(tensor).sources}
        return ranks.pop() if len(ranks) == 1 else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not (name.endswith("_like") or name.startswith("new_")):  # those read only a shape
            origin = self.origin(*tensors_in((args, kwargs)))
            if self._is_a_join(op, args, result, origin):
                origin = Origin(origin.sources, origin.sources)
            for tensor in tensors_in(result):
                self._set(tensor, origin)
        return result

    def _is_a_join(self, op: Any, args: Any, result: Any, origin: Origin) -> bool:
        """Whether this lays different ranks' data end to end, which is an all-gather's job.

        A stack with a row for each rank is not a join. It is a way to loop over the ranks,
        until it is flattened.
        """
        if op is aten.cat.default:
            pieces, dim = args[0], args[1] if len(args) > 1 else 0
            owners = {self.owner(piece) for piece in pieces} - {None}
            return len(owners) > 1 and result.shape[dim] > len(pieces)
        if op is aten.stack.default and len({self.owner(row) for row in args[0]} - {None}) > 1:
            self._stacks.append(result)
        flattens = (
            op is aten.view.default and result.ndim == 1 and len(result) > len(origin.sources)
        )
        return flattens and any(args[0] is stack for stack in self._stacks)

    def _set(self, tensor: Tensor, origin: Origin) -> None:
        if not tensor.is_sparse:
            storage = tensor.untyped_storage()
            self._origins[id(storage)] = storage, origin
