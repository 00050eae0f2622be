import shlex
import sys

import torch

from course_lib.cli import doctor, main


def test_a_healthy_machine(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__ in out and "gloo" in out and "two ranks on cpu: ok" in out


def test_a_missing_package_comes_with_a_command_for_this_python(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_PACKAGES", ("numpy", "nonesuch"))
    monkeypatch.setattr(doctor, "_try_all_reduce", lambda device: True)
    assert main(["doctor"]) == 1
    command = capsys.readouterr().out.rpartition("run: ")[2]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", "nonesuch"]


def test_a_private_name_that_torch_has_dropped_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_try_all_reduce", lambda device: True)
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    main(["doctor"])
    assert "torch._C._current_graph_task_id (for watching a cluster)" in capsys.readouterr().out


def test_a_failure_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    assert main(["doctor"]) == 1
    assert "built without torch.distributed" in capsys.readouterr().out
