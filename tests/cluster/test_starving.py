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


@linux_only
@pytest.mark.slow
def test_a_backward_pass_that_is_starved_is_left_alone():
    def starve_rank_0():
        # Rank 0 gets about 1.5% of a core, as it would beside dozens of other ranks.
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        x = torch.ones(400, 400)
        started = time.thread_time()
        x @ x
        products = round(0.1 / (time.thread_time() - started)) + 1
        h = model(torch.ones(1)).expand(400, 400)
        for _ in range(products if dist.get_rank() == 0 else 1):
            h = x @ h / 400
        if dist.get_rank() == 1:
            return h.sum().backward()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        if (hog := os.fork()) == 0:  # it ends with its rank, whatever happens
            while True:
                pass
        os.nice(19)  # on Linux this is for one thread, so the rank still answers the driver
        h.sum().backward()
        os.kill(hog, 9)

    with Cluster(2, "cpu") as cluster:
        cluster.run(starve_rank_0)
