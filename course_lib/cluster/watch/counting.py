"""Find a deadlock from the counts of collectives alone, which is all that NCCL allows.

An NCCL call returns once it is queued, so a stuck rank is at some later line, and seems to be
running. But if it has started a collective that a finished rank never started, then that
collective cannot end, wherever the rank is.
"""

import time
from dataclasses import replace
from typing import NamedTuple

from course_lib.cluster.processes.messages import Inspect
from course_lib.cluster.processes.team import Team
from course_lib.cluster.watch import diagnosis
from course_lib.cluster.watch.diagnosis import Diagnosis, Statuses

_ANSWER_SECONDS = 0.2
_REST_SECONDS = 0.7  # between looks, since each one costs the ranks time


class Gap(NamedTuple):
    """A collective that ranks which are still busy have started, and finished ones have not."""

    group: int
    number: int
    started: tuple[int, ...]
    skipped: tuple[int, ...]


class CountingHangDetector:
    """One look finds a gap. The next one confirms it, and asks the ranks what that call was."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.verdict: Diagnosis | None = None
        self._gap: Gap | None = None
        self._resting_until = 0.0

    def look(self) -> None:
        if time.monotonic() < self._resting_until:
            return
        earlier = self._gap
        about = (earlier.group, earlier.number) if earlier else None
        statuses = self.team.ask(Inspect(about), _ANSWER_SECONDS)
        self._gap = find_gap(statuses)
        if self._gap and self._gap == earlier:
            self.verdict = _explain(self._gap, statuses, self.team.world_size)
        self._resting_until = time.monotonic() + _REST_SECONDS


def find_gap(statuses: Statuses) -> Gap | None:
    finished = {r: s.tallies for r, s in sorted(statuses.items()) if s.state == "finished"}
    busy = {r: s.tallies for r, s in sorted(statuses.items()) if r not in finished}
    for tallies in finished.values():
        for group, last in tallies.items():
            started = tuple(r for r in busy if last.is_behind(busy[r].get(group, last)))
            if started:
                members = [r for r in finished if group in finished[r]]
                skipped = tuple(r for r in members if finished[r][group].seen <= last.seen)
                return Gap(group, last.seen + 1, started, skipped)
    return None


def _explain(gap: Gap, statuses: Statuses, world_size: int) -> Diagnosis:
    """Word it as any other deadlock, with the ranks that started the call as waiting in it."""
    known = dict(statuses)
    for rank in gap.started:
        if call := statuses[rank].asked or statuses[rank].call:  # the oldest calls are not kept
            waits_in = replace(call, absent=gap.skipped)
            known[rank] = replace(statuses[rank], state="waiting", call=waits_in)
    return diagnosis.deadlock(known, world_size)
