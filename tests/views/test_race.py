"""The figures of a race, and of measured times."""

import math

import pytest

from course_lib.experiments import (
    Point,
    Race,
    digits_mlp,
    load_measured,
)
from course_lib.views.race import draw_race, watch_race
from course_lib.views.timing import plot_sweep, plot_times


def finished(losses, world_size=2, steps=3, lr=0.1):
    race = Race(digits_mlp(), dict.fromkeys(losses, print), world_size, steps)
    for name, own in losses.items():
        race.curves[name] = [Point(n, loss, n * 1e6, n / 2) for n, loss in enumerate(own, 1)]
        race.peaks[name] = lr
    return race


def test_a_panel_has_at_most_four_curves_each_labelled_at_its_end():
    losses = {name: [3, 2, 1] for name in ("base", "$a_^", "b", "c", "d")}
    plot = draw_race(finished(losses | {"e": [3, math.inf, math.nan]}))
    assert plot.png() and len(plot.figure.axes) == 6
    first, second = ["base", "$a_^", "b", "c"], ["base", "d", "e (diverged)"]
    for ax, names in zip(plot.figure.axes, [first] * 3 + [second] * 3, strict=True):
        assert sorted(text.get_text() for text in ax.texts) == sorted(names)
        assert len({text.get_position() for text in ax.texts}) == len(names)


def test_bands_are_drawn_only_behind_a_run_with_their_settings():
    (row,) = load_measured("lesson_races").where(race="Shampoo", method="AdamW")
    alike = {"world_size": row["ranks"], "steps": row["steps"][-1], "lr": row["lr"]}
    for change in ({}, {"world_size": 3}, {"steps": 20}, {"lr": 1}):
        plot = draw_race(finished({"AdamW": [3, 2]}, **alike | change), bands="Shampoo")
        assert len(plot.figure.axes[0].collections) == ("five seeds" in plot.alt) == (not change)
    with pytest.raises(ValueError, match=r"No stored race is called 'soap'.*'Shampoo'"):
        watch_race(finished({"AdamW": [3]}), bands="soap")


def test_a_figures_text_holds_no_time_and_survives_a_gap():
    def texts(t):
        sweep = plot_sweep("h", [1, 2], {"seconds": {"a": [t, 2 * t], "b": [math.nan] * 2}})
        times = plot_times({"a": t, "never": math.nan}, "A step", "Ethernet", {"a": 2 * t})
        assert sweep.png() and times.png() and "emulated" in times.figure.axes[0].get_xlabel()
        return sweep.alt, times.alt

    assert texts(0.1) == texts(3.0) == texts(math.nan)
