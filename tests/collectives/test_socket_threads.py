import os
import sys
from pathlib import Path

import psutil
import pytest
import torch

from course_lib import Cluster
from course_lib.zero import Zero


def batch_threads():
    ids = [own.id for own in psutil.Process().threads()]
    ids = [own for own in ids if os.sched_getscheduler(own) == os.SCHED_BATCH]
    return [Path(f"/proc/self/task/{own}/comm").read_text(encoding="utf-8").strip() for own in ids]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this scheduling policy")
def test_an_optimizer_changes_the_policy_of_gloos_socket_thread_and_of_no_other():
    def before_and_after():
        for thread in psutil.Process().threads():  # undo what they inherit from conftest.py
            os.sched_setscheduler(thread.id, os.SCHED_OTHER, os.sched_param(0))
        before = batch_threads()
        Zero(torch.nn.Linear(2, 2), torch.optim.SGD)
        return before, batch_threads()

    with Cluster(2, "cpu") as cluster:
        assert cluster.run(before_and_after) == [([], ["gloo_tcp_loop"])] * 2
