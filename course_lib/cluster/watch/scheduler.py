"""Tell a rank that is starved of processor time from one that is idle.

Both use little of the processor, but a starved thread spends its time queueing for a core, while
an idle one sleeps. Linux says which it is for each thread. Elsewhere `read` finds no threads.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

IDLE_SHARE = 0.05  # of one core; gloo's threads wake now and then even with nothing to do
# Queueing is counted only when it ends, so an idle thread can seem to have queued all the time.
_MOST_QUEUED = 0.9


class ThreadUse(NamedTuple):
    """What one thread has done since it started."""

    ran: float  # seconds on a core
    queued: float  # seconds that it was ready to run, and had no core
    sleeps: int  # how often it gave up the core by itself
    awake: bool  # now: running, queueing, or waiting for the disk


Threads = Mapping[int, ThreadUse]  # by the system's id


def read() -> dict[int, ThreadUse]:
    """The threads of this process, apart from the one that asks."""
    threads = {}
    with suppress(OSError):
        for folder in Path("/proc/self/task").iterdir():
            with suppress(OSError, KeyError, ValueError):  # it may have ended since the listing
                threads[int(folder.name)] = _read_thread(folder)
    threads.pop(threading.get_native_id(), None)
    return threads


def has_work(looks: Sequence[Threads], seconds: float) -> bool:
    """Whether a thread had work to do during `looks`, which span `seconds`."""
    for before, after in pairwise(looks):
        for thread in before.keys() & after.keys():
            if before[thread].awake and before[thread].sleeps == after[thread].sleeps:
                return True  # it wanted a core from one look to the next, even if it got none
    first, last = looks[0], looks[-1]
    for thread in first.keys() & last.keys():  # one that works in bursts, as in a transfer
        queued = min(last[thread].queued - first[thread].queued, _MOST_QUEUED * seconds)
        if last[thread].ran - first[thread].ran >= IDLE_SHARE * (seconds - queued):
            return True
    return False


def _read_thread(folder: Path) -> ThreadUse:
    status = dict(line.split(b":", 1) for line in (folder / "status").read_bytes().splitlines())
    ran, queued = 0.0, 0.0
    with suppress(FileNotFoundError):  # not every kernel keeps these
        ran, queued = (int(ns) / 1e9 for ns in (folder / "schedstat").read_bytes().split()[:2])
    awake = status[b"State"].split()[0] in (b"R", b"D")
    return ThreadUse(ran, queued, int(status[b"voluntary_ctxt_switches"]), awake)
