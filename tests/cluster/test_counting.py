"""The watching that NCCL gets, tried on gloo. A sleep stands for a read that waits for the GPU."""

import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from course_lib.cluster import Cluster, ClusterError, DeadlockError, MismatchError
from course_lib.cluster.processes import plan
from course_lib.cluster.watch import counting
from course_lib.cluster.watch.status import Status, Tally
from tests.cluster.jobs import SLOW, assert_works

pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture(scope="module")
def cluster():
    def counted(*settings):
        return replace(plan.make_plan(*settings), counts_only=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("course_lib.cluster.cluster.make_plan", counted)
        cluster = Cluster(3, "cpu", timeout=3000)
    with cluster:
        yield cluster


def run(cluster, job):
    return cluster.run(lambda: job(dist.get_rank(), torch.ones(4)))


def test_a_skipped_collective_is_explained_wherever_the_rank_waits(cluster):
    def job(r, x):
        dist.broadcast(x, 1)
        if r == 0:
            dist.all_gather([x.clone() for _ in range(3)], x, async_op=True)
            dist.all_reduce(x, async_op=True)
            time.sleep(60)

    with pytest.raises(DeadlockError) as caught:
        run(cluster, job)
    for phrase in (
        "rank 0 waits for ranks 1 and 2, which have already finished",
        "Rank 0: waiting in all_gather(float32[4]), collective no. 2",
        "in job: time.sleep(60)",
        "in job: dist.all_gather(",
        "Ranks 1 and 2: finished; the last call was broadcast",
    ):
        assert phrase in str(caught.value)
    assert_works(cluster)


def test_a_collective_that_is_left_over_is_explained(cluster):
    with pytest.raises(MismatchError, match="rank 0 finished without calling a collective"):
        run(cluster, lambda r, x: r and dist.all_reduce(x, async_op=True) and None)
    assert_works(cluster)


def test_calls_are_not_compared(cluster):
    run(cluster, lambda r, x: dist.all_reduce(x if r else x.view(2, 2)))
    with pytest.raises(ClusterError, match="on gloo, records a timeline"):
        cluster.timeline()


def test_a_right_program_is_left_alone(cluster):
    def job(r, x):
        pair = dist.new_group([0, 1])
        if r < 2:
            dist.all_reduce(x, group=pair)
            dist.send(x, 1) if r == 0 else dist.recv(x, 0)
        if r == 0:
            time.sleep(SLOW)  # it is ahead of no one, although the others have finished

    run(cluster, job)
    assert_works(cluster)


def test_a_gap_needs_both_counts_and_a_rank_that_has_finished():
    def gap(state, seen, total):
        tallies = [{5: Tally((0, 1), *counts)} for counts in ((2, 2), (seen, total))]
        ranks = [Status("running", tallies=tallies[0]), Status(state, tallies=tallies[1])]
        return counting.find_gap(dict(enumerate(ranks)))

    assert gap("finished", 1, 1) == counting.Gap(group=5, number=2, started=(0,), skipped=(1,))
    assert not any([gap("running", 1, 1), gap("finished", 1, 2), gap("finished", 2, 1)])


@pytest.mark.parametrize("watch", [True, False])
def test_nccl_is_counted_unless_watching_is_off(monkeypatch, watch):
    monkeypatch.setattr(plan.group, "choose_backend", lambda *_: "nccl")
    made = plan.make_plan(2, "cpu", 300, None, watch)
    assert (made.watch, made.counts_only) == (watch, True)
