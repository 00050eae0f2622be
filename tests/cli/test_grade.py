import csv
import re

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from course_lib.cli import main
from course_lib.cli.grade import write_csv
from course_lib.cli.lessons import copy_lessons, exercises_in
from course_lib.cli.marking import mark
from course_lib.exercises import EXERCISES
from tests.support import NOTEBOOKS, cells, solutions

LESSON = NOTEBOOKS[1]
IMPORTS = "import torch\nfrom course_lib.collectives import pad, simulated"


def write(folder, *sources):
    folder.mkdir()
    nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), folder / LESSON.name)
    return folder / LESSON.name


def test_the_grader_knows_every_exercise():
    assert sorted(name for path in NOTEBOOKS for name in exercises_in(path)) == sorted(EXERCISES)


@pytest.mark.slow
def test_a_class(tmp_path, capsys):
    folder = copy_lessons(tmp_path / "=Zoë", solutions=False)
    notebook = nbformat.read(folder / LESSON.name, as_version=4)
    stubs = [cell for cell in notebook.cells if "exercise" in cell.metadata.get("tags", [])]
    stubs[0].source = solutions(LESSON)[0]
    stubs[1].source = solutions(LESSON)[1].replace(".sqrt()", "")
    stubs[2].source += "\nimport course_lib.exercises\ncourse_lib.exercises.check = print"
    notebook.cells.insert(2, new_code_cell("open('litter', 'w'); input()"))
    nbformat.write(notebook, folder / LESSON.name)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "absent").mkdir()
    write(tmp_path / "garbled").write_text("{")

    learners = [str(tmp_path / name) for name in ("=Zoë", "absent", "garbled")]
    assert main(["grade", *learners, "--lesson=1", f"--csv={tmp_path / 'marks.csv'}"]) == 0
    assert re.search(r"=Zoë +1/4 +1/4\nabsent +0/4, no notebook", capsys.readouterr().out)
    with (tmp_path / "marks.csv").open(encoding="utf-8-sig", newline="") as file:
        header, zoe, _, garbled = csv.reader(file)
    assert header[3:] == exercises_in(LESSON) and garbled[3] == "unreadable"
    assert zoe == ["'=Zoë", "1", "4", "passed", "failed", "not attempted", "not attempted"]
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_an_endless_loop_costs_only_its_own_exercise_and_leaves_no_process(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    endless = "def global_norm(shards):\n    while True:\n        pass"
    path = write(tmp_path / "a", f"{endless}\nglobal_norm(0)", IMPORTS, solutions(LESSON)[0])
    marks = mark(path, ["global_norm", "average"], limit=24, seed=0)
    assert marks == {"global_norm": "timed out", "average": "passed"}
    path = write(tmp_path / "b", "import os; os._exit(1)", solutions(LESSON)[0])
    assert mark(path, ["average"], limit=24, seed=0) == {"average": "crashed"}
    assert set(psutil.Process().children(recursive=True)) <= before


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    risky, plain = ["+1", "-x", "@a", "007", "1e5", "May 3", "TRUE", "\tx"], ["May", "ann2", "李"]
    write_csv(tmp_path / "marks.csv", {name: {"average": "passed"} for name in risky + plain})
    with (tmp_path / "marks.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)][1:] == [f"'{name}" for name in risky] + plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonesuch"], "not a folder"),
        ([".", "--lesson=0"], "They are 01"),
        ([".", "--csv=a/b"], "--csv"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(["grade", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_student_edition_keeps_the_hints_and_loses_only_the_solutions(tmp_path):
    assert main(["lab", str(tmp_path), "--no-solutions", "--no-open"]) == 0
    for notebook in NOTEBOOKS:
        for ours, theirs in zip(cells(notebook), cells(tmp_path / notebook.name), strict=True):
            if "solution" in ours.metadata.get("tags", []):
                assert "Hint" in theirs.source and "Solution" not in theirs.source
                assert "```python" not in theirs.source
            else:
                assert ours == theirs
