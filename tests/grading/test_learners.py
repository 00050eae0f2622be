"""Whose work is it? Every export here is a mock."""

from pathlib import Path

import pytest

from tests.grading.support import grade, notebook, work, write, zipped

pytestmark = pytest.mark.usefixtures("no_kernels")

METADATA = """---
submission_11:
  :submitters:
  - :name: Ann Lee
    :sid: '007'
    :email: ann@example.org
  :created_at: 2026-01-01 00:00:00.000000000 Z
  :score: !ruby/object:BigDecimal 18:0.0
submission_12:
  :submitters:
  - :name: Ann Lee
    :sid:
    :email: lee@example.org
submission_13:
  :submitters:
  - :name: Zoë
    :email: zoe@example.org
"""
OWN_ZIP = zipped({"mine/a.ipynb": work("c"), "__MACOSX/mine/._a.ipynb": "junk"})
EXPORTS = {
    "canvas": (
        {
            "leeann_10231_884412_01_collectives-1.ipynb": work("a"),
            "leeann_LATE_10232_884413_01_collectives (1).ipynb": work("b"),
            "zoë_10233_884414_mine.zip": OWN_ZIP,
        },
        {"leeann (10231)": "a", "leeann (10232)": "b", "zoë": "c"},
    ),
    "anonymous canvas": (
        {"anon_aB3x9_884412_x.ipynb": work("a"), "LATE_anon_77777_884413_x.ipynb": work("b")},
        {"anon_aB3x9": "a", "anon_77777": "b"},
    ),
    "moodle": (
        {
            "Ann Lee_11_assignsubmission_file/x.ipynb": work("a"),
            "Ann Lee_11_assignsubmission_onlinetext/onlinetext.html": "Hello",
            "Ann Lee_12_assignsubmission_file_/deep/er/x.ipynb": work("b"),
            "Zoë_13_assignsubmission_file/mine.zip": OWN_ZIP,
        },
        {"Ann Lee (11)": "a", "Ann Lee (12)": "b", "Zoë": "c"},
    ),
    "flat moodle": (
        {
            "Ann Lee_11_assignsubmission_file_x.ipynb": work("a"),
            "Ann Lee_12_assignsubmission_file_x.ipynb": work("b"),
            "Zoë_13_assignsubmission_file_mine.zip": OWN_ZIP,
        },
        {"Ann Lee (11)": "a", "Ann Lee (12)": "b", "Zoë": "c"},
    ),
    "gradescope": (
        {
            "assignment_5_export/submission_metadata.yml": METADATA,
            "assignment_5_export/submission_11/x.ipynb": work("a"),
            "assignment_5_export/submission_12/x.ipynb": work("b"),
            "assignment_5_export/submission_13/mine.zip": OWN_ZIP,
        },
        {"Ann Lee (ann@example.org)": "a", "Ann Lee (lee@example.org)": "b", "Zoë": "c"},
    ),
    "folders": (
        {
            "ann/01_collectives (1).ipynb": work("a"),
            "ann/.ipynb_checkpoints/x-checkpoint.ipynb": work("earlier"),
            "bob/week 1/final/x.IPYNB": work("b"),
            "zoë.zip": OWN_ZIP,
        },
        {"ann": "a", "bob": "b", "zoë": "c"},
    ),
}


@pytest.mark.parametrize("form", ["folder", "zip", "zipped folder", "listed by the shell"])
@pytest.mark.parametrize("export", EXPORTS)
def test_each_learner_gets_their_own_work(export, form, capsys):
    files, expected = EXPORTS[export]
    inside = {f"class/{name}": content for name, content in files.items()}
    write({**inside, "flat.zip": zipped(files), "wrapped.zip": zipped(inside)})
    paths = {"folder": ["class"], "zip": ["flat.zip"], "zipped folder": ["wrapped.zip"]}
    done = grade(capsys, *paths.get(form, map(str, Path("class").iterdir())), "--lesson=1")
    assert done.tags == expected
    assert "nobody" not in done.out


def test_canvas_gives_lateness_a_number_and_the_helpers_own_names(capsys, no_kernels):
    write({"one/ann_LATE_101_501_x.ipynb": work("a"), "one/ann_LATE_101_502_tools-1.py": ""})
    write({"one/bob_102_503_secret.py": "", "two/ann_101_601_y.ipynb": work("b", "graft")})
    ann = grade(capsys, "one", "two", "--lesson=1", "--lesson=5").rows["ann"]
    assert (ann["id"], ann["late"], ann["graft reason"]) == ("101", "late", "b")
    assert no_kernels[0] == ["tools-1.py", "x.ipynb", "y.ipynb"]


def test_a_date_in_a_files_name_is_not_canvass(capsys):
    write(
        {"ann/week_2026_12_1_final.ipynb": work("a"), "bob/week_2026_12_1_final.ipynb": work("b")}
    )
    assert grade(capsys, "ann", "bob").tags == {"ann": "a", "bob": "b"}


def test_a_gradescope_group_is_run_once_and_an_unnamed_folder_is_kept(capsys, no_kernels):
    group = "submission_1:\n  :submitters:\n  - :name: Ann\n  - :name: Bob\n"
    write({"e/submission_metadata.yml": group, "e/submission_1/x.ipynb": work("a")})
    write({"e/submission_2/x.ipynb": work("b")})
    done = grade(capsys, "e/submission_1", "e/submission_2")
    assert done.tags == {"Ann": "a", "Bob": "a", "submission_2": "b"} and len(no_kernels) == 2
    assert "submission_2 has no name" in done.out
    write({"e/submission_metadata.yml": "["})
    done = grade(capsys, "e")
    assert done.tags == {"submission_1": "a", "submission_2": "b"}
    assert "submission_metadata.yml cannot be read" in done.out


def test_sections_and_namesakes(capsys):
    write({f"c/{path}/x.ipynb": work(path) for path in ("am/ann", "am/bob", "pm/ann", "pm/cy")})
    expected = {"c/am/ann": "am/ann", "bob": "am/bob", "c/pm/ann": "pm/ann", "cy": "pm/cy"}
    for paths in (["c"], ["c/am", "c/pm"], ["c", "--depth=2"]):
        assert grade(capsys, *paths).tags == expected


def test_one_learners_folders_are_not_taken_for_a_class(capsys):
    write({"ann/one/x.ipynb": work("a"), "ann/five/x.ipynb": work("b", "graft")})
    write({"bob/old/x.ipynb": work("c"), "bob/new/x.ipynb": work("d")})
    rows = grade(capsys, "ann", "bob").rows
    assert [rows["ann"]["graft"], rows["bob"]["average"]] == ["passed", "ambiguous"]
    assert "--depth" in grade(capsys, "ann").out
    assert list(grade(capsys, "ann", "--depth=0").rows) == ["ann"]


def test_single_files(capsys):
    write({"c/ann.ipynb": work("a"), "c/bob.ipynb": work("b"), "c/list.pdf": ""})
    for paths in (["c/ann.ipynb", "c/bob.ipynb", "c/list.pdf"], ["c", "--depth=1"]):
        done = grade(capsys, *paths)
        assert done.tags == {"ann": "a", "bob": "b"} and "list.pdf" in done.out


@pytest.mark.parametrize("others", ["c/{}/x.ipynb", "c/{}_1_assignsubmission_file/x.ipynb"])
def test_a_file_that_belongs_to_nobody_leaves_an_absent_mark_open(others, capsys):
    write({others.format(name): work(name) for name in ("ann", "bob")})
    write({others.format("cy"): work("other lesson", "graft"), "c/lost.ipynb": work("whose")})
    done = grade(capsys, "c", "--lesson=1")
    assert "lost.ipynb belongs to nobody" in done.out
    assert (done.rows["cy"]["average"], done.rows["cy"]["passed"]) == ("ambiguous", "")
    assert done.tags["ann"] == "ann"


def test_a_link_to_a_folder_is_named_and_not_followed(capsys):
    write({"ann/x.ipynb": work("a"), "ann/notes.ipynb": notebook("1 + 1")})
    Path("ann/loop").symlink_to(Path("ann").resolve())
    done = grade(capsys, "ann", "--lesson=1")
    assert done.tags == {"ann": "a"}
    assert "loop is a link" in done.out and "notes.ipynb defines no exercise" in done.out
