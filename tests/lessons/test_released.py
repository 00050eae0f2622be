"""Learners keep their copies of the lessons, so those must run on every later library.

tests/released/lessons/COMMIT.json has their code cells and folded solutions at that commit.
"""

import json
import re

import pytest

from tests.support import ROOT

RELEASED = {
    f"{file.stem}-{name}": lesson
    for file in sorted((ROOT / "tests" / "released" / "lessons").glob("*.json"))
    for name, lesson in json.loads(file.read_bytes()).items()
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_a_released_lesson_runs_and_its_solutions_pass(name, run):
    for source in RELEASED[name]["cells"]:
        run(source)
    for solution in RELEASED[name]["solutions"]:
        exercise = re.match(r"def (\w+)", solution)[1]
        assert f"{exercise}, passed" in run(f"{solution}\ncheck({exercise})")
