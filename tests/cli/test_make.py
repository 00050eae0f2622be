"""What the make targets run, and what they say before pip would fail."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from tools import check_platform

needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def make(*arguments, **environment):
    # An outer `make test ARGS=...` hands its variables on through the environment.
    outer = ("MAKEFLAGS", "MAKELEVEL", "ARGS", "BACKEND", "TORCH_INDEX", "COURSE_BACKEND")
    inherited = {name: value for name, value in os.environ.items() if name not in outer}
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(["make", "-s", *arguments], env=inherited | environment, **options)


def seen_by_python(tmp_path, variable, *arguments):
    """The value of `variable` in each Python that a target starts, on a machine with two GPUs."""
    (python := tmp_path / "python").write_text(f'#!/bin/sh\necho "${{{variable}-unset}}"\n')
    python.chmod(0o755)
    done = make(*arguments, "VENV=", f"PYTHON={python}", CUDA_VISIBLE_DEVICES="0,1")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@needs_make
@pytest.mark.parametrize("target", ["test", "test-slow", "test-browser", "notebooks", "run-cpu"])
def test_targets_for_the_cpu_do_not_see_the_gpus(tmp_path, target):
    assert seen_by_python(tmp_path, "CUDA_VISIBLE_DEVICES", target) == [""]


@needs_make
@pytest.mark.parametrize(("target", "runs"), [("test-gpu", 2), ("run-gpu", 1)])
def test_targets_for_the_gpu_see_them_and_take_a_backend(tmp_path, target, runs):
    assert set(seen_by_python(tmp_path, "CUDA_VISIBLE_DEVICES", target)) == {"0,1"}
    assert set(seen_by_python(tmp_path, "COURSE_BACKEND", target)) == {"unset"}
    assert seen_by_python(tmp_path, "COURSE_BACKEND", target, "BACKEND=nccl").count("nccl") == runs


def pretend(patch, python="3.13.1", system="Linux", machine="x86_64", macos="", glibc=""):
    patch.setattr(platform, "python_version", lambda: python)
    patch.setattr(platform, "system", lambda: system)
    patch.setattr(platform, "machine", lambda: machine)
    patch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), machine))
    patch.setattr(platform, "libc_ver", lambda: ("glibc" if glibc else "", glibc))


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"python": "3.15.0rc1"}, "no wheel on PyPI for Python 3.15"),
        ({"python": "3.9.6"}, "needs Python 3.11 or later"),
        ({"system": "Darwin", "macos": "15.1"}, "Intel Macs"),
        ({"system": "Darwin", "machine": "arm64", "macos": "13.7.1"}, "macOS 13.7.1"),
        ({"glibc": "2.17"}, "glibc 2.17"),
        ({"system": "Darwin", "machine": "arm64", "macos": "14.0"}, ""),
        ({"python": "3.14.2", "glibc": "2.28"}, ""),
        ({"python": "3.11.0", "system": "Windows", "machine": "AMD64"}, ""),
    ],
)
def test_a_machine_with_no_wheel_is_told_so(monkeypatch, capsys, machine, message):
    pretend(monkeypatch, **machine)
    assert check_platform.main([]) == bool(message)
    said = capsys.readouterr().err
    assert message in said and bool(said) == bool(message)


def test_another_index_may_still_be_tried(monkeypatch, capsys):
    pretend(monkeypatch, python="3.15.0")
    assert check_platform.main(["--other-index"]) == 0
    assert "no wheel on PyPI" in capsys.readouterr().err


def test_the_limits_are_those_of_the_pinned_torch():
    assert f"\ntorch=={check_platform.TORCH}\n" in (ROOT / "constraints.txt").read_text()


@needs_make
def test_make_says_so_before_it_creates_anything(tmp_path):
    patch = "import platform, sys\nplatform.python_version = lambda: '3.15.0'\n"
    patch += "sys.modules['venv'] = None\n"  # so that a missed check cannot go on to install
    (tmp_path / "sitecustomize.py").write_text(patch)
    venv = tmp_path / "venv"
    done = make("install", f"VENV={venv}", f"PYTHON={sys.executable}", PYTHONPATH=str(tmp_path))
    assert done.returncode and "no wheel on PyPI for Python 3.15" in done.stderr
    assert "venv" not in done.stderr.splitlines()[0] and not venv.exists()
