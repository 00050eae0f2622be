import io
import stat
import struct
import zipfile
from pathlib import Path

import pytest

from course_lib.cli import main
from course_lib.grading import zips
from course_lib.grading.files import copy_helpers, list_paths
from tests.grading.support import grade, work, write, zipped


def unpack(content):
    write({"given.zip": content})
    (scratch := Path("deep/scratch")).mkdir(parents=True)
    (entry,) = list_paths([Path("given.zip")], scratch, ())
    return entry


def unpacked():
    return [path.stat().st_size for path in Path("deep/scratch").iterdir()]


def stating(size, content):
    """The zip, with another unpacked size for its last member."""
    place = content.rindex(b"PK\x01\x02") + 24
    return content[:place] + struct.pack("<I", size) + content[place + 4 :]


def test_no_member_is_written_outside(tmp_path):
    link = zipfile.ZipInfo("link.py")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    names = ["../a.py", "x/../../b.py", str(tmp_path / "c.py"), "..\\d.py", "C:\\e.py", link]
    entry = unpack(zipped({**dict.fromkeys(names, ".."), "link.py/f.py": "1", "x/C:g.py": "2"}))
    assert sum("left out" in file.problem for file in entry.leaves()) == len(names)
    copy_helpers(entry.leaves(), Path("deep"))
    outside = {p.name for p in tmp_path.rglob("*") if p.is_file() and p.parent.name != "scratch"}
    assert outside == {"given.zip", "f.py"} and unpacked() == [1, 1]


def test_a_zip_past_the_stated_size_is_refused_by_name_before_it_is_unpacked(capsys):
    entry = unpack(stating(2_000_000_001, zipped({"a.py": "", "b.py": ""})))
    assert "2,000,000,000 bytes" in entry.problem and unpacked() == []
    assert main(["grade", "given.zip"]) == 2
    assert "given.zip was refused" in capsys.readouterr().err


def test_a_member_that_understates_its_size_gets_no_further():
    (file,) = unpack(stating(10, zipped({"a.py": "0" * 1_000_000}))).leaves()
    assert "cannot be unpacked" in file.problem and max(unpacked()) <= 10


@pytest.mark.parametrize("limits", [(25_000, 100), (10**6, 8)])
def test_the_zips_inside_count_towards_the_limits(limits, monkeypatch):
    monkeypatch.setattr(zips, "OUTER_LIMITS", limits)
    inner = zipped({"a.py": "0" * 5000, "b.py": "0" * 5000})
    entry = unpack(zipped({f"{number}.zip": inner for number in range(3)}))
    assert "refused" in entry.problem and entry.children == []
    assert set(unpacked()) == {len(inner)}


def test_zips_inside_zips_come_to_an_end():
    content = zipped({"a.py": ""})
    for _ in range(zips.MOST_ZIPS_DEEP):
        content = zipped({"again.zip": content})
    (last,) = unpack(content).leaves()
    assert "inside 4 other zips" in last.problem


def test_one_learners_huge_zip_costs_only_that_learner(capsys, no_kernels):
    huge = stating(200_000_001, zipped({"x.ipynb": work("b")}))
    write({"c.zip": zipped({"ann_101_501_x.ipynb": work("a"), "bob_102_502_mine.zip": huge})})
    done = grade(capsys, "c.zip", "--lesson=1")
    assert done.tags["ann"] == "a" and done.rows["bob"]["passed"] == ""
    assert "bob_102_502_mine.zip was refused" in done.out


def test_a_password_and_an_unbounded_method_are_named():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("a.py", "", zipfile.ZIP_BZIP2)
        file.writestr("b.py", "")
        file.getinfo("b.py").flag_bits |= 1
    first, second = unpack(buffer.getvalue()).leaves()
    assert "deflate" in first.problem and "password" in second.problem


def test_names_from_macos_and_windows_and_two_members_of_one_name():
    content = zipped({"ZoXX/a.py": "1", "ReneY\\b.py": "2", "ReneY\\c.py": "3"})
    content = content.replace(b"ZoXX", "Zoë".encode()).replace(b"ReneY", "Renée".encode("cp437"))
    files = unpack(content.replace(b"c.py", b"b.py")).leaves()
    assert [(f.shown.removeprefix("given.zip/"), f.path.read_text()) for f in files] == [
        ("Renée/b.py", "2"),
        ("Renée/b.py", "3"),
        ("Zoë/a.py", "1"),
    ]
