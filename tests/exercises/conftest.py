"""A test of an exercise that starts real ranks is slow. Its parameter `name` says which it is."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from course_lib import Cluster
from course_lib.exercises import EXERCISES
from course_lib.exercises.toolkit import real_ranks
from tests.exercises.support import starts_ranks


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents and hasattr(item, "callspec"):
            name = item.callspec.params.get("name")
            if isinstance(name, str) and name in EXERCISES and starts_ranks(name):
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def clusters():
    """By their sizes. They are not those of `ranks`, since wrong answers leave things behind."""
    by_size = {}
    yield by_size
    for cluster in by_size.values():
        cluster.close()


@pytest.fixture
def warm_ranks(clusters, monkeypatch):
    """The checker starts new ranks for every case, which takes far longer than the case does."""

    def warm(world_size, *args, **kwargs):
        if world_size not in clusters:
            clusters[world_size] = Cluster(world_size, *args, **kwargs)
        return nullcontext(clusters[world_size])

    monkeypatch.setattr(real_ranks, "Cluster", warm)
