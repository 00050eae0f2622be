"""Under torchrun, say so when the ranks have run different numbers of steps.

A rank that takes one step too many waits for messages that will never come, until the backend times
out, and a backend's error does not name the cause. So each rank posts, in torchrun's key-value
store, how many reductions it has begun. Posting does not wait for an answer. The others read those
counts only if a message fails, or while they wait to save or to compare their models.

A `Cluster` needs none of this, since it watches every call.
"""

import time
import uuid
from typing import Any

import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from course_lib.collectives import real_group
from course_lib.collectives.real_group import Progress, RealGroup

_PATIENCE = 30  # seconds of looking, after which a rank leaves the waiting to the backend
_LOOK_EVERY = 0.01

_progress = WeakIdKeyDictionary()  # of each process group that has had an optimizer


def watch_progress(group: RealGroup) -> None:
    """Have `group.announce()` post this rank's progress. Every rank must call it."""
    if not (dist.is_torchelastic_launched() and group.others):
        return
    key = group.process_group or dist.group.WORLD
    assert key is not None
    if key not in _progress:
        store = key.get_group_store()
        # The store outlives a restart of the ranks, so this run's counts go under a new name.
        name = uuid.uuid4().hex
        store.set(f"{name}/{group.rank}", "0")
        names = real_group.gather_objects(name, group.process_group)
        _progress[key] = Progress(store, [f"{own}/{rank}" for rank, own in enumerate(names)])
    group.progress = _progress[key]


def gather_objects(
    value: Any, process_group: dist.ProcessGroup | None, dst: int | None = None
) -> list[Any]:
    """Every rank's `value`. If another rank has gone on to a further step instead, raise."""
    key = process_group or dist.group.WORLD
    if key is not None and key in _progress:
        _wait_for_everyone(_progress[key], dist.get_rank(process_group))
    return real_group.gather_objects(value, process_group, dst)


def explain_if_uneven(error: RuntimeError, group: RealGroup) -> None:
    """If the backend has failed because another rank has stopped short, say so."""
    is_backends = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    if group.progress is not None and is_backends:
        counts = _counts(group.progress)
        if min(counts) < counts[group.rank]:
            raise _uneven(counts, group.rank, counts.index(min(counts))) from error


def _wait_for_everyone(progress: Progress, rank: int) -> None:
    progress.meetings += 1
    key, deadline = f"{progress.keys[0]}/{progress.meetings}", time.monotonic() + _PATIENCE
    present = progress.store.add(key, 1)
    while present < len(progress.keys) and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
        # The counts are read first, since a rank may rightly go on once everyone has come.
        counts, present = _counts(progress), progress.store.add(key, 0)
        if present < len(progress.keys) and max(counts) > progress.begun:
            raise _uneven(counts, counts.index(max(counts)), rank)


def _counts(progress: Progress) -> list[int]:
    return [int(count) for count in progress.store.multi_get(progress.keys)]


def _uneven(counts: list[int], ahead: int, behind: int) -> RuntimeError:
    return RuntimeError(
        f"The ranks have run different numbers of steps. Rank {ahead} has begun reduction "
        f"{counts[ahead]}, which needs every rank, but rank {behind} stopped after "
        f"{counts[behind]}. Unless it has failed with an error of its own, it probably had fewer "
        "batches. Every rank must run as many backward passes and steps; DistributedSampler gives "
        "each the same number of batches."
    )
