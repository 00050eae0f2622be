"""A simulated rank may read its own inputs and what collectives gave it, and nothing else.

All simulated ranks live in one process, so nothing stops them from reading more. Two tests find it.
The first changes everything that a rank does not know, and sees whether what it does changes too.
The second finds ranks' data that was joined and then cut up again, which changes no value.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from course_lib.exercises.toolkit.cases import Case, by_name
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.provenance import Source
from course_lib.exercises.toolkit.replay import Change, Recording, Take, same

_MOST_RANKS = 6  # there is a replay of all the ranks for each of them, so larger cases are slow
_RULE = "A rank may read its own entry of each list, and others' data only through a collective."


def check_reads(fn: Callable[..., object], case: Case, calls: Iterable[tuple[Any, ...]]) -> None:
    """`calls` are the arguments that `fn` was called with in this case, whose values were right."""
    if not case.private or isinstance(case.expected, int):
        return
    N = len(next(iter(by_name(case.expected).values())))
    names = [f"new {name}" for name in case.expected] if isinstance(case.expected, dict) else []
    for args in calls if 1 < N <= _MOST_RANKS else ():
        recording = Recording(fn, args, N)
        take = recording.take
        is_by_rank = _results(take, N) and all(call.members for call in take.collectives)
        if not (is_by_rank and recording.sources):
            continue
        for find in (_dependence, _join):
            for rank in range(N):
                if problem := find(recording, rank, names or ["result"]):
                    raise Fault(f"The values are right, but {problem} {_RULE}")


def _dependence(recording: Recording, rank: int, names: Sequence[str]) -> str | None:
    def moved(sources: Sequence[Source], change: Change) -> tuple[str | None, bool]:
        take = recording.replay(sources, change)
        return _difference(recording, take, rank, names), take.result is not None

    unknown = [source for source in recording.sources if rank not in source.known_to]
    for change in (_scramble, _enlarge):
        what, finished = moved(unknown, change)
        if what and not moved([], change)[0]:  # an answer that never repeats itself shows nothing
            for source in unknown:
                if alone := moved([source], change)[0]:
                    return f"{alone} depends on {source.name}, which was never sent to it."
            return f"{what} depends on other ranks' data, which was never sent to it."
        if finished:
            break
    return None


def _join(recording: Recording, rank: int, names: Sequence[str]) -> str | None:
    for what, tensor in _made_by(recording, recording.take, rank, names):
        joined = recording.provenance.origin(tensor).joined
        if others := [source for source in joined if source.rank != rank]:
            first = min(others, key=recording.sources.index)
            return (
                f"{what} depends on {first.name}, which was never sent to it. It comes from a "
                "tensor that joins several ranks' data, and no real rank has that."
            )
    return None


def _difference(recording: Recording, take: Take, rank: int, names: Sequence[str]) -> str | None:
    """The first thing that this rank did differently in a replay."""
    recorded = recording.take
    pairs = list(zip(recorded.collectives, take.collectives, strict=False))
    for old, new in pairs:
        if old.name == new.name and [t.shape for t in old.sent] != [t.shape for t in new.sent]:
            return None  # a message's length depends on its values, so the old results do not fit
    made = (_made_by(recording, each, rank, names) for each in (recorded, take))
    is_cut_short = take.result is None and len(take.collectives) < len(recorded.collectives)
    if any((old.name, old.options) != (new.name, new.options) for old, new in pairs) or (
        len(take.collectives) != len(recorded.collectives) and not is_cut_short
    ):
        return f"rank {rank}'s choice of collectives"
    changed = (what for (what, old), (_, new) in zip(*made, strict=False) if not same(old, new))
    return next(changed, None)


def _made_by(
    recording: Recording, take: Take, rank: int, names: Sequence[str]
) -> Iterator[tuple[str, Tensor]]:
    """What a rank gave to each collective, and then its results, each with a name for messages."""
    calls = zip(recording.take.collectives, take.collectives, strict=False)
    for number, (recorded, call) in enumerate(calls, 1):
        for place, (member, tensor) in enumerate(
            zip(recorded.members or (), call.sent, strict=False)
        ):
            # A broadcast ignores all but its source's tensor.
            if member == rank and call.options.get("src", place) == place:
                yield f"what rank {rank} gives to {call.name} (collective {number})", tensor
    for name, by_rank in zip(names, _results(take, recording.N), strict=False):
        yield f"rank {rank}'s {name}", by_rank[rank]


def _results(take: Take, N: int) -> Sequence[Sequence[Tensor]]:
    """The lists by rank that the answer returned. There are none if it returned anything else."""

    def is_by_rank(value: Any) -> bool:
        is_list = isinstance(value, list | tuple) and len(value) == N
        return is_list and all(isinstance(item, Tensor) for item in value)

    if is_by_rank(take.result):
        return [take.result]
    is_tuple = isinstance(take.result, list | tuple) and all(map(is_by_rank, take.result))
    return take.result if is_tuple else []


def _scramble(tensor: Tensor) -> Tensor:
    """Other sizes, signs and order. It is all finite, since `0 * x[0]` reads only a shape."""
    if not tensor.is_floating_point():
        return (
            ~tensor
            if tensor.dtype == torch.bool
            else tensor.flatten().roll(1).view(tensor.shape) ^ 1
        )
    generator = torch.Generator().manual_seed(0)
    factor, shift = torch.randn(2, *tensor.shape, generator=generator).to(tensor.dtype)
    return (_finite(tensor) * 2 * factor + shift).nan_to_num()


def _enlarge(tensor: Tensor) -> Tensor:
    """A gentler change, for an answer that needs a matrix to stay positive definite, say."""
    return (_finite(tensor) * 1.5).nan_to_num() if tensor.is_floating_point() else tensor


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(nan=1, posinf=1, neginf=1)
