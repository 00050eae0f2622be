import os
import shutil
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch

from course_lib.cluster import MAX_RANKS, Cluster, ClusterError, group
from course_lib.cluster.processes.launcher import Launcher
from course_lib.commands import course_command
from tests.cluster.jobs import assert_works, pids
from tests.support import ROOT, all_end, eventually, python

SCRIPT = """
import torch.distributed as dist
from course_lib import Cluster

print("top of the script")
cluster = Cluster(2, start_method={start_method!r})
print(cluster.run(lambda: dist.get_rank()))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_leaves_nothing(tmp_path):
    """Only a rank that is spawned, and not forked, could import the script again."""
    temp = tmp_path / ("a temp folder with spaces " + "and a long name " * 4).strip()
    temp.mkdir()
    (tmp_path / "script.py").write_text(SCRIPT.format(start_method="spawn"))
    done = python(tmp_path / "script.py", TMPDIR=str(temp))
    assert (done.stdout, done.stderr) == ("top of the script\n[0, 1]\n", "")
    assert not list(temp.glob("course-ranks-*"))


@pytest.mark.slow
@linux_only
def test_a_hostname_that_does_not_resolve():
    namespace = ["unshare", "--uts", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("cannot make a namespace in which to change the hostname")
    script = "import socket; socket.sethostname('nowhere.invalid')" + SCRIPT.format(
        start_method=None
    )
    done = subprocess.run(
        [*namespace, sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (done.stdout, done.stderr) == ("top of the script\n[0, 1]\n", "")


@linux_only
def test_everything_listens_on_loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    with Cluster(2, "cpu") as cluster:
        assert_works(cluster)
        sockets = [s for pid in pids(cluster) for s in psutil.Process(pid).net_connections()]
    assert any(s.status == psutil.CONN_LISTEN for s in sockets)
    assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::1"}


def test_a_connection_without_the_secret_is_turned_away():
    cluster = Cluster(1, "cpu", start_method="spawn")  # slow enough for us to get there first
    with socket.create_connection(cluster._team._listener.getsockname(), timeout=60) as stranger:
        stranger.sendall(bytes(36))
        assert stranger.recv(1) == b""
    with cluster:
        assert_works(cluster)


def test_two_clusters_at_once_and_closing_one():
    with Cluster(2, "cpu") as first, Cluster(3, "cpu") as second:
        ended, folder = pids(first), first._team.folder
        first.close()
        assert not any(map(psutil.pid_exists, ended)) and not folder.exists()
        assert_works(second)
        with pytest.raises(ClusterError, match=r"it was closed\. Run again from the cell"):
            first.run(print)


def test_a_forgotten_cluster_ends():
    forgotten = pids(Cluster(2, "cpu"))
    assert all_end(forgotten)


@pytest.mark.slow
@pytest.mark.parametrize("with_launcher", [False, True])
def test_killing_the_driver_ends_busy_ranks(tmp_path, with_launcher):
    script = (
        "import os, time; from course_lib import Cluster\n"
        "Cluster(2, 'cpu').run(lambda: (print(os.getpid()), time.sleep(3000)))"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, stdout=subprocess.PIPE
    ) as driver:
        busy = [int(driver.stdout.readline().split()[-1]) for _ in range(2)]
        family = [process.pid for process in psutil.Process(driver.pid).children(recursive=True)]
        if with_launcher:
            psutil.Process(busy[0]).parent().kill()
        driver.kill()
    assert set(busy) < set(family) and all_end(family)
    assert eventually(lambda: not list(tmp_path.glob("course-ranks-*")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, f"from 1 to {MAX_RANKS}"),
        ({"world_size": MAX_RANKS + 1}, "simulated twins"),
        ({"world_size": 2.0}, "whole number"),
        ({"world_size": 2, "device": "tpu"}, "device must be"),
        ({"world_size": 2, "timeout": 0}, "timeout must be"),
        ({"world_size": 2, "start_method": "thread"}, "start_method must be"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Cluster(**options)


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r'device is "cuda", but.*Use "cpu"') as caught:
        Cluster(2, "cuda")
    assert str(caught.value).endswith(course_command("doctor"))
    monkeypatch.setenv("COURSE_DEVICE", "cuda")
    with pytest.raises(ValueError, match='COURSE_DEVICE is "cuda"'):
        Cluster(2)


@pytest.mark.parametrize(("gpus", "backend"), [(1, "gloo"), (3, "gloo"), (4, "nccl"), (8, "nccl")])
def test_nccl_needs_a_gpu_for_each_rank(monkeypatch, gpus, backend):
    monkeypatch.delenv("COURSE_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert group.choose_backend("cuda", 4) == backend
    assert group.choose_backend("cpu", 4) == "gloo"


@pytest.mark.parametrize("fault", ["no temp folder", "no python", "launcher dies"])
def test_ranks_that_cannot_start_say_why_on_every_use(monkeypatch, tmp_path, fault):
    with monkeypatch.context() as patch:
        if fault == "no temp folder":
            Launcher.shared()
            patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        elif fault == "no python":
            patch.setattr(Launcher, "_shared", None)
            patch.setattr(sys, "executable", str(tmp_path / "missing"))
        else:
            patch.setattr(Launcher, "_shared", None)
            patch.setattr("course_lib.cluster.processes.launcher._ENTRY", "import missing")
        cluster = Cluster(2, "cpu")
        for _ in range(2):
            with pytest.raises(
                ClusterError, match=r"(?s)could not start.*(missing|cannot find).*doctor"
            ) as caught:
                cluster.run(print)
            assert str(caught.value).endswith(course_command("doctor"))
    with cluster:
        assert_works(cluster)
