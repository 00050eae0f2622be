"""Lesson 06's plots. Its widgets are in `rounds.py`."""

from collections.abc import Mapping, Sequence

import numpy

from course_lib.views.toolkit.plots import STYLES, Plot, new_figure

__all__ = ["plot_drift"]


def plot_drift(drifts: Mapping[float, Sequence[float]]) -> Plot:
    """For each learning rate, the ranks' distance from their mean after 1, 2, … local steps."""
    figure, (left, right) = new_figure(2)
    for (lr, drift), style in zip(drifts.items(), STYLES, strict=False):
        h = numpy.arange(1, len(drift) + 1)
        left.loglog(h, drift, label=f"lr {lr}", **style)
        right.loglog(lr**2 * h, drift, **style)
    ends = numpy.array(right.get_xlim())
    slope = min(drifts.items())[1][0] / min(drifts)
    right.loglog(ends, slope * ends**0.5, "k:", lw=1, label="a random walk: lr · √h")
    for ax, label in ((left, "local steps, h"), (right, "lr² · h")):
        ax.set(xlabel=label, ylabel="distance from the ranks' mean")
        ax.set_ylim(right.get_ylim())
        ax.legend(fontsize=9, frameon=False, loc="upper left")
    return Plot(figure, "Drift within a round: against h on the left, and lr² · h on the right.")
