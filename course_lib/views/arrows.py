"""Lesson 07's widgets: gradients as arrows, and the alphas stage by stage."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from course_lib.adacons import compute_alphas, consensus
from course_lib.adacons.alphas import Unsort
from course_lib.views.toolkit.grids import Panel, grid
from course_lib.views.toolkit.picture import Picture, rank_colour
from course_lib.views.toolkit.plots import PURPLE
from course_lib.views.toolkit.sketch import Sketch
from course_lib.views.toolkit.widgets import Explorer, Stepper, choice, scale, slider

__all__ = ["alpha_stepper", "arrow_explorer"]

_FIXED = ((1.0, 0.0), (0.8, 0.6))  # ranks 0 and 1
_NEAR, _FAR = 1.6, 3.2  # how far the axes reach
_STAGES = {
    "raw": "Each rank's ⟨ḡ, g⟩ / ‖g‖.",
    "sorted": "From the lowest to the highest. A colour shows whose value it is.",
    "smoothed": "The running average of each place, which may have been another rank's before.",
    "handed back": "Each rank takes one of the smoothed values. Is it the one in its own colour?",
    "normalized": "Divided by their sum, these are the alphas.",
}


def arrow_explorer() -> Explorer:
    """Three two-dimensional gradients, of which one can be turned and stretched."""
    angle = slider("turn rank 2, °", 0, 355, 160)
    angle.step = 5
    lengths = [(str(length), length) for length in (0.25, 0.5, 1, 1.5, 1.75, 2, 2.5, 3)]
    return Explorer(draw_arrows, angle=angle, length=scale("its length", lengths, 1))


def draw_arrows(angle: float, length: float) -> Picture:
    third = length * math.cos(math.radians(angle)), length * math.sin(math.radians(angle))
    g = torch.tensor([*_FIXED, third], dtype=torch.float64)
    (aggregate, stages), mean = consensus(g, unsort="inverse"), g.mean(dim=0)
    size, alphas = aggregate.norm().item(), stages.normalized.tolist()

    sketch, ticks = Sketch(640, 340), {-1.0: "−1", 0.0: "0", 1.0: "1"}
    edge = _NEAR if max(size, length) <= _NEAR else _FAR
    plane = sketch.axes((30, 10, 310, 310), (-edge, edge), (-edge, edge), ticks, ticks)
    shown = aggregate * min(1, edge / max(size, 1e-9))
    sketch.arrow(plane(0, 0), plane(*shown.tolist()), PURPLE, 5)
    for r, own in enumerate(g.tolist()):
        sketch.arrow(plane(0, 0), plane(*own), rank_colour(r))
    sketch.arrow(plane(0, 0), plane(*mean.tolist()), "black", 1.5)

    reach = max(1, *map(abs, alphas))
    for r, alpha in enumerate(alphas):
        y, width = 50 + 34 * r, 70 * alpha / reach
        sketch.text(375, y + 14, f"rank {r}")
        sketch.boxes([(495 + min(width, 0), y, abs(width), 20)], rank_colour(r))
        sketch.text(575, y + 14, f"{alpha:.2f}".replace("-", "−"))
    sketch.line([(495, 44), (495, 144)], "black", 1)
    sketch.text(495, 34, "alphas", "middle")
    for y, colour, width, words in (
        (200, "black", 1.5, f"the mean: length {mean.norm():.2f}"),
        (230, PURPLE, 5, f"the aggregate: length {size:.2f}"),
    ):
        sketch.arrow((375, y), (410, y), colour, width)
        sketch.text(420, y + 4, words)
    note = "No alpha is negative, so the aggregate is no longer than 1."
    if stages.fell_back:
        note = "The raw values add up to zero or less, so AdaCons falls back on equal alphas."
    elif min(alphas) < 0:
        note = (
            "A rank with a negative alpha is turned round, and the aggregate can be longer than 1."
        )
    cut = " Its arrow is cut short." * (size > edge)
    return sketch.picture(
        "Three gradients, their mean, the aggregate and the alphas.", "", note + cut
    )


def alpha_stepper(raws: Sequence[Tensor]) -> Stepper:
    """The five stages, for each of these steps' raw values."""
    return Stepper(
        partial(draw_stages, raws),
        lambda **_: len(_STAGES) * len(raws) - 1,
        "stage",
        start=2 * len(_STAGES) - 1,
        unsort=choice("unsort", ["inverse", "published"], "inverse"),
        momentum=scale("momentum, β", [(str(b), b) for b in (0.0, 0.5, 0.9, 0.99)], 0.5),
    )


def draw_stages(raws: Sequence[Tensor], unsort: Unsort, momentum: float, position: int) -> Picture:
    step, stage = divmod(position, len(_STAGES))
    smoothed = None
    for raw in raws[: step + 1]:
        a = compute_alphas(raw.double(), smoothed, momentum, unsort)
        smoothed = a.smoothed
    order, ranks = a.order.tolist(), list(range(len(a.raw)))
    source = [order[place] for place in order] if unsort == "published" else ranks
    values = (a.raw, a.sorted, a.smoothed, a.handed_back, a.normalized)
    panels = {
        name: Panel(list(column.round(decimals=3)), [[r] for r in colours])
        for name, column, colours in zip(
            _STAGES, values, (ranks, order, order, source, source), strict=True
        )
    }
    name = list(_STAGES)[stage]
    return grid(
        dict(list(panels.items())[: stage + 1]),
        f"Step {step + 1}: {name}",
        f"{_STAGES[name]} In the sorted and smoothed columns, rows are places and not ranks.",
    )
