"""Broken programs get their diagnosis, and right ones, however odd, are left alone."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce as imported_by_name
from torch.nn.parallel import DistributedDataParallel

from course_lib.cluster import Cluster, ClusterError, DeadlockError, MismatchError, RankError
from course_lib.cluster.watch import board
from course_lib.collectives import real
from course_lib.zero import Zero
from tests.cluster.jobs import SLOW, assert_works, frees_blocked_ranks

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals"),
    pytest.mark.usefixtures("eager"),
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3, "cpu", timeout=3000) as cluster:
        yield cluster


def run(cluster, job):
    return cluster.run(lambda: job(dist.get_rank(), torch.ones(4)))


def skips(r, x):
    dist.barrier()
    if r == 0:
        imported_by_name(x)


def waits_later(r, x):
    if r != 1:
        work = dist.all_reduce(x, async_op=True)
        work.wait()


def waits_on_a_future_beside_an_idle_pool(r, x):
    with ThreadPoolExecutor(1) as pool:
        if pool.submit(int, r).result():
            dist.all_reduce(x, async_op=True).get_future().wait()


def swaps_two(r, x):
    calls = [lambda: dist.all_reduce(x), lambda: dist.broadcast(x, 0)]
    for call in calls[::-1] if r == 2 else calls:
        call()


def in_a_subgroup(r, x):
    pair = dist.new_group([1, 2])
    if r == 2:
        dist.broadcast(x, 2, pair)


def extra_step(r, x, wrap):
    model, step = wrap(torch.nn.Linear(4, 4))
    for _ in range(3 if r == 0 else 2):
        model(x).sum().backward()
        step()


def ddp(model):
    return DistributedDataParallel(model), lambda: None


def zero(model):
    return model, Zero(model, torch.optim.SGD, lr=0.1).step


def ddp_then_loss(r, x):
    extra_step(r, x, ddp)
    dist.all_reduce(x)


DEADLOCKS = {
    "skip": (
        skips,
        "rank 0 waits for ranks 1 and 2, which have already finished",
        "Rank 0: waiting in all_reduce(float32[4]), collective no. 2",
        "in skips: imported_by_name(x)",
        "Ranks 1 and 2: finished; the last call was barrier()",
    ),
    "asynchronous": (waits_later, "for rank 1", "work.wait()", "async_op=True)"),
    "future": (waits_on_a_future_beside_an_idle_pool, "for rank 0", "get_future().wait()"),
    "both receive": (
        lambda r, x: r < 2 and dist.recv(x, 1 - r),
        "ranks 0 and 1 are waiting to receive from each other",
        "Rank 1: waiting in recv(float32[4], src=0)",
    ),
    "both receive from anyone": (lambda r, x: r and dist.recv(x), "to receive from each other"),
    "ring of sends": (lambda r, x: dist.send(x, (r + 1) % 3), "to send to one another"),
    "receive or barrier": (
        lambda r, x: dist.barrier() if r else dist.recv(x, 1),
        "ranks 0 and 1 are waiting for each other",
    ),
    "subgroup": (in_a_subgroup, "rank 2 waits for rank 1", "src=2", "of the group [1, 2]"),
    "ours": (lambda r, x: r and real.all_gather(x), "waiting in real.all_gather(float32[4])"),
    "DDP": (lambda r, x: extra_step(r, x, ddp), "made inside torch", "sum().backward()"),
    "Zero": (lambda r, x: extra_step(r, x, zero), "rank 0 waits for", "sum().backward()"),
}
MISMATCHES = {
    "order": (swaps_two, "different order", "Rank 2: called broadcast(float32[4], src=0)"),
    "length": (
        lambda r, x: dist.all_reduce(x[: 3 + (r == 1)]),
        "all_reduce with different shapes",
        "Ranks 0 and 2: called all_reduce(float32[3])",
    ),
    "transposed": (lambda r, x: dist.all_reduce(torch.ones((2, 3) if r else (3, 2))), "shapes"),
    "dtype": (lambda r, x: dist.all_reduce(x if r else x.int()), "dtypes", "(int32[4])"),
    "source": (lambda r, x: dist.broadcast(x, r), "different sources", "src=2"),
    "destination": (lambda r, x: dist.reduce(x, r), "different destinations"),
    "op": (lambda r, x: dist.all_reduce(x, dist.ReduceOp.MAX if r else dist.ReduceOp.SUM), "MAX"),
    "message": (
        lambda r, x: dist.recv(x[:2], 0) if r == 1 else r or dist.send(x, 1),
        "a send and its receive have different shapes",
    ),
    "splits": (
        lambda r, x: dist.all_to_all_single(x.clone(), x, [2, 1, 1], [2, 1, 1]),
        "different sizes",
    ),
    "ours, though padded alike": (
        lambda r, x: real.all_reduce(x[: 2 + (r == 1)]),
        "real.all_reduce with different shapes",
    ),
    "ours, source": (lambda r, x: real.broadcast(x, src=r), "real.broadcast with different sour"),
    "never waited for": (
        lambda r, x: r and dist.all_reduce(x, async_op=True) and None,
        "rank 0 finished without calling a collective",
    ),
    "DDP against the loss": (ddp_then_loss, "(float32[20])", "(float32[4])", "different lines"),
}


@frees_blocked_ranks
@pytest.mark.parametrize("name", [*DEADLOCKS, *MISMATCHES])
def test_a_fault_is_explained_and_the_ranks_keep_their_variables(cluster, name):
    job, *phrases = (DEADLOCKS | MISMATCHES)[name]
    cluster.push(kept=name)
    with pytest.raises(DeadlockError if name in DEADLOCKS else MismatchError) as caught:
        run(cluster, job)
    for phrase in [*phrases, "test_watching.py, line", "keep their variables"]:
        assert phrase in str(caught.value)
    assert_works(cluster)
    assert cluster.pull("kept") == [name] * 3


def test_a_death_shows_the_last_call_of_the_dead_and_where_the_others_are(cluster):
    def job(r, x):
        dist.broadcast(x, 0)
        if r == 1:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3000)

    with pytest.raises(RankError, match="without the old variables") as caught:
        run(cluster, job)
    assert "Rank 1: died; the last call was broadcast(float32[4], src=0)" in str(caught.value)
    assert "in job: dist.broadcast(x, 0)" in str(caught.value)
    assert "in job: time.sleep(3000)" in str(caught.value)


def sleeps_with_a_collective_in_flight(r, x):
    work = dist.all_reduce(x, async_op=True) if r == 0 else dist.recv(x.clone(), 0)
    if r == 0:
        time.sleep(SLOW)
        dist.send(torch.ones(4), 1), dist.send(torch.ones(4), 2)
    work.wait() if r == 0 else dist.all_reduce(x)


def sleeps_in_a_hook_under_ddp(r, x):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    output = model(x)
    output.register_hook(lambda _: time.sleep(SLOW * (r == 0)))
    output.sum().backward()


def sends_from_a_thread_after_returning(r, x):
    if r == 0:
        threading.Thread(target=lambda: (time.sleep(SLOW), dist.send(x, 1)), daemon=True).start()
    elif r == 1:
        dist.recv(x, 0)


def is_paused_by_the_system(r, x):
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if r == 1:
        threading.Timer(SLOW, os.kill, (pids[0], signal.SIGCONT)).start()
    if r == 0:
        os.kill(pids[0], signal.SIGSTOP)
    dist.barrier()


def joins_under_ddp(r, x):
    model = DistributedDataParallel(torch.nn.Linear(4, 4), find_unused_parameters=True)
    with model.join():
        for _ in range(2 + r):
            model(x).sum().backward()
    dist.monitored_barrier(timeout=timedelta(seconds=60))
    dist.barrier()


def differs_where_it_may(r, x):
    dist.broadcast(torch.ones(1) if r else torch.tensor(1.0), 0)
    dist.all_to_all_single(torch.ones(3 * r), torch.ones(3), [r] * 3, [0, 1, 2])
    real.all_gather(x[:r], [0, 1, 2])
    real.all_reduce(x, collectives="native") if r else dist.all_reduce(x)
    real.broadcast(x[:2])
    if r:
        dist.send(x, 0), dist.send(x[:r].int(), 0)
    else:  # from any rank, and then in a shape of its own
        first = dist.recv(x)
        dist.recv(x[:first].int(), first)
        dist.recv(x.view(2, 2), 3 - first), dist.recv(x[: 3 - first].int(), 3 - first)


def is_refused_by_torch_and_tries_again(r, x):
    if r == 0:
        with pytest.raises((RuntimeError, ValueError), match="invalid root rank"):
            dist.broadcast(x, 7)
    dist.broadcast(x, 0)


@pytest.mark.parametrize(
    "job",
    [
        sleeps_with_a_collective_in_flight,
        sleeps_in_a_hook_under_ddp,
        sends_from_a_thread_after_returning,
        is_paused_by_the_system,
        joins_under_ddp,
        differs_where_it_may,
        is_refused_by_torch_and_tries_again,
    ],
)
def test_a_right_program_is_left_alone(cluster, job):
    run(cluster, job)
    assert_works(cluster)


def test_a_message_may_be_received_in_a_later_call(cluster):
    def start(r, x):
        dist.pending = dist.isend(x * 7, 1) if r == 0 else None

    def finish(r, x):
        dist.pending.wait() if r == 0 else r == 1 and dist.recv(x, 0)
        return x[0].item()

    run(cluster, start)
    assert run(cluster, finish) == [1, 7, 1]


def test_looking_at_a_rank_does_not_freeze_it_when_garbage_is_due_to_be_collected():
    class Garbage:
        """Freeing a `threading.local` takes the lock that Python holds while it lists frames."""

        def __init__(self):
            self.cycle, self.local = self, threading.local()

        def __del__(self):
            Garbage()

    def job(r, x):
        if r == 0:
            gc.set_threshold(1)
            Garbage()
            for _ in range(20):
                (lambda: time.sleep(SLOW / 20))()  # a new frame, for which a look must allocate
        dist.all_reduce(x)
        return x.tolist()

    with Cluster(2, "cpu", timeout=20) as cluster:
        assert run(cluster, job) == [[2.0] * 4] * 2


def test_the_later_of_two_claims_sees_the_earlier(tmp_path):
    board.create(tmp_path, 3)
    boards = [board.Board(tmp_path, rank, 3) for rank in range(3)]
    key, same_slot = hash((1, 2)), hash((1, 2)) + (1 << 40)
    assert boards[0].claim(key, 5) and boards[1].claim(key, 5) and boards[2].claim(same_slot, 6)
    assert not boards[2].has_claimed(2, key) and not boards[2].claim(key, 6)


@pytest.mark.parametrize("how", ["torch", "ours", "DDP"])
def test_the_timeline_shows_who_waited_for_whom(cluster, how):
    def job(r, x):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        if r == 2:
            time.sleep(SLOW)
        calls = {"torch": dist.all_reduce, "ours": real.all_reduce}
        calls.get(how, lambda x: model(x).sum().backward())(x)

    run(cluster, job)
    cluster.push(leaves_the_timeline=True)
    timeline = cluster.timeline()
    waited_for, waits = timeline.waited_for(), timeline.seconds("wait")
    assert max(waited_for) == waited_for[2] and min(waits) == waits[2]
    assert sum(waited_for) == pytest.approx(sum(waits))
    for lane in timeline.intervals:
        assert all(a.end == b.start for a, b in zip(lane, lane[1:], strict=False))  # noqa: RUF007
    longest = max(timeline.intervals[0], key=lambda part: part.end - part.start)
    assert longest[2:] == ("wait", "real.all_reduce" if how == "ours" else "all_reduce", 2)


@pytest.mark.parametrize(("watch", "message"), [(True, "not run anything"), (False, "watch=True")])
def test_a_missing_timeline_is_explained(watch, message):
    with Cluster(1, "cpu", watch=watch) as cluster, pytest.raises(ClusterError, match=message):
        cluster.timeline()
