import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
import torch
import torch.distributed as dist

from course_lib.cluster import Cluster, RankError, calls
from course_lib.cluster.processes import output
from course_lib.cluster.processes.variables import run_cell
from tests.cluster.jobs import assert_works, frees_blocked_ranks, pids
from tests.support import all_end, eventually

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


@pytest.fixture
def cluster():
    # The timeout is far beyond any test's patience, so it is never what ends a wait.
    with Cluster(3, "cpu", timeout=3000) as cluster:
        cluster.push(kept="still here")
        yield cluster


def on_rank_1(action, others=dist.barrier):
    return lambda: action() if dist.get_rank() == 1 else others()


def explode():
    raise KeyError("the real cause")


def spin():
    while True:
        pass


WAITS = {
    "all_reduce": lambda: dist.all_reduce(torch.ones(3)),
    "recv": lambda: dist.recv(torch.ones(3), (dist.get_rank() + 1) % 3),
    "sleep": lambda: time.sleep(3000),
    "spin": spin,
    "nothing": lambda: None,
}


def waits(*names):
    blocked = ("all_reduce", "recv")
    return [pytest.param(n, marks=[frees_blocked_ranks] if n in blocked else []) for n in names]


@pytest.mark.parametrize("others", waits(*WAITS))
def test_one_rank_raises_and_all_keep_their_variables(cluster, no_grace, others):
    with pytest.raises(RankError) as caught:
        cluster.run(on_rank_1(explode, WAITS[others]))
    message = str(caught.value)
    assert caught.value.rank == 1
    assert 'raise KeyError("the real cause")' in message and "keep their variables" in message
    assert "Connection" not in message and "course_lib" not in message and "DDP" not in message
    assert_works(cluster)
    assert cluster.pull("kept") == ["still here"] * 3


def test_the_same_error_everywhere_is_shown_once_and_keeps_the_group(cluster):
    cluster.run(lambda: dist.new_group() and None)  # it would end with the default group
    with pytest.raises(RankError, match="Ranks 0, 1 and 2 raised") as caught:
        cluster.run(explode)
    assert str(caught.value).count("Traceback") == 1 and "group" not in str(caught.value)
    assert cluster.run(dist.get_pg_count) == [2] * 3


@frees_blocked_ranks
def test_it_says_when_the_users_objects_hold_the_old_group(cluster, no_grace):
    source = "import torch; ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))"
    cluster.run(run_cell, source, "<cell>")
    with pytest.raises(RankError, match="DDP model again"):
        cluster.run(on_rank_1(explode))
    assert_works(cluster)


@frees_blocked_ranks
def test_sys_exit_is_an_error_like_any_other(cluster, no_grace):
    with pytest.raises(RankError, match="SystemExit: 3"):
        cluster.run(on_rank_1(lambda: sys.exit(3)))
    assert cluster.pull("kept") == ["still here"] * 3


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by SIGKILL"),
        (lambda: os._exit(7), "Rank 1 exited with code 7"),
    ],
)
def test_a_rank_dies(cluster, die, message, capsys):
    before = pids(cluster)
    with pytest.raises(RankError, match=f"{message}.*without the old variables"):
        cluster.run(on_rank_1(lambda: print("last words") or die()))
    assert "[rank 1] last words" in capsys.readouterr().out
    assert not any(map(psutil.pid_exists, before))
    assert_works(cluster)


def test_a_rank_that_dies_between_calls_is_reported(cluster):
    victim = pids(cluster)[2]
    os.kill(victim, signal.SIGTERM)
    assert all_end([victim])
    with pytest.raises(RankError, match="Rank 2 was killed by SIGTERM"):
        assert_works(cluster)
    assert_works(cluster)


@contextmanager
def resumed_in_the_end(pid):
    """So that a test fails, and does not hang, if the driver waits for a stopped rank."""
    timer = threading.Timer(60, os.kill, (pid, signal.SIGCONT))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@pytest.mark.parametrize("size", [10, 40_000_000])
def test_a_stopped_rank_is_named_whatever_the_size_of_the_call(size):
    with Cluster(2, "cpu") as cluster:
        before = pids(cluster)
        cluster._team.plan = replace(cluster._team.plan, timeout=1)  # starting may need longer
        os.kill(before[1], signal.SIGSTOP)
        assert eventually(lambda: psutil.Process(before[1]).status() == psutil.STATUS_STOPPED)
        named = r"Rank 1 did not read .* for 1 s.*paused"
        with resumed_in_the_end(before[1]), pytest.raises(RankError, match=named) as caught:
            cluster.push(x=bytes(size))
        assert caught.value.rank == 1 and all_end(before)
        assert_works(cluster)


@pytest.mark.parametrize("when", ["before a large call", "during a call"])
def test_a_pause_is_mentioned_and_does_no_harm(cluster, monkeypatch, when):
    paused, notes = pids(cluster)[1], []

    def resume_once_named(printer, warning):
        if "rank 1" in warning:
            notes.append(warning)
            os.kill(paused, signal.SIGCONT)

    monkeypatch.setattr(calls, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(output.Printer, "show_progress", resume_once_named)
    with resumed_in_the_end(paused):
        if when == "during a call":
            cluster.run(on_rank_1(lambda: os.kill(paused, signal.SIGSTOP), others=int))
        else:
            os.kill(paused, signal.SIGSTOP)
            assert cluster.run(len, bytes(40_000_000)) == [40_000_000] * 3
    assert notes and cluster.pull("kept") == ["still here"] * 3


def test_a_rank_that_ignores_every_signal_is_killed_with_its_children(cluster, monkeypatch):
    def start_child():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return subprocess.Popen(["sleep", "3000"]).pid

    def be_stubborn():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(3000)

    monkeypatch.setattr(calls, "_ABORT_SECONDS", 0.5)
    before = pids(cluster) + cluster.run(start_child)
    with pytest.raises(RankError, match=r"(?s)the real cause.*without the old variables"):
        cluster.run(on_rank_1(explode, be_stubborn))
    assert all_end(before)
    assert_works(cluster)


@pytest.mark.parametrize("wait", waits("recv", "sleep", "spin"))
def test_an_interrupt_returns_control(cluster, wait, tmp_path):
    def hang():
        (tmp_path / str(dist.get_rank())).touch()
        WAITS[wait if dist.get_rank() else "sleep"]()  # rank 0 keeps it from being a deadlock

    def interrupt():
        eventually(lambda: len(list(tmp_path.iterdir())) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt, match=r"(?s)where the ranks were.*in hang: "):
            cluster.run(hang)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_works(cluster)
    assert cluster.pull("kept") == ["still here"] * 3


def test_unwatched_a_skipped_collective_times_out():
    with Cluster(2, "cpu", timeout=2, watch=False) as cluster:
        assert cluster.run(lambda: hasattr(dist.Work.wait, "__wrapped__")) == [False] * 2
        with pytest.raises(RankError, match=r"(?s)Rank 0 raised.*Timed out"):
            cluster.run(on_rank_1(lambda: None))
        assert_works(cluster)


@frees_blocked_ranks
def test_recoveries_leak_nothing(cluster, no_grace):
    def descriptors():
        return [psutil.Process(pid).num_fds() for pid in pids(cluster)]

    counts = []
    for _ in range(3):
        with pytest.raises(RankError):
            cluster.run(on_rank_1(explode))
        counts.append(descriptors())
    assert counts[-1] == counts[0]
