import pytest

from course_lib.grading import marking
from course_lib.grading.results import Mark


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_kernels(monkeypatch):
    """Passes every exercise, with the notebook's last comment as the reason, to show which ran."""
    calls = []

    def mark(sources, beside, names, limit, seed):
        calls.append(sorted(file.name for file in beside))
        tag = sources[-1].rpartition("# ")[2]
        return dict.fromkeys(names, Mark("passed", tag, f"evidence of {tag}", 1))

    monkeypatch.setattr(marking, "mark", mark)
    return calls
