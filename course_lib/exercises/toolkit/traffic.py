"""Record a real rank's calls of torch.distributed: their bytes, and what they were hidden behind.

Every call passes through torch's dispatcher, however it was imported or spelled.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from course_lib import torch_internals
from course_lib.cluster import operators
from course_lib.cluster.limits.routes import ROUTES, cost_of
from course_lib.memory import tensors_in

# These send nothing that the emulated link counts, but an exercise's budget of calls includes them.
_FREE = ("recv_any_source_", "monitored_barrier_")


@dataclass
class Call:
    name: str  # the dispatcher's, such as "send" or "allreduce"
    ranks: list[int]  # that take part
    size: int  # the bytes of all the tensors in its largest argument
    sent: float  # the bytes that this rank sends to others, by the formulas of lesson 01
    hops: int
    hidden: bool = False  # whether the rank went on computing before it waited for this call


def bytes_sent(calls: Sequence[Call]) -> float:
    return sum(call.sent for call in calls)


def whole_bytes_sent(calls: Sequence[Call]) -> int:
    """Each call's bytes are rounded down, for a budget that is a whole number."""
    return sum(int(call.sent) for call in calls)


class Traffic:
    """`with traffic.recording() as calls:` lists the calls of the block, from any thread."""

    def __init__(self) -> None:
        self._calls: list[Call] | None = None
        # By id, the requests that nobody has waited for. They keep their tensors alive, so they
        # are kept only if the order of events is wanted.
        self._travelling: dict[int, tuple[dist.Work, Call]] | None = None

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None

    def note_computing(self) -> None:
        """The model is doing some work, under which every call that is on its way is hidden."""
        for _, call in (self._travelling or {}).values():
            call.hidden = True

    def _kernel(self, name: str, start: Callable[..., Any], *args: Any) -> Any:
        result = start(*args)
        if self._calls is not None:
            self._calls.append(call := _describe(name, args))
            if self._travelling is not None:
                request = result[-1] if isinstance(result, tuple) else result
                work = torch_internals.unbox_work(request)  # the caller gets this same object
                self._travelling[id(work)] = work, call
        return result

    def _follow_waits(self, stack: ExitStack) -> None:
        travelling: dict[int, tuple[dist.Work, Call]] = {}
        self._travelling = travelling

        def follow(kind: Any) -> None:
            original = kind.wait

            @functools.wraps(original)
            def wait(request: Any, *args: Any, **kwargs: Any) -> Any:
                if isinstance(request, dist.Work):
                    travelling.pop(id(request), None)
                else:  # a future does not say which call it belongs to, so assume the latest
                    travelling.pop(next(reversed(travelling), 0), None)
                return original(request, *args, **kwargs)

            kind.wait = wait
            stack.callback(setattr, kind, "wait", original)

        for kind in torch_internals.WAITABLE:
            follow(kind)


def _describe(name: str, args: Sequence[Any]) -> Call:
    place = next(i for i, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
    ranks = dist.get_process_group_ranks(torch_internals.unbox_group(args[place]))
    if name in ("send", "recv_"):
        ranks = [dist.get_rank(), ranks[args[place + 1]]]
    size = max(sum(t.nbytes for t in tensors_in(own)) for own in args[:place])
    sent, hops = cost_of(name, args) if name in ROUTES else (0, 0)
    return Call(name.strip("_"), ranks, size, sent, hops)


@contextmanager
def watching_traffic(
    names: Collection[str] = ROUTES, follow_waits: bool = False
) -> Iterator[Traffic]:
    """Watch the operators with these names. `follow_waits` lets a call be found `hidden`."""
    traffic = Traffic()
    with ExitStack() as stack:
        kernels = {name: functools.partial(traffic._kernel, name) for name in names}
        operators.intercept("checker", kernels)
        stack.callback(operators.intercept, "checker", {})
        if follow_waits:
            traffic._follow_waits(stack)
        yield traffic


@contextmanager
def watching_calls() -> Iterator[list[Call]]:
    """All the calls of one block."""
    with watching_traffic([*ROUTES, *_FREE]) as traffic, traffic.recording() as calls:
        yield calls
