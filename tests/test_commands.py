import os
import shlex
import subprocess
import sys

import pytest

from course_lib.commands import course_command
from tests.support import ROOT


@pytest.mark.slow
def test_the_command_runs_in_a_terminal_that_has_no_python():
    done = subprocess.run(
        course_command("--help"),
        shell=True,
        cwd=ROOT,
        env={**os.environ, "PATH": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "doctor" in done.stdout, done.stderr


def test_spaces_and_quotes_survive_a_posix_shell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(sys, "executable", "/home/O'Neil/my course/python")
    words = shlex.split(course_command("grade", "week $1"))
    assert words == [sys.executable, "-m", "course_lib", "grade", "week $1"]


def test_windows_gets_its_own_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(sys, "executable", r"C:\My Course\python.exe")
    assert course_command("doctor") == r'"C:\My Course\python.exe" -m course_lib doctor'
