"""Every exercise's stub and solution, and the changes to that solution that `answers` lists."""

import inspect
import pkgutil
import re

import pytest

from course_lib.cli.lessons import exercises_in
from course_lib.exercises import EXERCISES, check
from tests.exercises import answers
from tests.exercises.support import SOLUTIONS, STUBS, define, graded, starts_ranks
from tests.support import NOTEBOOKS, cells, slow

LESSONS = [
    pkgutil.resolve_name(f"{answers.__name__}.{module.name}")
    for module in pkgutil.iter_modules(answers.__path__)
]
MISTAKES = [
    pytest.param(name, old, new, hint, id=f"{name}: {hint}")
    for lesson in LESSONS
    for name, mistakes in lesson.MISTAKES.items()
    for old, new, hint in mistakes
]
OTHER_ANSWERS = [
    pytest.param(name, old, new, id=name)
    for lesson in LESSONS
    for name, changes in lesson.OTHER_ANSWERS.items()
    for old, new in changes
]


def test_every_exercise_has_a_stub_a_solution_and_an_explanation():
    assert STUBS.keys() == SOLUTIONS.keys() == EXERCISES.keys()
    assert [name for name, exercise in EXERCISES.items() if not inspect.getdoc(exercise)] == []


def test_every_lesson_has_an_exercise_on_real_ranks():
    assert [n.stem for n in NOTEBOOKS[1:] if not any(map(starts_ranks, exercises_in(n)))] == []


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_folded_solution_has_prose_after_its_code(notebook):
    for cell in cells(notebook):
        if "solution" in cell.metadata.get("tags", []):
            folded = re.search(r"<summary>Solution</summary>(.*?)</details>", cell.source, re.S)[1]
            after = folded.rpartition("```")[2].strip()
            assert not after, "The student edition would lose this. Move it to the docstring."


@pytest.mark.parametrize("seed", [0, *slow(1, 2)])
@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes_and_the_stub_is_not_attempted(name, seed, warm_ranks):
    assert check(define(SOLUTIONS[name], name), seed=seed).status == "passed"
    assert check(define(STUBS[name], name), seed=seed).status == "not attempted"


@pytest.mark.parametrize(("name", "old", "new", "hint"), MISTAKES)
def test_each_mistake_gets_its_own_hint(name, old, new, hint, warm_ranks):
    feedback = graded(name, old, new)
    assert feedback.status == "failed" and not feedback
    assert hint in feedback.message


@pytest.mark.parametrize(("name", "old", "new"), OTHER_ANSWERS)
def test_a_right_answer_passes_though_it_is_cheaper_or_differently_shaped(
    name, old, new, warm_ranks
):
    feedback = graded(name, old, new)
    assert feedback, feedback
