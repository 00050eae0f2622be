import pytest

from course_lib.cluster import calls
from course_lib.cluster.processes import team
from course_lib.cluster.watch import counting, hang_detector


@pytest.fixture
def eager(monkeypatch):
    """The driver looks at the ranks all the time, and gives any verdict after half a second.

    So a deadlock is found sooner, and a right program that dawdles for `SLOW` is judged many times.
    """
    monkeypatch.setattr(team, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(hang_detector, "_REST_SECONDS", 0)
    monkeypatch.setattr(hang_detector, "_UNEXPLAINED_SECONDS", hang_detector._EXPLAINED_SECONDS)
    monkeypatch.setattr(counting, "_REST_SECONDS", 0)


@pytest.fixture
def no_grace(monkeypatch):
    """When a rank raises, the driver does not wait for the others to end by themselves."""
    monkeypatch.setattr(calls, "_GRACE_SECONDS", 0.1)
