import pytest

from course_lib.assignments import bench
from tests.exercises.support import warm_clusters


@pytest.fixture(scope="module")
def warm_ranks():
    with warm_clusters(bench):
        yield
