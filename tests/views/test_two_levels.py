"""The numbers that lesson 14's widgets show."""

import pytest

from course_lib.views import (
    two_levels,
)


@pytest.mark.parametrize(("delay", "ratio"), [(0, "1.50"), (1, "1.25"), (2, "1.00"), (9, "1.00")])
def test_a_delay_hides_as_many_steps_of_a_flight(delay, ratio):
    assert f"takes {ratio}×" in two_levels.draw_flights(4, delay, 8).text


def test_only_a_flat_all_reduce_crosses_more_as_nodes_grow():
    rows = two_levels.draw_crossing(2, 4, "ring").text.splitlines()[-3:]
    assert [row.split()[:2] for row in rows] == [
        ["flat", "8"],
        ["ring", "3.5"],
        ["hierarchical", "2"],
    ]
