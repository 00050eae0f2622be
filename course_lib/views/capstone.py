"""Lesson 09's plots. Its widgets are in `planning.py`."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy
from matplotlib.ticker import LogLocator

from course_lib.collectives import Trace
from course_lib.collectives.cost import Link, price
from course_lib.views.toolkit.picture import format_bytes, frame, stack
from course_lib.views.toolkit.plots import PURPLE, STYLES, Plot, loss_figure, new_figure

__all__ = ["plot_fit", "plot_losses", "plot_samples"]


def plot_samples(samples: Mapping[str, str]) -> Plot:
    """What the models wrote.

    It differs between machines, so the course's own English is shown as a figure, which nbval does
    not compare. Any other script is shown as text, since the figure's font may lack its letters.
    """
    figure, axes = new_figure(width=7.8, height=0.95, rows=len(samples))
    for ax, (label, sample) in zip(axes, samples.items(), strict=True):
        shown = textwrap.fill(" ".join(sample.split()), 96, max_lines=3)
        ax.text(0, 1, shown, va="top", family="monospace", fontsize=9, parse_math=False)
        ax.set_title(label, loc="left", fontsize=10, fontweight="bold")
        ax.axis("off")
    alt = f"Text written by the model after training with: {', '.join(samples)}."
    is_ascii = all(sample.isascii() for sample in samples.values())
    return Plot(figure, alt) if is_ascii else _WrittenOut(figure, alt, samples)


@dataclass(frozen=True, repr=False)
class _WrittenOut(Plot):
    samples: Mapping[str, str]

    def _ipython_display_(self) -> None:
        from IPython.display import display

        paragraphs = (
            frame(f'<div dir="auto" style="max-width:720px">{escape(text)}</div>', text, label)
            for label, text in self.samples.items()
        )
        display(stack(*paragraphs))


def plot_fit(link: Link, traces: Sequence[Trace], seconds: Sequence[float], fitted: slice) -> Plot:
    """A link's prices beside the measured times, and its error where it was not fitted."""
    figure, (left, right) = new_figure(2)
    sent, measured = numpy.array([t.bytes_by_rank[0] for t in traces]), 1e3 * numpy.array(seconds)
    modelled = numpy.array([1e3 * price(trace, link).seconds for trace in traces])
    held_out = numpy.ones(len(sent), dtype=bool)
    held_out[fitted] = False
    error = 100 * (modelled / measured - 1)
    left.loglog(sent, modelled, color=PURPLE, label="modelled")
    for mask, fill, label in (
        (~held_out, "none", "fitted to"),
        (held_out, "full", "not fitted to"),
    ):
        left.plot(sent[mask], measured[mask], "ko", fillstyle=fill, label=f"measured, {label}")
        right.semilogx(sent[mask], error[mask], "ko", fillstyle=fill)
    left.yaxis.set_major_formatter("{x:g}")
    left.yaxis.set_minor_formatter("")
    left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    right.axhline(0, color=PURPLE)
    left.set(xlabel="bytes sent by a rank", ylabel="ms for an all-reduce")
    right.set(xlabel="bytes sent by a rank", ylabel="the model's error, %")
    left.set_title(
        f"{link.latency * 1e6:.0f} µs a hop, {format_bytes(link.bandwidth)}/s", fontsize=10
    )
    right.set_title(
        f"not fitted to: {numpy.abs(error[held_out]).mean():.0f}% on average", fontsize=10
    )
    left.legend(fontsize=8, frameon=False)
    return Plot(
        figure, "All-reduce on this machine: the fitted model, the measurements, and the error."
    )


def plot_losses(losses: Mapping[str, Sequence[float]]) -> Plot:
    figure = loss_figure(losses, STYLES, "held-out loss")
    return Plot(figure, f"Held-out loss by step, for: {', '.join(losses)}.")
