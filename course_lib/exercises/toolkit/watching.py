"""See what a learner's function gives to torch.distributed, on a real rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from course_lib.cluster.limits.routes import ROUTES, cost_of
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
                sizes = [sum(t.nbytes for t in tensors_in(own)) for own in args[:place]]
                operator = op.name().removeprefix("c10d::").removeprefix("_")
                sent = int(cost_of(operator, args)[0]) if operator in ROUTES else 0
                if name in ("send", "recv"):
                    ranks = [dist.get_rank(), ranks[args[place + 1]]]
                calls.append(Call(ranks, max(sizes, default=0), name, sent))
            return op(*args, **(kwargs or {}))

    with Watch():
        yield calls
