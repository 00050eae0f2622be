import os

import pytest
import torch

from course_lib.cli import demo as demo_command
from course_lib.cli import main
from tests.support import broken_library, python


def demo(tmp_path, *args, **options):
    plot = tmp_path / "new folder" / "demo.png"
    done = python("-m", "course_lib", "demo", "--steps=5", f"--plot={plot}", *args, **options)
    return done, plot


@pytest.mark.parametrize(
    "launcher",
    [[], pytest.param(["--torchrun"], marks=pytest.mark.slow)],
    ids=["cluster", "torchrun"],
)
def test_it_prints_a_table_and_saves_a_plot(tmp_path, launcher):
    done, plot = demo(tmp_path, "zero2", "--nproc=3", *launcher)
    assert done.returncode == 0, done.stderr
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    rows = rows[rows.index("world size 3, cpu, gloo, 5 steps") :]  # an older gloo says hello first
    assert rows[3].startswith("zero2 ordered identical")
    assert rows[4].startswith("zero2 native within tolerance")
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_stage_3_matches_its_simulation(tmp_path):
    done, _ = demo(tmp_path, "zero3", "--nproc=3")
    assert done.returncode == 0, done.stderr
    output = " ".join(done.stdout.split())
    assert "zero3 ordered identical" in output and "zero3 native within tolerance" in output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], ["--torchrun"]], ids=["cluster", "torchrun"])
def test_a_mismatch_fails_the_run(tmp_path, launcher):
    broken_library(tmp_path, "zero/plain.py", "g_shard / N", "g_shard")
    done, _ = demo(tmp_path, "zero2", "--nproc=2", *launcher, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stdout.count("MISMATCH") == 2 and "step 0 › rank 0" in done.stdout


def test_without_a_gpu_it_points_to_run_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo", "--torchrun", "--device=cuda"]) != 0
    assert "make run-cpu" in capsys.readouterr().err


@pytest.fixture
def launches(monkeypatch):
    """No rank is started. This lists the CUDA_VISIBLE_DEVICES that each launch would have had."""
    seen = []

    def launch(*args, **keywords):
        seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
        return "gloo", []

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(demo_command, "on_ranks", launch)
    monkeypatch.setattr(demo_command.torchrun, "start", launch)
    return seen


@pytest.mark.parametrize("launcher", [[], ["--torchrun"]], ids=["cluster", "torchrun"])
def test_a_demo_on_the_cpu_hides_the_gpus(launches, launcher):
    main(["demo", "zero2", "--device=cpu", *launcher])
    assert launches == ["-1"]


def test_a_demo_says_beforehand_that_its_steps_will_fill_the_memory(launches, capsys):
    main(["demo", "--device=cpu"])
    assert capsys.readouterr().err == ""
    main(["demo", "shampoo", "--device=cpu", "--steps=2000"])
    assert "GB. Ask for fewer --steps" in capsys.readouterr().err


def test_only_rank_0_simulates_a_step_to_find_that_out(launches, monkeypatch):
    asked = []
    monkeypatch.setattr(demo_command, "bytes_kept", lambda *setting: asked.append(setting) or 0)
    monkeypatch.setattr(demo_command.torchrun, "as_rank", lambda demo: demo())
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        assert main(["demo", "zero", "--device=cpu"]) == 0
    assert asked == [(["zero"], 3, 100)]


@pytest.mark.parametrize(
    ("argument", "message"),
    [("nonesuch", "zero2"), ("--nproc=0", "from 1 up"), ("--bogus", "unrecognized")],
)
def test_bad_arguments(argument, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", argument])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_demo_on_an_emulated_link_matches_and_says_so(tmp_path):
    done, _ = demo(tmp_path, "zero", "--nproc=2", "--link=250,1")
    assert done.returncode == 0, done.stderr
    assert "gloo, emulated link of 250 Mb/s and 1 ms" in done.stdout and "identical" in done.stdout


def test_a_link_that_cannot_be_used(capsys):
    assert main(["demo", "--link=Ethernet", "--torchrun"]) == 2
    assert "cannot be used with torchrun" in capsys.readouterr().err
    for text in ("fast", "0", "250,-1", "nan"):
        with pytest.raises(SystemExit):
            main(["demo", f"--link={text}"])
        assert "is not a link. Give Mb/s" in capsys.readouterr().err


@pytest.mark.slow
def test_a_demo_may_end_while_a_fragment_travels(tmp_path):
    done, _ = demo(tmp_path, "streaming", "--nproc=3", "--steps=5")
    assert done.returncode == 0, done.stdout + done.stderr
