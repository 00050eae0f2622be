"""A full disk, or a failure of one cluster's files, harms no other cluster."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from course_lib.cluster import Cluster, ClusterError, RankError
from course_lib.cluster.processes import plan
from course_lib.cluster.watch import board
from tests.cluster.jobs import assert_works, pids
from tests.support import ROOT

ON_A_SMALL_DISK = """
import contextlib, os, pathlib, pytest
from course_lib.cluster import Cluster, ClusterError, RankError
from tests.cluster.jobs import assert_works, pids

temp = pathlib.Path(os.environ["TMPDIR"])
named = f"temporary folder {temp} is full"

def fill():
    with contextlib.suppress(OSError), open(temp / "filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))

with Cluster(2, "cpu") as staying, Cluster(2, "cpu") as closing:
    before = pids(staying)
    fill()
    closing.close()
    assert_works(staying)
    fill()
    with pytest.raises(RankError, match=named):
        staying.run(print, "x" * 10_000)
    fill()
    with pytest.raises(ClusterError, match=named):
        Cluster(2, "cpu").run(int)
    assert pids(staying) == before
assert not list(temp.glob("course-ranks-*"))
"""


@pytest.mark.slow
def test_the_disk_fills_while_one_cluster_closes(tmp_path):
    # The mount belongs to a namespace of its own, and so ends with the script.
    mount = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("cannot mount a small disk in a namespace")
    done = subprocess.run(
        [*mount, sys.executable, "-c", ON_A_SMALL_DISK],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


def test_a_cluster_that_finds_the_disk_full_names_it_and_leaves_no_folder(monkeypatch, tmp_path):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(board, "create", no_room)
    with pytest.raises(ClusterError, match="is full") as caught:
        Cluster(2, "cpu").run(int)
    assert str(tmp_path) in str(caught.value) and not list(tmp_path.iterdir())


def test_the_launcher_outlives_a_cluster_that_it_cannot_start(ranks, monkeypatch):
    before = pids(ranks(2))
    monkeypatch.setattr(plan.Plan, "save", lambda _, folder: (folder / "plan.json").mkdir())
    with pytest.raises(ClusterError, match=r"could not start: \w+Error.*plan\.json"):
        Cluster(2, "cpu").run(int)
    assert pids(ranks(2)) == before


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be deleted there")
def test_exit_codes_do_not_travel_through_the_folder():
    with Cluster(2, "cpu") as cluster:
        shutil.rmtree(cluster._team.folder)
        with pytest.raises(RankError, match="exited with code 7"):
            cluster.run(os._exit, 7)
        assert_works(cluster)
