from course_lib.assignments import ASSIGNMENTS, check_assignment
from tests.support import ROOT


def solution(number):
    return ROOT / "solutions" / ASSIGNMENTS[number].file


def changed(folder, path, *changes):
    """A copy of the file, with each old text replaced by the new one after it."""
    source = path.read_text(encoding="utf-8")
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / path.name).write_text(source, encoding="utf-8")
    return folder / path.name


def checked(folder, number, stage, *changes, **options):
    """One stage's result, for the reference solution with these changes."""
    path = changed(folder, solution(number), *changes)
    return check_assignment(path, stages=[stage], **options).stages[0]
