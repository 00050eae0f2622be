"""The stored results that lessons draw."""

import pytest

from course_lib.experiments import (
    load_measured,
)


def test_measured_results_say_where_they_came_from():
    assert "make bench" in load_measured("slow_race").label
    with pytest.raises(ValueError, match=r"There are: .*slow_race"):
        load_measured("../nonesuch")
