import shutil
import zipfile

import pytest

from tests.support import NOTEBOOKS, ROOT, python


@pytest.mark.slow
def test_a_wheel_has_everything_and_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("assignments", "course_lib", "notebooks", "solutions"):
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {path.relative_to(source) for path in source.glob("course_lib/**/*.*")}
    done = python(
        "-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source
    )
    assert done.returncode == 0, done.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert wanted <= {path.relative_to(site) for path in site.rglob("*")}
    packed = {path.read_bytes() for path in site.rglob("*.py")}
    assert not [path for path in source.glob("solutions/*.py") if path.read_bytes() in packed]
    done = python("-m", "course_lib", "assignments", "work", cwd=tmp_path, PYTHONPATH=str(site))
    handed_out = sorted(path.name for path in (tmp_path / "work").iterdir())
    assert handed_out == sorted(path.name for path in ROOT.glob("assignments/a*")), done.stderr

    (site / "course_lib" / "lessons" / NOTEBOOKS[0].name).write_text("the wheel's own")
    done = python("-m", "course_lib", "lab", "--no-open", cwd=tmp_path, PYTHONPATH=str(site))
    copies = sorted((tmp_path / "rank-by-rank-lessons").iterdir())
    assert [path.name for path in copies] == [path.name for path in NOTEBOOKS], done.stderr
    assert copies[0].read_text() == "the wheel's own"
