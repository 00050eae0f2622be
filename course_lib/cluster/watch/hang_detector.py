"""The driver's side of watching: ask the ranks where they are, and decide when they are stuck.

A deadlock needs every rank to be waiting or finished, with no progress, and with no thread that
uses or queues for a core. Time alone never makes one, however starved the ranks are.
"""

import time
from collections import deque
from collections.abc import Sequence

from course_lib.cluster.processes.messages import Inspect
from course_lib.cluster.processes.team import Team
from course_lib.cluster.watch import diagnosis, scheduler
from course_lib.cluster.watch.diagnosis import Diagnosis, Statuses

_ANSWER_SECONDS = 0.2
_REST_SECONDS = 0.7  # after a look that found a rank at work, since each look costs it time
# How long nothing may move: if each rank waits for a call that was not made, and if we cannot tell.
_EXPLAINED_SECONDS, _UNEXPLAINED_SECONDS = 0.5, 4.0
_CROWDED_SHARE = 0.5  # of one core, used by all ranks together: they are taking turns on it
_LATECOMER_SECONDS = 5.0  # for the other ranks to reach a call that two ranks disagree on


class HangDetector:
    """Time alone never makes a deadlock. One rank that runs, or does not answer, rules it out."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.statuses: Statuses = {}
        self.verdict: Diagnosis | None = None
        self._still: deque[tuple[float, Statuses]] = deque(maxlen=100)  # looks with no change
        self._resting_until = 0.0
        self._clash_key: int | None = None
        self._clash_seen_at: float | None = None

    def look(self) -> None:
        if time.monotonic() < self._resting_until:
            return
        asked = self._clash_key
        self.statuses = self.team.ask(Inspect(asked), _ANSWER_SECONDS)
        clashes = [status.clash for status in self.statuses.values() if status.clash]
        if clashes:
            first = min(clashes, key=lambda call: call.number)
            self._clash_key = first.key
            self._clash_seen_at = self._clash_seen_at or time.monotonic()
            if asked == first.key and self._all_have_arrived(first.ranks, self._clash_seen_at):
                self.verdict = diagnosis.mismatch(self.statuses, self.team.world_size)
        elif self._is_stuck():
            self.verdict = diagnosis.deadlock(self.statuses, self.team.world_size)
        elif not self._still:
            self._resting_until = time.monotonic() + _REST_SECONDS

    def _all_have_arrived(self, ranks: tuple[int, ...], since: float) -> bool:
        if sum(bool(status.asked) for status in self.statuses.values()) == len(ranks):
            return True
        return self._is_stuck() or time.monotonic() > since + _LATECOMER_SECONDS

    def _is_stuck(self) -> bool:
        now, statuses = time.monotonic(), self.statuses
        blocked = [s for s in statuses.values() if s.state == "waiting" or s.clash]
        finished = [s for s in statuses.values() if s.state == "finished"]
        if not blocked or len(blocked) + len(finished) < self.team.world_size:
            self._still.clear()
            return False
        if self._still and _position(self._still[-1][1]) != _position(statuses):
            self._still.clear()
        self._still.append((now, statuses))
        explained = all(diagnosis.awaited(statuses).values())
        patience = _EXPLAINED_SECONDS if explained else _UNEXPLAINED_SECONDS
        looks = []
        for then, earlier in reversed(self._still):
            looks.append(earlier)
            if now - then >= patience:
                return not _has_work(looks[::-1], now - then)
        return False


def _has_work(looks: Sequence[Statuses], seconds: float) -> bool:
    """A rank that seems to wait may be in a transfer, or in a kernel of its backward pass."""
    first, last = looks[0], looks[-1]
    shares = [(last[rank].cpu_seconds - first[rank].cpu_seconds) / seconds for rank in last]
    if max(shares) >= scheduler.IDLE_SHARE or sum(shares) >= _CROWDED_SHARE:
        return True
    return any(scheduler.has_work([look[r].threads for look in looks], seconds) for r in last)


def _position(statuses: Statuses) -> object:
    return {r: (s.state, s.progress, s.tallies, s.site) for r, s in statuses.items()}
