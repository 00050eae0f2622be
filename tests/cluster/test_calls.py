import linecache
import os
import random
import sys
import threading

import numpy
import pytest
import torch
import torch.distributed as dist

from course_lib.cluster import Cluster, RankError, current_device
from course_lib.cluster.processes.variables import run_cell
from tests.cluster.jobs import assert_works
from tests.support import eventually


def test_results_come_back_by_rank(ranks):
    def job(a, *, fn):
        return dist.get_rank() + a + fn, current_device().type, torch.get_num_threads()

    assert ranks(3).run(job, 10, fn=100) == [(110 + r, "cpu", 1) for r in range(3)]


def test_ranks_start_after_the_driver_has_run_backward():
    def backward():
        w = torch.ones(200, 200, requires_grad=True)
        (w @ w).sum().backward()
        return w.grad[0, 0].item()

    expected = backward()
    with Cluster(2, "cpu") as cluster:
        assert cluster.run(backward) == [expected] * 2


def test_ranks_draw_different_random_numbers():
    def draw():
        return torch.rand((), dtype=torch.float64).item(), numpy.random.rand(), random.random()

    with Cluster(3, "cpu") as cluster:
        assert all(len(set(by_rank)) == 3 for by_rank in zip(*cluster.run(draw), strict=True))


def test_variables_move_both_ways(ranks):
    cluster = ranks(3)
    cluster.push(shared=torch.tensor([1.0]))
    cluster.scatter(own=[10, 20, 30])
    cluster.run(run_cell, "both = shared.item() + own + rank * world_size", "<cell>")
    assert cluster.pull("both") == [11, 24, 37]
    with pytest.raises(RankError, match=r"no variable 'absent'.*both"):
        cluster.pull("absent")
    with pytest.raises(ValueError, match=r"3 ranks, but `own` has 2 items"):
        cluster.scatter(own=[1, 2])
    with pytest.raises(ValueError, match=r"`own` is a Tensor.*push"):
        cluster.scatter(own=torch.ones(3))
    with pytest.raises(TypeError, match=r"scatter\(x=x\)"):
        cluster.scatter([1, 2, 3])
    with pytest.raises(TypeError, match="in quotes"):
        cluster.pull([1, 2, 3])


def test_ranks_follow_the_drivers_directory_and_import_path(ranks, tmp_path, monkeypatch):
    (tmp_path / "written_just_now.py").write_text("ANSWER = 42")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    found = ranks(2).run(lambda: (__import__("written_just_now").ANSWER, os.listdir()))
    assert all(answer == 42 and "written_just_now.py" in files for answer, files in found)


def test_what_cannot_be_pickled_is_named(ranks):
    cluster, lock = ranks(2), threading.Lock()
    with pytest.raises(TypeError, match=r"argument 2\['guard'\].*a lock"):
        cluster.run(print, 1, {"fine": 1, "guard": lock})
    with pytest.raises(TypeError, match=r"`lock` \(used by <lambda>\)"):
        cluster.run(lambda: lock)
    with pytest.raises(TypeError, match=r"`it`.*a Cluster"):
        cluster.push(it=cluster)
    with pytest.raises(RankError, match=r"rank 1's result\[1\].*a generator"):
        cluster.run(lambda: [0, (x for x in "ab") if dist.get_rank() else None])
    with pytest.raises(TypeError, match="takes a function"):
        cluster.run("print(1)")
    assert_works(cluster)


@pytest.mark.parametrize("name", ["<ipython-input-3-5f2a>", "/nowhere/ipykernel_7/512.py"])
def test_a_cell_as_ipython_7_stores_it_shows_in_a_traceback(ranks, monkeypatch, name):
    source, cell = "def job():\n    return [][1]\n", {}
    monkeypatch.setitem(linecache.cache, name, (len(source), 1e9, source.splitlines(True), name))
    exec(compile(source, name, "exec"), cell)
    with pytest.raises(RankError, match=r"return \[\]\[1\]"):
        ranks(2).run(cell["job"])


@pytest.mark.slow
def test_200_megabytes_travel_both_ways(ranks):
    sent = torch.arange(50_000_000, dtype=torch.int32)
    assert torch.equal(ranks(1).run(lambda x: x, sent)[0], sent)


def test_output_is_labelled_whoever_writes_it(ranks, capsys):
    def speak():
        print("héllo", dist.get_rank())
        os.write(1, b"from C\n")
        print("10%\r99%\rdone", end="", file=sys.stderr)

    ranks(2).run(speak)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [
        f"[rank {r}] {text}" for r in (0, 1) for text in ("from C", f"héllo {r}")
    ]
    assert err.splitlines() == ["[rank 0] done", "[rank 1] done"]


def test_a_flood_of_prints_arrives_whole(ranks, capsys):
    ranks(2).run(lambda: [print(f"line {i:060}") for i in range(50_000)] and None)
    lines = capsys.readouterr().out.splitlines()
    for rank in (0, 1):
        label = f"[rank {rank}]"
        own = [line for line in lines if line.startswith(label)]
        assert own == [f"{label} line {i:060}" for i in range(50_000)]


def test_output_appears_while_the_call_runs(ranks, tmp_path, monkeypatch):
    seen = tmp_path / "seen"

    class Screen:
        def write(self, text):
            if "[rank 1] waiting" in text:
                seen.touch()

        def flush(self):
            pass

    def wait_to_be_seen():
        if dist.get_rank() == 1:
            print("waiting")
        return eventually(seen.exists)

    monkeypatch.setattr(sys, "stdout", Screen())
    assert ranks(2).run(wait_to_be_seen) == [True, True]


def test_the_group_comes_back_after_the_user_destroys_it(ranks):
    ranks(2).run(dist.destroy_process_group)
    assert_works(ranks(2))
