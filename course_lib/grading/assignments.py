"""Recognize an assignment's file, and mark it with the assignment's own checks."""

import io
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from course_lib.assignments import ASSIGNMENTS, check_assignment
from course_lib.grading.entries import Entry
from course_lib.grading.files import copy_helpers
from course_lib.grading.results import Mark, Result, Task

_STAGE_SHARE = 2 / 5  # of the limit for a notebook


def tasks() -> dict[int, Task]:
    return {
        number: Task(
            f"A{number}",
            f"Assignment {number} · {assignment.title}",
            assignment.file,
            {stage.name: stage.points for stage in assignment.stages},
            assignment,
        )
        for number, assignment in ASSIGNMENTS.items()
    }


def lines_of(path: Path) -> tuple[bytes, ...]:
    """What two copies of a file have in common, whichever editor saved them."""
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    return tuple(line.rstrip() for line in lines)


def mark(file: Entry, beside: Sequence[Entry], task: Task, limit: float, seed: int) -> Result:
    """Check a copy of the file in a scratch folder. What its ranks print is thrown away."""
    assert file.path  # it has been read
    with tempfile.TemporaryDirectory() as scratch:
        (work := Path(scratch) / "work").mkdir()
        copy_helpers(beside, work)
        shutil.copyfile(file.path, work / task.file)
        with chdir(scratch), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            report = check_assignment(work / task.file, seed, limit * _STAGE_SHARE)
    marks = {s.name: Mark(s.status, s.message, points=s.points) for s in report.stages}
    return Result(marks, score=report.score, clock=report.clock)
