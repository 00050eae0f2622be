"""Learners keep their copies of the lessons, so those must run on every later library.

lessons/COMMIT.json has each lesson's code cells and folded solutions, as they were at that commit.
"""

import json
import re
from pathlib import Path

import pytest

from tests.lessons.kernel import kernel

RELEASED = {
    f"{file.stem}-{name}": lesson
    for file in sorted(Path(__file__).with_name("lessons").glob("*.json"))
    for name, lesson in json.loads(file.read_bytes()).items()
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_a_released_lesson_runs_and_its_solutions_pass(name, tmp_path):
    with kernel(tmp_path) as run:
        for source in RELEASED[name]["cells"]:
            run(source)
        for solution in RELEASED[name]["solutions"]:
            exercise = re.match(r"def (\w+)", solution)[1]
            assert f"{exercise}, passed" in run(f"{solution}\ncheck({exercise})")
