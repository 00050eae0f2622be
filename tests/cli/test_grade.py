import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

from course_lib.cli import main
from course_lib.cli.lessons import copy_lessons, exercises_in
from course_lib.exercises import EXERCISES
from tests.grading.support import read_csv
from tests.support import NOTEBOOKS, ROOT, cells, solutions

LESSON = NOTEBOOKS[1]


def test_the_grader_knows_every_exercise():
    assert sorted(name for path in NOTEBOOKS for name in exercises_in(path)) == sorted(EXERCISES)


@pytest.mark.slow
def test_a_class(tmp_path, capsys):
    folder = copy_lessons(tmp_path / "=Zoë", solutions=False)
    notebook = nbformat.read(folder / LESSON.name, as_version=4)
    names = exercises_in(LESSON)
    exercises = [cell for cell in notebook.cells if "exercise" in cell.metadata.get("tags", [])]
    stubs = dict(zip(names, exercises, strict=True))
    solved = dict(zip(names, solutions(LESSON), strict=True))
    stubs["average"].source = solved["average"]
    stubs["global_norm"].source = solved["global_norm"].replace(".sqrt()", "")
    stubs["ordered_reduce_scatter"].source += "\nimport course_lib.exercises as e\ne.check = print"
    notebook.cells.remove(stubs["ring_all_gather"])
    notebook.cells.append(new_markdown_cell("I think that it doubles."))
    notebook.cells.insert(2, new_code_cell("open('litter', 'w'); input()"))
    nbformat.write(notebook, folder / LESSON.name)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "absent").mkdir()
    (tmp_path / "garbled").mkdir()
    (tmp_path / "garbled" / LESSON.name).write_text("{")

    learners = [str(tmp_path / name) for name in ("=Zoë", "absent", "garbled")]
    outputs = [f"--csv={tmp_path / 'marks.csv'}", f"--feedback={tmp_path / 'pages'}"]
    assert main(["grade", *learners, "--lesson=1", *outputs]) == 0
    summary = r"=Zoë +1/(\d), 1 not in this copy +1/\1\nabsent +0/\1, no notebook"
    assert re.search(summary, capsys.readouterr().out)
    rows = read_csv(tmp_path / "marks.csv")
    zoe = rows["'=Zoë"]
    assert [zoe[name] for name in ("passed", "average", "global_norm")] == ["1", "passed", "failed"]
    assert zoe["ordered_reduce_scatter"] == "not attempted"
    assert zoe["ring_all_gather"] == "not in this copy"
    assert "take the root" in zoe["global_norm reason"]
    assert rows["garbled"]["average"] == "unreadable"
    page = (tmp_path / "pages" / "Zoë.html").read_text(encoding="utf-8")
    assert f"seed {zoe['seed']}" in page and "rank 0" in page
    assert re.findall("<blockquote>(.*?)</", page, re.S) == ["I think that it doubles."]
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonesuch"], "not a folder"),
        ([".", "--lesson=0"], "They are 01"),
        ([".", "--csv=a/b"], "--csv"),
        ([".", "--assignment=5"], "They are 1 to 4"),
        ([".", f"--feedback={__file__}"], "is a file"),
        ([str(ROOT / "LICENSE")], "No learner's work was found"),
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
