import os
import re
import signal
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch

from course_lib import compare
from course_lib.cli import main
from course_lib.experiments import load_text
from course_lib.experiments.demos import long_run, saving
from course_lib.experiments.training.methods import METHODS
from tests.support import ROOT, all_end, eventually, python
from tests.test_docs import torchrun_commands, with_options

RELEASED = ROOT / "tests" / "data" / "demo_checkpoints"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
WORDS = "".join(f"{n} squared is {n * n}.\n" for n in range(200))


@pytest.fixture
def job(tmp_path):
    (file := tmp_path / "my text.txt").write_text(WORDS)
    return partial(long_run.Job, size="tiny", text=load_text(file), every=3)


def weights(output):
    return re.search(r"weights (\w+)", output)[1]


@pytest.mark.parametrize(
    "method", [m if m == "zero" else pytest.param(m, marks=pytest.mark.slow) for m in METHODS]
)
def test_a_run_that_stops_and_resumes_gives_the_same_bits(ranks, tmp_path, job, method):
    def run(**settings):
        return ranks(2).run(long_run.run, job(method, **settings))[0]

    straight = run(steps=13)
    assert straight.check.verdict == "identical"
    run(steps=11, folder=tmp_path)  # local SGD is in mid-round
    resumed = run(steps=13, folder=tmp_path)
    assert weights(resumed.summary) == weights(straight.summary)
    assert straight.losses.items() < resumed.losses.items()


@pytest.mark.slow
def test_a_run_that_is_killed_resumes_to_the_same_bits(ranks, tmp_path, job):
    folder, text = tmp_path / "saved", tmp_path / "my text.txt"
    args = ["-m", "course_lib", "demo", "zero", "--nproc=2", "--size=tiny", "--every=1"]
    args += [f"--text={text}", f"--checkpoint={folder}", f"--plot={tmp_path / 'plot.png'}"]
    victim = subprocess.Popen([sys.executable, *args, "--steps=100000"], stdout=subprocess.DEVNULL)
    try:
        assert eventually((folder / "zero.pt").exists, 120)
    finally:
        family = [victim.pid, *(child.pid for child in psutil.Process(victim.pid).children(True))]
        for pid in family:
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        victim.wait()
    assert all_end(family)
    steps = torch.load(folder / "zero.pt")["step"] + 5
    done = python(*args, f"--steps={steps}")
    assert f"Resuming from step {steps - 5}" in done.stdout, done.stderr
    straight = ranks(2).run(long_run.run, job("zero", steps=steps))[0]
    assert weights(done.stdout) == weights(straight.summary)
    assert [file.name for file in folder.iterdir() if file.suffix != ".lock"] == ["zero.pt"]


def test_a_save_that_dies_halfway_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def half_save(value, file):
        file.write(b"PK")
        raise RuntimeError("no space left")

    saving.save(path := tmp_path / "zero.pt", {"step": 1})
    monkeypatch.setattr(torch, "save", half_save)
    with pytest.raises(OSError, match="is as it was: no space left"):
        saving.save(path, {"step": 2})
    assert torch.load(path)["step"] == 1 and list(tmp_path.iterdir()) == [path]


def test_a_released_checkpoint_resumes_and_others_are_left_alone(ranks, tmp_path, job):
    def run(**settings):
        return ranks(2).run(long_run.run, job("zero", steps=6, **settings))[0]

    def refusal(**settings):
        def attempt():
            with pytest.raises(ValueError) as error:
                long_run.run(job("zero", steps=6, folder=tmp_path, **settings))
            return str(error.value)

        before, messages = path.read_bytes(), ranks(2).run(attempt)
        assert path.read_bytes() == before and messages[0] == messages[1]
        return messages[0]

    (path := tmp_path / "zero.pt").write_bytes((RELEASED / "zero.v1.pt").read_bytes())
    compare(run().losses, run(folder=tmp_path).losses, rtol=1e-4).check()  # float32, another CPU
    assert "whose text is" in refusal(text=load_text())
    torch.save(torch.load(path) | {"job": None}, path)
    assert "not a demo's checkpoint" in refusal()
    torch.save(torch.load(path) | {"format_version": 2}, path)
    assert "Upgrade" in refusal()
    path.write_bytes(path.read_bytes()[:1000])
    assert "cannot be read" in refusal()


@pytest.mark.slow
def test_a_model_too_large_to_simulate_is_checked_small(ranks, job, capsys):
    result = ranks(2).run(long_run.run, job("data_parallel", size="medium", steps=1))[0]
    assert "too large to simulate" in capsys.readouterr().out and list(result.losses) == [1]


@pytest.mark.slow
def test_two_torchrun_agents_that_share_no_folder(ranks, tmp_path, job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def agent(node):
        (folder := tmp_path / f"node {node}").mkdir()
        (folder / "text.txt").write_text(WORDS)
        here = {"--node-rank": node, "--nproc-per-node": 2 - node, "--master-port": port}
        here |= {"--master-addr": "127.0.0.1", "--device": "cpu", "--checkpoint": "c"}
        (documented,) = torchrun_commands("demos.md", "--node-rank")
        command = with_options(documented, here | {"--size": "tiny", "--steps": 4})
        command = ["shampoo" if word == "zero" else word for word in command]
        command = [sys.executable, *command, "--text=text.txt"]
        environment = os.environ | {"COURSE_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": LOOPBACK}
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE)

    agents = [agent(0), agent(1)]
    try:
        output, _ = (each.communicate(timeout=200)[0].decode() for each in agents)
    finally:
        for each in agents:
            each.terminate()
    assert [each.returncode for each in agents] == [0, 0] and "world size 3" in output
    expected = ranks(3).run(long_run.run, job("shampoo", steps=4))[0]
    assert weights(output) == weights(expected.summary)
    saved = [path for path in tmp_path.glob("*/c/*") if path.suffix != ".lock"]
    assert [path.parent.parent.name for path in saved] == ["node 0"]
    assert not (tmp_path / "node 1" / "c").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["zero2", "--size=tiny"], "one fixed model"), (["--text=nonesuch.txt"], "does not exist")],
)
def test_bad_input_is_refused_before_any_rank_starts(arguments, message, capsys):
    assert main(["demo", *arguments]) == 2
    assert message in capsys.readouterr().err
