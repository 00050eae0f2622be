"""What a rank's listening thread tells the driver, read from its `Watch` while the rank works."""

import bisect
import gc
import sys
import threading
import time
from types import FrameType

from course_lib.cluster.limits.link import EmulatedLink
from course_lib.cluster.timeline import Block, Log
from course_lib.cluster.watch import scheduler, stacks
from course_lib.cluster.watch.record import KEPT, Entry, Watch
from course_lib.cluster.watch.status import Seen, State, Status


def status(watch: Watch, link: EmulatedLink, about: int | tuple[int, int] | None = None) -> Status:
    """Where this rank is now. It waits only if every thread that could make a call waits.

    While the link holds a call, the rank counts as running: that wait will end by itself.
    """
    waits, places = _read_stacks(watch, link)
    tallies = watch.tallies() if watch.begun else {}  # or they are still the last call's
    entries = list(watch.entries)
    call = watch.broken or (entries[-1] if entries else None)
    state: State = "running" if waits else "finished"
    inside = ""
    if waits and all(waits) and not link.holding:
        state, last = "waiting", call
        call = next((wait for wait in waits if isinstance(wait, Entry)), None)
        if call is None and last and last.backward is not None and _absent(watch, last):
            call = last  # C++ made it, and C++ waits for it
        inside = "" if call else str(waits[0])
    return Status(
        state,
        stacks.describe(places),
        _seen(watch, call),
        inside,
        watch.broken is not None,
        tallies,
        watch.progress,
        time.process_time() - time.thread_time(),  # less the time that answering takes
        _seen(watch, watch.clash),
        _seen(watch, next((e for e in entries if about in (e.key, (e.group, e.number))), None)),
        {} if state == "running" else scheduler.read(),
    )


def log(watch: Watch, link: EmulatedLink) -> Log:
    """The times of the latest call that was timed."""
    entries, waits, (start, end) = list(watch.timed[0]), list(watch.timed[1]), watch.timed[2]
    if len(entries) == KEPT:  # the earliest have been dropped
        start = entries[0].started
    if len(waits) == KEPT:
        start = max(start, waits[0][1])
    blocks = [
        Block(0, entry, *times)
        if isinstance(entry, str)
        else Block(entry.key, (entry.within or entry).signature.name, *times)
        for entry, *times in waits
    ]
    # A call reaches the link just after the watch has seen it.
    starts, sent, ends = [entry.started for entry in entries], [], {}
    for passage in (p for p in list(link.passages) if start <= p.called <= end):
        if place := bisect.bisect_right(starts, passage.called):
            entry = entries[place - 1]
            name, ends[entry.key] = (entry.within or entry).signature.name, passage.ended
            sent.append(Block(entry.key, name, passage.first_byte, passage.last_byte))
    # DDP waits in C++, from when it has started the last all-reduce of a backward pass.
    last = {e.backward: e for e in entries if e.backward is not None and e.backward >= 0}
    blocks += [Block(e.key, e.signature.name, e.started, ends.get(e.key)) for e in last.values()]
    return Log(start, end, {entry.key: entry.started for entry in entries}, blocks, sent)


def _read_stacks(
    watch: Watch, link: EmulatedLink
) -> tuple[list[Entry | str], tuple[stacks.Place, ...]]:
    """What each thread waits in, or "" if it runs; and the main thread's place."""
    main = threading.main_thread().ident or 0
    frames = _frames_of_other_threads()
    idle = stacks.idle_threads(frames, watch.callers) | link.waiting
    if not watch.running:
        del frames[main]
    waits = [
        watch.waiting.get(thread) or stacks.inside_torch(frame)
        for thread, frame in frames.items()
        if thread not in idle
    ]
    return waits, stacks.learners_places(frames.get(main))


def _frames_of_other_threads() -> dict[int, FrameType]:
    # Python 3.11 holds a lock while it lists the frames. If a garbage collection starts meanwhile,
    # the whole process can deadlock: https://github.com/python/cpython/issues/106883
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    del frames[threading.get_ident()]  # a cycle, which would keep every frame's tensors alive
    return frames


def _seen(watch: Watch, entry: Entry | None) -> Seen | None:
    if entry is None:
        return None
    absent = _absent(watch, entry.within) if entry.within else ()
    shown = entry.within or entry
    site, absent = stacks.describe(shown.places), absent or _absent(watch, entry)
    by_torch, part = entry.backward is not None, entry.signature if entry.within else None
    return Seen(shown.signature, site, entry.key, shown.number, shown.ranks, absent, by_torch, part)


def _absent(watch: Watch, entry: Entry) -> tuple[int, ...]:
    others = (rank for rank in entry.ranks if rank != watch.rank)
    return tuple(rank for rank in others if not watch.board.has_claimed(rank, entry.key))
