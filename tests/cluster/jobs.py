"""Small things for ranks to do."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

SLOW = 1  # second: longer than an `eager` driver takes to report a deadlock

frees_blocked_ranks = pytest.mark.skipif(
    sys.platform in ("darwin", "win32"),
    reason="on macOS and Windows, a rank that is blocked in gloo cannot be freed, and is restarted",
)


def total_of_ranks():
    x = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(x)
    return x.item()


def assert_works(cluster):
    n = cluster.world_size
    assert cluster.run(total_of_ranks) == [n * (n + 1) // 2] * n


def pids(cluster):
    return cluster.run(os.getpid)
