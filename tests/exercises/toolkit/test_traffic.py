"""The bytes that `watching_calls` charges to each rank, against counts made by hand."""

import pytest
import torch
import torch.distributed as dist

from course_lib.exercises.toolkit.real_ranks import watch_real_ranks


def one_of_each():
    """On three ranks, with a tensor of 24 bytes, and rank 1 as every root."""
    r, x = dist.get_rank(), torch.ones(6)
    three = [x.clone() for _ in range(3)]
    dist.broadcast(x, 1)
    dist.reduce(x, 1)
    dist.gather(x, three if r == 1 else None, 1)
    dist.scatter(x, three if r == 1 else None, 1)
    dist.all_reduce(x)
    dist.all_gather(three, x)
    dist.reduce_scatter(x, three)
    dist.all_to_all_single(three[0], x)
    dist.all_to_all_single(torch.empty(3 * (r + 1)), x, [r + 1] * 3, [1, 2, 3])
    dist.barrier()
    if r == 1:
        dist.send(x, 2)
        dist.recv(x)
    if r == 2:
        dist.recv(x, 1)
        dist.send(x, 1)
    dist.monitored_barrier()


@pytest.mark.slow
def test_each_call_is_charged_what_the_rank_sends():
    _, calls = watch_real_ranks(one_of_each, [()] * 3)
    assert [[call.sent for call in own] for own in calls] == [
        [0, 24, 24, 0, 32, 48, 48, 16, 20, 0, 0],
        [48, 0, 0, 48, 32, 48, 48, 16, 16, 0, 24, 0, 0],
        [0, 24, 24, 0, 32, 48, 48, 16, 12, 0, 0, 24, 0],
    ]
    assert [[(call.name, call.ranks) for call in own[-3:-1]] for own in calls[1:]] == [
        [("send", [1, 2]), ("recv_any_source", [0, 1, 2])],
        [("recv", [2, 1]), ("send", [2, 1])],
    ]
