"""What a call says about itself: its name, and everything that its ranks must agree on."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from course_lib.memory import tensors_in

Members = Sequence[int]  # a group's ranks, as numbers in the whole cluster
Shape = tuple[int, ...]


class Signature(NamedTuple):
    name: str
    dtype: Any = None
    shape: Shape = ()  # as it is shown
    extent: object = None  # as it must agree: the shape, the number of elements, or nothing
    root: tuple[str, int | None] | None = None  # such as ("src", 0); None is any rank
    op: str = "SUM"
    sends: Shape = ()  # in an all-to-all, the elements for each member
    expects: Shape = ()

    def __str__(self) -> str:
        parts = [f"{self.dtype_name}{list(self.shape)}"] if self.dtype else []
        if self.root:
            parts.append(f"{self.root[0]}={self.root[1]}")
        if self.op != "SUM":
            parts.append(f"op={self.op}")
        if self.sends:
            parts.append(f"sends {list(self.sends)}, expects {list(self.expects)}")
        return f"{self.name}({', '.join(parts)})"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_message(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def from_anyone(self) -> bool:
        return self.root == ("src", None)


@lru_cache(maxsize=1024)
def digest(signature: Signature) -> int:
    """A number that is equal on ranks whose calls fit together."""
    name, dtype, _, extent, root, op, *_ = signature
    agreed = (dtype, extent) if signature.is_message else (name, dtype, extent, root, op)
    return zlib.crc32(repr(agreed).encode())


@lru_cache(maxsize=1024)
def message(name: str, dtype: Any, shape: Shape, peer: int | None) -> tuple[Signature, int]:
    """A send or a receive, and its digest. A receiver may give the elements any shape."""
    root = ("dst" if name == "send" else "src", peer)
    signature = Signature(name, dtype, shape, math.prod(shape), root)
    return signature, digest(signature)


def of_course(name: str, members: Members, tensor: Tensor, option: str, value: Any) -> Signature:
    """One of the course's own collectives. `option` is its src, dst or sizes, if it has one."""
    if option == "sizes":  # these flatten their input
        extent = tensor.numel() if value is None else tuple(map(int, value))
        return Signature(name, tensor.dtype, tensor.shape, extent)
    root = (option, members[value]) if option else None
    return Signature(name, tensor.dtype, tensor.shape, _squeezed(tensor), root)


def _collective(name: str, place: int, role: str, members: Members, *args: Any) -> Signature:
    """`args[place]` is the tensor, or list of them, that every rank has. Options come last."""
    tensors = list(tensors_in(args[place]))
    options = args[-1]
    root = (role, members[getattr(options, "rootRank", options)]) if role else None
    op = getattr(options, "reduceOp", options)
    op = getattr(op, "op", op)
    op = _op_name(op) if isinstance(op, dist.ReduceOp.RedOpType) else "SUM"
    extent = tuple(map(_squeezed, tensors))
    return Signature(name, tensors[0].dtype, tensors[0].shape, extent, root, op)


def _all_to_all_single(
    members: Members, out: Tensor, given: Tensor, out_rows: Shape, given_rows: Shape, *_: Any
) -> Signature:
    def sizes(tensor: Tensor, rows: Shape) -> Shape:
        row = math.prod(tensor.shape[1:])
        return tuple(int(n) * row for n in rows or [len(tensor) // len(members)] * len(members))

    sends, expects = sizes(given, given_rows), sizes(out, out_rows)
    return Signature("all_to_all_single", given.dtype, given.shape, sends=sends, expects=expects)


def _all_to_all(members: Members, out: list[Tensor], given: list[Tensor], *_: Any) -> Signature:
    sends, expects = (tuple(tensor.numel() for tensor in side) for side in (given, out))
    return Signature("all_to_all", given[0].dtype, given[0].shape, sends=sends, expects=expects)


@lru_cache(maxsize=16)
def _op_name(op: Any) -> str:
    return op.name  # a slow search, in pybind11


def _squeezed(tensor: Tensor) -> Shape:
    """A scalar fits a vector of one element."""
    return tuple(length for length in tensor.shape if length != 1)


# By the name of the `ProcessGroup` method. `torch_internals.METHODS` has their older names.
COLLECTIVES: dict[str, Callable[..., Signature]] = {
    "allreduce": partial(_collective, "all_reduce", 0, ""),
    "broadcast": partial(_collective, "broadcast", 0, "src"),
    "reduce": partial(_collective, "reduce", 0, "dst"),
    "allgather": partial(_collective, "all_gather", 1, ""),
    "all_gather_single": partial(_collective, "all_gather_single", 1, ""),
    "gather": partial(_collective, "gather", 1, "dst"),
    "scatter": partial(_collective, "scatter", 0, "src"),
    "reduce_scatter": partial(_collective, "reduce_scatter", 1, ""),
    "reduce_scatter_single": partial(_collective, "reduce_scatter_single", 1, ""),
    "all_to_all_single": _all_to_all_single,
    "alltoall": _all_to_all,
    "barrier": lambda *_: Signature("barrier"),
}
