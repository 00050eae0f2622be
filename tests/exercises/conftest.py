"""A test of an exercise that starts real ranks is slow. Its parameter `name` says which it is."""

from pathlib import Path

import pytest

from course_lib.exercises import EXERCISES
from course_lib.exercises.toolkit import real_ranks
from tests.exercises.support import starts_ranks, warm_clusters


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents and hasattr(item, "callspec"):
            name = item.callspec.params.get("name")
            if isinstance(name, str) and name in EXERCISES and starts_ranks(name):
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def warm_ranks():
    with warm_clusters(real_ranks):
        yield
