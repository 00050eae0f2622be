"""See what a learner's function gives to torch.distributed, on a real rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from course_lib.memory import tensors_in
from course_lib.torch_internals import DispatchMode, unbox_group

__all__: list[str] = []


class Call(NamedTuple):
    ranks: list[int]  # that take part
    bytes: int  # of all the tensors in its largest argument
    name: str  # the dispatcher's, such as "send" or "allreduce"
    sent: int  # the bytes that this rank sends to others, by the formulas of lesson 01


@contextmanager
def watching_calls() -> Iterator[list[Call]]:
    """Every call passes through torch's dispatcher, however it was imported or spelled."""
    calls: list[Call] = []

    class Watch(DispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op.namespace == "c10d":
                place = next(i for i, a in enumerate(args) if isinstance(a, torch.ScriptObject))
                ranks = dist.get_process_group_ranks(unbox_group(args[place]))
                name = op.name().removeprefix("c10d::").strip("_")
                sizes = [_bytes(own) for own in args[:place]]
                given = args[place - 1] if place else []  # outputs come before inputs
                sent = _sent(name, given, args[place + 1 :], ranks)
                if name in ("send", "recv"):
                    ranks = [dist.get_rank(), ranks[args[place + 1]]]
                calls.append(Call(ranks, max(sizes, default=0), name, sent))
            return op(*args, **(kwargs or {}))

    with Watch():
        yield calls


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tensors))


def _sent(name: str, given: Any, settings: Sequence[Any], ranks: list[int]) -> int:
    """`given` is the call's input, and `settings` are its arguments after the process group."""
    n, r, size = len(ranks), ranks.index(dist.get_rank()), _bytes(given)
    to_others = size * (n - 1) // n  # every chunk but the rank's own
    if name == "send":
        return size
    if name == "broadcast":
        return size * (n - 1) if settings[0] == r else 0
    if name in ("reduce", "gather"):
        root = settings[1 if name == "reduce" else 0]
        return 0 if root == r else size
    if name == "alltoall":
        return size - _bytes(given[r])
    if name == "alltoall_base":
        splits = settings[1]
        return size - size * splits[r] // sum(splits) if any(splits) else to_others
    if name.startswith("allreduce"):
        return 2 * to_others
    if name.startswith("allgather"):
        return size * (n - 1)
    return to_others if "scatter" in name else 0  # what is left only receives, or waits
