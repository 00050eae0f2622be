import re

import pytest
import torch

from course_lib.collectives import real, simulated
from course_lib.optimizers import ToOwners
from course_lib.views import as_shards, bars, by_owner, grid, side_by_side, table
from course_lib.views.blocking import draw_heat_maps
from course_lib.views.capstone import plot_samples
from course_lib.views.toolkit.picture import format_bytes, rank_colour
from course_lib.views.toolkit.plots import PURPLE
from course_lib.views.toolkit.sketch import PAGE
from tests.support import svg_of

X = [torch.tensor([1.0, -0.0, -2.5, 1e8]), torch.tensor([4.0, 5.0, 6.0, float("nan")])]


def test_a_grid_has_every_number_as_text_too():
    lines = grid({"x": X, "y": [None, torch.tensor(7)]}).text.splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["rank", "0", "|", "1", "0", "−2.5", "100000000", "|", "–"],
        ["rank", "1", "|", "4", "5", "6", "nan", "|", "7"],
    ]


def boxes(picture):
    """Each coloured box's left, top and fill, row by row."""
    paths = re.findall(r'<path d="([^"]*)" fill="(#\w{6})66"', svg_of(picture))
    found = [(int(x), int(y), fill) for d, fill in paths for x, y in re.findall(r"M(\d+) (\d+)", d)]
    return sorted(found, key=lambda box: (box[1], box[0]))


def test_colours_follow_the_holder_or_the_owner():
    def fills(panel):
        last_row = [fill for _, _, fill in boxes(grid(panel))[4:]]
        return [last_row.count(rank_colour(rank)) for rank in (0, 1)]

    assert (fills(X), fills(by_owner(X))) == ([0, 4], [2, 2])
    lefts = [left for left, _, _ in boxes(grid(as_shards(X)))]
    assert lefts == sorted(set(lefts)) and len(lefts) == 8  # rank 1's begin where rank 0's end


def test_panels_that_do_not_fit_the_page_go_underneath():
    picture = grid({name: [torch.arange(1000.0, 1008)] for name in "abc"})
    assert len({top for _, top, _ in boxes(picture)}) == 3
    assert int(re.search(r'width="(\d+)"', svg_of(picture))[1]) <= PAGE
    assert svg_of(picture).count(">rank 0<") == 3
    long = grid({"a": [torch.arange(24) + 10**6]})
    assert len(boxes(long)) == 24 and "a, continued" in svg_of(long)


def test_zero_is_white_in_a_heat_map():
    def fills(*row):
        return set(re.findall(r'fill="(#\w{6})', svg_of(draw_heat_maps({"": torch.tensor([row])}))))

    assert (fills(0.0, 0.0), fills(0.0, 1.0), fills(0.0, -1.0)) == (set(), {PURPLE}, {"#444444"})


def test_samples_in_another_script_are_shown_as_text(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda value, **_: shown.append(value))
    plot_samples({"Shampoo": "吾輩は猫である <b>"})._ipython_display_()
    assert "吾輩は猫である &lt;b&gt;" in shown[0].html
    plot_samples({"Shampoo": "plain English"})._ipython_display_()
    assert "image/png" in shown[1]


def test_large_grids_are_cut_short_and_say_so():
    picture = grid(by_owner([torch.zeros(100_000)] * 64))
    assert "…" in picture.text and "first 16 of 64 ranks" in picture.text
    assert len(picture.html) < 50_000


def test_a_grid_refuses_what_is_no_list_by_rank():
    with pytest.raises(TypeError, match=r"write \[tensor\]"):
        grid(X[0])
    with pytest.raises(ValueError, match="lists of one length"):
        grid({"a": X, "b": X[:1]})


def test_learners_text_is_escaped():
    tag = "<script>"
    pictures = [
        grid({tag: X}, tag, tag),
        table([tag], [[tag]], tag, tag),
        bars({tag: {tag: 1}}, tag, tag, {tag: tag}),
    ]
    assert all(tag not in p.html and "&lt;script&gt;" in p.html for p in pictures)
    assert all(tag not in svg_of(p) for p in pictures)


def test_side_by_side_shows_bodies_and_marks_communication():
    picture = side_by_side(simulated.ring_all_reduce, real.ring_all_reduce)
    assert '"""' not in picture.text and "def " not in picture.text
    assert picture.html.count("<b>") == 2
    methods = side_by_side(ToOwners.simulated_reduce_bucket, ToOwners.reduce_bucket)
    assert methods.html.count("<b>") == 2  # each has one reduce-scatter


def test_bytes_are_in_decimal_units():
    counts = (0, 999, 999_600, 1.875e9, 16.64e9, 1.6e16)
    assert [*map(format_bytes, counts)] == [
        "0 B",
        "999 B",
        "1 MB",
        "1.9 GB",
        "16.6 GB",
        "16,000 TB",
    ]
