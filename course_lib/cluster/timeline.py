"""Where each rank's time went during one call: computing, waiting for others, and transferring."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from course_lib.cluster.limits.settings import describe_link
from course_lib.collectives.cost import Link

Activity = Literal["compute", "wait", "transfer"]


class Block(NamedTuple):
    """A time for which a rank was blocked in a call."""

    key: int
    name: str
    start: float
    end: float | None  # None if unknown: it lasted at least until the last rank arrived


@dataclass(slots=True)
class Passage:
    """One call's times on an emulated link."""

    called: float
    first_byte: float
    last_byte: float
    ended: float | None = None


class Log(NamedTuple):
    """One rank's times. The ranks share a machine, and so a clock."""

    start: float
    end: float
    arrivals: dict[int, float]  # when it made each call, by the call's key
    blocks: list[Block]
    sent: list[Block]  # the times for which its emulated link carried each call's bytes


class Interval(NamedTuple):
    """A stretch of one rank's time, in seconds from the start of the timeline."""

    start: float
    end: float
    activity: Activity
    call: str = ""  # the collective, unless it computes
    waits_for: int | None = None  # the last rank to arrive, if it waits


@dataclass(frozen=True, repr=False)
class Timeline:
    """`intervals[r]` covers rank r's time, in order.

    A rank that is blocked in a call *waits* until the last rank has made that call, and
    *transfers* from then on. Everything else is *compute*, sleeping and loading data included.

    If the cluster had a `link`, these times are emulated, and `sending[r]` has the stretches in
    which rank r's link carried bytes. Those can lie under computing, which is what overlap means.
    """

    intervals: list[list[Interval]]
    link: Link | None = None
    sending: Sequence[Sequence[Interval]] = ()

    def seconds(self, activity: Activity) -> list[float]:
        """How long each rank spent on "compute", "wait" or "transfer"."""
        if activity not in ("compute", "wait", "transfer"):
            raise ValueError(f'activity must be "compute", "wait" or "transfer", not {activity!r}.')
        return [
            sum(part.end - part.start for part in lane if part.activity == activity)
            for lane in self.intervals
        ]

    def waited_for(self) -> list[float]:
        """For each rank, the seconds that the others spent waiting for it, added up."""
        totals = [0.0] * len(self.intervals)
        for part in (part for lane in self.intervals for part in lane):
            if part.waits_for is not None:
                totals[part.waits_for] += part.end - part.start
        return totals

    def hidden(self) -> list[float]:
        """For each rank, the seconds in which it computed while its emulated link was sending."""
        totals = [0.0] * len(self.intervals)
        for r, sending in enumerate(self.sending):
            for part in (part for part in self.intervals[r] if part.activity == "compute"):
                totals[r] += sum(p.end - p.start for p in _cut(sending, part.start, part.end))
        return totals

    def last(self, seconds: float) -> "Timeline":
        """Only the end of this timeline, such as the steps that came after the setting up."""
        if not seconds > 0:
            raise ValueError(f"seconds must be above 0, not {seconds}.")
        end = max(lane[-1].end for lane in self.intervals if lane)
        start = max(0, end - seconds)
        intervals = [_cut(lane, start, end) for lane in self.intervals]
        return Timeline(intervals, self.link, [_cut(lane, start, end) for lane in self.sending])

    def save_trace(self, path: str | Path) -> None:
        """Write a JSON file in the Trace Event Format, which Perfetto opens."""
        tracks = {"activity": self.intervals}
        if self.link:
            tracks[describe_link(self.link)] = [list(lane) for lane in self.sending]
        events: list[dict[str, object]] = []
        for number, (track, lanes) in enumerate(tracks.items()):
            for r, lane in enumerate(lanes):
                # Perfetto takes 0 for the idle process, and wants every thread's id to be unique.
                place = {"pid": r + 1, "tid": number * len(lanes) + r + 1}
                # It also writes the id after each name.
                names = {"process_name": f"rank {r}: process", "thread_name": f"{track}: track"}
                for kind, name in names.items():
                    events.append({"ph": "M", "name": kind, "args": {"name": name}, **place})
                events += [{**_as_event(part), **place} for part in lane]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        where = f", on an {describe_link(self.link)}" if self.link else ""
        return f"<Timeline of {len(self.intervals)} ranks{where}>"


def _cut(lane: Sequence[Interval], start: float, end: float) -> list[Interval]:
    """The parts of `lane` that lie between two times, counted from the first."""
    return [
        part._replace(start=max(part.start, start) - start, end=min(part.end, end) - start)
        for part in lane
        if part.end > start and part.start < end
    ]


def _as_event(part: Interval) -> dict[str, object]:
    start, end = round(1e6 * part.start), round(1e6 * part.end)  # so that neighbours never overlap
    name = f"{part.activity} in {part.call}" if part.call else part.activity
    args = {} if part.waits_for is None else {"waits for rank": part.waits_for}
    return {"ph": "X", "name": name, "ts": start, "dur": end - start, "args": args}


def assemble(logs: Sequence[Log], link: Link | None) -> Timeline:
    zero = min(log.start for log in logs)
    lanes = []
    for log in logs:
        lane, now = [], log.start
        for key, name, start, end in sorted(log.blocks, key=lambda block: block.start):
            arrivals = [(o.arrivals[key], r) for r, o in enumerate(logs) if key in o.arrivals]
            arrived, last = max(arrivals, default=(start, None))
            end = min(arrived, log.end) if end is None else end
            stretches: list[tuple[float, Activity, str, int | None]] = [
                (start, "compute", "", None),
                (min(arrived, end), "wait", name, last),
                (end, "transfer", name, None),
            ]
            for until, activity, call, waits_for in stretches:
                if until > now:  # two threads may wait at once
                    lane.append(Interval(now - zero, until - zero, activity, call, waits_for))
                    now = until
        if log.end > now:
            lane.append(Interval(now - zero, log.end - zero, "compute"))
        lanes.append(lane)
    sending = [
        [
            Interval(start - zero, end - zero, "transfer", name)
            for _, name, start, end in log.sent
            if end and end > start
        ]
        for log in logs
    ]
    return Timeline(lanes, link, sending if link else ())
