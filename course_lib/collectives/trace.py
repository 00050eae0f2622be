"""A record of the collectives that ran, and of the bytes that each rank sent in them."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Event:
    """One collective: its name, and `{global rank: bytes sent to other ranks}`.

    `group` lists all the ranks that took part, even in the trace of one real rank.
    """

    operation: str
    sent: dict[int, int]
    group: tuple[int, ...] | None = field(default=None, compare=False, repr=False)


@dataclass
class Trace:
    """Records every `course_lib` collective that this process calls inside `with Trace() as t:`.

    A simulation records all of its ranks. A real rank knows only what it sent itself, so
    `Trace.merge` joins the ranks' traces into one that equals the simulation's.

    Two traces are equal if each rank has the same events in the same order. Groups that share no
    rank work side by side, so it does not matter which of them is listed first.
    """

    events: list[Event] = field(default_factory=list)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Trace):
            return NotImplemented
        return self.events_by_rank == other.events_by_rank

    def __enter__(self) -> Trace:
        _recording.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _recording[:] = [trace for trace in _recording if trace is not self]

    @property
    def operations(self) -> list[str]:
        """The collectives' names, in order."""
        return [event.operation for event in self.events]

    @property
    def events_by_rank(self) -> dict[int, list[Event]]:
        """For each recorded rank, the events that it took part in, in order."""
        events: dict[int, list[Event]] = {}
        for event in self.events:
            for rank in event.sent:
                events.setdefault(rank, []).append(event)
        return dict(sorted(events.items()))

    @property
    def bytes_by_rank(self) -> list[int]:
        """The bytes that each recorded rank sent in all, in rank order."""
        ranks = sorted({rank for event in self.events for rank in event.sent})
        return [sum(event.sent.get(rank, 0) for event in self.events) for rank in ranks]

    @property
    def total_bytes(self) -> int:
        """The bytes that the recorded ranks sent between them."""
        return sum(self.bytes_by_rank)

    @classmethod
    def merge(cls, traces: Sequence[Trace]) -> Trace:
        """Join the traces of real ranks, given as a list by rank.

        Ranks in different groups make their calls side by side, so the result lists one call of
        each group that is ready, in the order of their lowest ranks, and then the next.
        """
        waiting, merged = [deque(trace.events) for trace in traces], cls()
        while any(waiting):
            callers: dict[tuple[str, tuple[int, ...] | None], list[deque[Event]]] = {}
            for events in filter(None, waiting):
                callers.setdefault((events[0].operation, events[0].group), []).append(events)
            ready = [
                same
                for (_, group), same in callers.items()
                if len(same) >= min(len(group or traces), len(traces))
            ]
            if not ready:
                raise _mismatch(traces)
            for same in ready:
                first = same[0][0]
                sent = _add_up([events.popleft() for events in same])
                merged.events.append(Event(first.operation, sent, first.group))
        return merged


# A plain global and not a context variable: backward hooks run on autograd's own threads.
_recording: list[Trace] = []


def record(operation: str, sent: Mapping[int, int], group: tuple[int, ...]) -> dict[int, int]:
    """Add an event to every trace that is recording. Add to the result as more bytes leave."""
    event = Event(operation, dict(sent), group)
    for trace in _recording:
        trace.events.append(event)
    return event.sent


@contextmanager
def unrecorded() -> Iterator[Trace]:
    """Keep the collectives inside the block out of every trace but the one that it yields."""
    listeners, parts = list(_recording), Trace()
    _recording[:] = [parts]
    try:
        yield parts
    finally:
        _recording[:] = listeners


@contextmanager
def recorded_as(operation: str) -> Iterator[None]:
    """Record the collectives inside the block as the one operation that they make up."""
    with unrecorded() as parts:
        yield
    record(operation, _add_up(parts.events), parts.events[0].group or ())


def kept_together(operation: Generator[Any, None, T]) -> Generator[Any, None, T]:
    """Record all the collectives of a background operation in the place where it began.

    A simulation has no background, and makes them one after the other.
    """
    listeners, last = list(_recording), None
    while True:
        with unrecorded() as phase:
            try:
                waiting_for, end = next(operation), None
            except StopIteration as stop:
                end = stop
        for events in (trace.events for trace in listeners if phase.events):
            earlier = (n + 1 for n in reversed(range(len(events))) if events[n] is last)
            place = len(events) if last is None else next(earlier, len(events))
            events[place:place] = phase.events
        last = phase.events[-1] if phase.events else last
        if end is not None:
            return end.value
        yield waiting_for


def _add_up(events: Sequence[Event]) -> dict[int, int]:
    sent: dict[int, int] = {}
    for event in events:
        for rank, count in event.sent.items():
            sent[rank] = sent.get(rank, 0) + count
    return sent


def _mismatch(traces: Sequence[Trace]) -> ValueError:
    for rank, trace in enumerate(traces):
        if trace.operations != traces[0].operations:
            return ValueError(
                f"These ranks did not call the same collectives: rank 0 called "
                f"{traces[0].operations}, and rank {rank} called {trace.operations}."
            )
    return ValueError("These ranks called their collectives in different groups.")
