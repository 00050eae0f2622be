"""A rank that gets little of the processor is slow, and not stuck."""

import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from course_lib.cluster import Cluster
from course_lib.cluster.watch import hang_detector, scheduler
from course_lib.cluster.watch.scheduler import ThreadUse
from course_lib.cluster.watch.status import Status
from tests.support import eventually

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports on threads")

# One thread at two looks, half a second apart.
THREADS = {
    "asleep": (ThreadUse(1, 0, 5, False), ThreadUse(1, 0, 5, False), False),
    "polling": (ThreadUse(1, 0, 5, False), ThreadUse(1.002, 0, 55, False), False),
    "polling under load": (ThreadUse(1, 0, 5, True), ThreadUse(1.0003, 0.6, 12, True), False),
    "never given a core": (ThreadUse(1, 0, 5, True), ThreadUse(1, 0, 5, True), True),
    "starved, in bursts": (ThreadUse(1, 0, 5, False), ThreadUse(1.01, 0.4, 30, False), True),
}


@pytest.mark.parametrize("name", THREADS)
def test_a_starved_thread_has_work_and_an_idle_one_has_none(name):
    before, after, has_work = THREADS[name]
    assert scheduler.has_work([{7: before}, {7: after}], 0.5) == has_work


@pytest.mark.parametrize(("share", "has_work"), [(1 / 28, True), (0.003, False)])
def test_ranks_that_take_turns_on_a_core_have_work_on_any_system(share, has_work):
    looks = [dict.fromkeys(range(28), Status("waiting", cpu_seconds=s)) for s in (0, 4 * share)]
    assert hang_detector._has_work(looks, 4) == has_work


@linux_only
def test_a_sleeping_thread_is_read_and_the_reader_is_left_out():
    done = threading.Event()
    sleeper = threading.Thread(target=done.wait)
    sleeper.start()
    try:
        assert eventually(lambda: not scheduler.read()[sleeper.native_id].awake)
        assert scheduler.read()[sleeper.native_id].sleeps > 0
        assert threading.get_native_id() not in scheduler.read()
    finally:
        done.set()


class LeftAlone(Exception):
    """The driver has judged the starved rank several times, and has let it go on."""


@linux_only
def test_a_backward_pass_that_is_starved_is_left_alone(eager, monkeypatch):
    def starve_rank_0():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        x, h = torch.ones(400, 400), model(torch.ones(1)).expand(400, 400)
        started = time.thread_time()
        while dist.get_rank() == 0 and time.thread_time() < started + 0.3:
            h = x @ h / 400
        if dist.get_rank() == 0:  # it gets about 1.5% of a core, as beside dozens of other ranks
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            if os.fork() == 0:  # this process ends with its rank
                while True:
                    pass
            os.nice(19)  # on Linux this is for one thread, so the rank still answers the driver
        h.sum().backward()

    has_work, hard_cases = hang_detector._has_work, []

    def count_the_hard_cases(looks, seconds):
        """Those are where all ranks seem to wait, and rank 0 uses as little time as an idle one."""
        if len(hard_cases) == 3:
            raise LeftAlone
        if looks[-1][0].cpu_seconds - looks[0][0].cpu_seconds < scheduler.IDLE_SHARE * seconds:
            hard_cases.append(looks)
        return has_work(looks, seconds)

    monkeypatch.setattr(hang_detector, "_has_work", count_the_hard_cases)
    # A backward pass that simply ended would prove nothing, since it may never have been judged.
    with Cluster(2, "cpu") as cluster, pytest.raises(LeftAlone):
        cluster.run(starve_rank_0)
