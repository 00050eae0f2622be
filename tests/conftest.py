import gc
import os
import sys
from contextlib import suppress

import pytest

from course_lib import Cluster
from course_lib.gpus import gpu_problem


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a warm cluster of n CPU ranks, shared by all tests."""
    clusters = {}

    def get(world_size):
        if world_size not in clusters:
            clusters[world_size] = Cluster(world_size, "cpu", timeout=60)
        return clusters[world_size]

    yield get
    for cluster in clusters.values():
        cluster.close()


def pytest_configure():
    """The tests run many more ranks than there are cores, which is quicker if one that wakes lets
    the running one finish its turn. Every process that we start inherits this."""
    if sys.platform == "linux":
        with suppress(OSError):  # a container may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would search torch, and ten thousand tests


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and gpu_problem():
        pytest.skip("needs a GPU")
