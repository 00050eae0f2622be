"""Record a rank's calls of torch.distributed: their bytes, and their order among other events."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from course_lib import torch_internals
from course_lib.cluster import operators
from course_lib.cluster.limits.routes import ROUTES, cost_of
from course_lib.memory import tensors_in

__all__: list[str] = []


@dataclass
class Call:
    sent: float  # bytes, as the emulated link counts them
    hops: int
    size: int  # bytes, of the tensors in its largest argument
    hidden: bool = False  # whether the rank went on computing before it waited for this call


def bytes_sent(calls: Sequence[Call]) -> float:
    return sum(call.sent for call in calls)


def all_reduce_bytes(size: int, N: int) -> float:
    """What each rank sends in an all-reduce of `size` bytes."""
    return 2 * size * (N - 1) / N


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
            size = max(sum(t.nbytes for t in tensors_in(own)) for own in args)
            self._calls.append(call := Call(*cost_of(name, args), size))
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


@contextmanager
def watching_traffic(follow_waits: bool = False) -> Iterator[Traffic]:
    traffic = Traffic()
    with ExitStack() as stack:
        kernels = {name: functools.partial(traffic._kernel, name) for name in ROUTES}
        operators.intercept("assignment", kernels)
        stack.callback(operators.intercept, "assignment", {})
        if follow_waits:
            traffic._follow_waits(stack)
        yield traffic
