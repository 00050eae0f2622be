"""Record one call of an answer on simulated ranks, and replay it with some ranks' data changed.

In a replay each collective gives what it gave in the recording, so no change can travel by one.
"""

import copy
import inspect
import io
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from course_lib.collectives import simulated
from course_lib.collectives.trace import unrecorded
from course_lib.exercises.toolkit.profiling import profiled
from course_lib.exercises.toolkit.provenance import Provenance, Source

_COLLECTIVES = {getattr(simulated, name).__code__ for name in simulated.__all__}
_OPTIONS: tuple[str, ...] = ("src", "dst", "sizes")
_EMPTY = (torch.empty, torch.empty_like, Tensor.new_empty)

Change = Callable[[Tensor], Tensor]


@dataclass
class Collective:
    """One call of a simulated collective. The lists have an entry for each member."""

    name: str
    options: dict[str, Any]  # src, dst or sizes
    sent: list[Tensor]
    members: list[int] | None = None  # their ranks, if those can be told
    received: list[Tensor | None] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)  # of what they received


@dataclass
class Take:
    """What one call of the answer did. `result` is None if it did not return."""

    collectives: list[Collective] = field(default_factory=list)
    result: Any = None
    operations: int = 0  # calls of torch


class Recording:
    """Calls `fn(*args)` once, and follows each of the N ranks' data through it."""

    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...], N: int) -> None:
        self.fn, self.args, self.N = fn, args, N
        self.provenance = Provenance()
        self.sources: list[Source] = []
        inputs = self._inputs(self._note)
        with self.provenance:
            self.take = _play(fn, inputs, self._record)

    def replay(self, sources: Collection[Source], change: Change) -> Take:
        """Call the answer again, with `change` made to these sources."""

        def given(tensor: Tensor, source: Source) -> Tensor:
            return change(tensor) if source in sources else tensor

        def hold_fixed(place: int, call: Collective, _: FrameType, results: list[Any]) -> None:
            recorded = self.take.collectives[place]
            for member, tensor in enumerate(recorded.received):
                if tensor is not None:
                    results[member] = given(tensor.clone(), recorded.sources[member])

        # A loop on changed numbers may never end.
        return _play(self.fn, self._inputs(given), hold_fixed, 20 * self.take.operations + 1000)

    def _note(self, tensor: Tensor, source: Source) -> Tensor:
        self.provenance.label(tensor, source)
        self.sources += [source] if source not in self.sources else []
        return tensor

    def _inputs(self, given: Callable[[Tensor, Source], Tensor]) -> list[Any]:
        """A copy of the arguments, in which each rank's tensors have been through `given`."""

        def visit(value: Any, name: str, rank: int | None) -> Any:
            if isinstance(value, Tensor) and rank is not None:
                source = Source(rank, f"rank {rank}'s {name}", frozenset([rank]))
                return given(value.detach().clone(), source).requires_grad_(value.requires_grad)
            if type(value) not in (list, tuple):
                return copy.deepcopy(value)
            if rank is None and len(value) == self.N:
                if all(isinstance(item, list | tuple) and len(item) == self.N for item in value):
                    return copy.deepcopy(value)  # N lists of N: either index could be the rank
                return type(value)(visit(item, name, r) for r, item in enumerate(value))
            return type(value)(visit(item, name, rank) for item in value)

        names = _names_of_arguments(self.fn, len(self.args))
        return [visit(value, name, None) for value, name in zip(self.args, names, strict=True)]

    def _record(self, place: int, call: Collective, frame: FrameType, results: list[Any]) -> None:
        call.members = self._members(call, frame.f_locals["process_group"])
        call.received = [None if tensor is None else tensor.clone() for tensor in results]
        everyone = list(zip(call.members or (), call.received, strict=False))
        for member, (rank, own) in enumerate(everyone):
            alike = frozenset(r for r, other in everyone if same(own, other, rtol=0))
            name = f"what rank {rank} received from {call.name} (collective {place + 1})"
            call.sources.append(Source(rank, name, alike))
            if own is not None:
                results[member] = self._note(own.clone(), call.sources[-1])

    def _members(self, call: Collective, group: Any) -> list[int] | None:
        """A list may be reordered, as to send to the left. Then its tensors show whose they are."""
        if group is not None:
            return list(group.members)
        owners = [rank for rank in map(self.provenance.owner, call.sent) if rank is not None]
        if len(set(owners)) == len(call.sent):
            return owners
        return list(range(self.N)) if len(call.sent) == self.N else None


def same(a: Any, b: Any, rtol: float = 1e-5) -> bool:
    """Whether two tensors agree, NaNs included. Anything else agrees only with its own type."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b)
    is_alike = a.shape == b.shape and a.dtype == b.dtype
    return is_alike and torch.allclose(a, b, rtol=rtol, atol=0, equal_nan=True)


def _play(
    fn: Callable[..., object],
    args: list[Any],
    after_collective: Callable[[int, Collective, FrameType, list[Any]], None],
    most_operations: float = torch.inf,
) -> Take:
    """Call `fn`. `after_collective` may replace the entries of each collective's results."""
    take = Take()
    running: list[FrameType] = []

    def hook(frame: FrameType, event: str, results: Any) -> None:
        if event == "call" and frame.f_code in _COLLECTIVES:
            if not running:  # the collectives inside an all-reduce are not the learner's
                given = frame.f_locals
                options = {key: given[key] for key in _OPTIONS if key in given}
                sent = [tensor.detach().clone() for tensor in given["tensors"]]
                take.collectives.append(Collective(frame.f_code.co_name, options, sent))
            running.append(frame)
        elif event == "return" and running and frame is running[-1]:
            running.pop()
            if not running and results is not None:
                after_collective(len(take.collectives) - 1, take.collectives[-1], frame, results)

    class Counted(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            take.operations += 1
            if take.operations > most_operations:
                raise TimeoutError
            result = func(*args, **(kwargs or {}))
            if func in _EMPTY:  # or leftovers in memory would differ from one call to the next
                result.detach().zero_()
            return result

    # Changed numbers may break a right answer, as when it asserts that the replicas agree.
    with suppress(Exception, SystemExit), _repeatable(), Counted(), profiled(hook):
        take.result = fn(*args)
    return take


@contextmanager
def _repeatable() -> Iterator[None]:
    """Every call draws the same random numbers, and none prints or adds to a trace."""
    state, unseen = random.getstate(), io.StringIO()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            unrecorded(),
            redirect_stdout(unseen),
            redirect_stderr(unseen),
        ):
            yield
    finally:
        random.setstate(state)


def _names_of_arguments(fn: Callable[..., object], count: int) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    names = [f"`{p.name}`" for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"argument {place + 1}" for place in range(len(names), count)]
