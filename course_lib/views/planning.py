"""Lesson 09's widgets: the scale-out planner, and one step's timeline under each method."""

import math
from collections.abc import Callable
from typing import Any

from course_lib.collectives.cost import LINKS, ModelledTime
from course_lib.experiments.methods import METHODS
from course_lib.experiments.planner import GPUS, Machines, Model, Plan, plan
from course_lib.views.charts import bars
from course_lib.views.picture import Picture, format_bytes, stack, table
from course_lib.views.plots import PURPLE
from course_lib.views.sketch import Sketch
from course_lib.views.widgets import Explorer, choice, scale

__all__ = ["fit_explorer", "scale_planner"]

_MODELS = {
    "0.12 B": Model(768, 12),
    "0.35 B": Model(1024, 24),
    "1.3 B": Model(2048, 24),
    "2.6 B": Model(2560, 32),
    "6.7 B": Model(4096, 32),
    "13 B": Model(5120, 40),
}
_RANKS = [2**n for n in range(1, 13)]
_STYLES = (("#8c8c8c", 0), (PURPLE, 0), ("black", 0), (PURPLE, 6), ("black", 2))


def _controls() -> dict[str, Any]:
    return {
        "model": scale("parameters", [(name, name) for name in _MODELS], "1.3 B"),
        "tokens": scale("tokens a rank", [(f"{2**n:,}", 2**n) for n in range(9, 16)], 4096),
        "world_size": scale("ranks, N", [(f"{n:,}", n) for n in _RANKS], 64),
        "gpu": choice("GPU", list(GPUS), "A100, 80 GB"),
    }


def fit_explorer() -> Explorer:
    """Where one rank's memory goes, under each method."""
    return Explorer(draw_memory, **_controls())


def draw_memory(model: str, tokens: int, world_size: int, gpu: str) -> Picture:
    machines = Machines(GPUS[gpu], LINKS["NVLink"], LINKS["NVLink"])
    plans = {
        m.label: plan(name, _MODELS[model], tokens, world_size, machines)
        for name, m in METHODS.items()
    }
    return bars(
        {label: own.memory for label, own in plans.items()},
        f"One rank's memory, on an {gpu}",
        notes={label: "fits" if own.fits else "does not fit" for label, own in plans.items()},
    )


def scale_planner() -> Explorer:
    """Each method's modelled step time from 2 to 4,096 ranks, and where the crossovers lie."""
    return Explorer(
        draw_plan,
        **_controls(),
        within=choice("within a node", list(LINKS)[:3], "NVLink"),
        between=choice("between nodes", list(LINKS)[1:], "Ethernet"),
    )


def draw_plan(
    model: str, tokens: int, world_size: int, gpu: str, within: str, between: str
) -> Picture:
    machines = Machines(GPUS[gpu], LINKS[within], LINKS[between])
    plans = {
        method.label: {n: plan(name, _MODELS[model], tokens, n, machines) for n in _RANKS}
        for name, method in METHODS.items()
    }
    baseline, rows = plans["data parallel"], []
    for label, by_ranks in plans.items():
        here = by_ranks[world_size]
        quicker = {n for n in _RANKS if by_ranks[n].seconds < 0.95 * baseline[n].seconds}
        rows.append(
            [
                label,
                format_bytes(sum(here.memory.values())) + ("" if here.fits else ", too much"),
                ModelledTime(0, here.seconds),
                _where(by_ranks, lambda _, own: own.fits),
                _where(by_ranks, lambda _, own: own.waiting > own.computing),
                _where(by_ranks, lambda n, _, quicker=quicker: n in quicker),  # type: ignore[misc]
            ]
        )
    header = [
        f"at N = {world_size:,}",
        "memory",
        "a step",
        "fits on",
        "mostly waits on",
        "beats data parallel on",
    ]
    caption = (
        "The last three columns are numbers of ranks; to beat is to be 5% quicker a step. Nodes "
        "have 8 GPUs. Local SGD has h = 16."
    )
    return stack(_curves(plans, world_size), table(header, rows, caption=caption))


def _where(plans: dict[int, Plan], holds: Callable[[int, Plan], bool]) -> str:
    """Such as "2 to 8, 512 up"."""
    runs: list[list[int]] = []
    for n in (n for n, own in plans.items() if holds(n, own)):
        if runs and runs[-1][1] * 2 == n:
            runs[-1][1] = n
        else:
            runs.append([n, n])
    texts = [
        f"{a:,} up" if b == _RANKS[-1] else f"{a:,} to {b:,}" if b > a else f"{a:,}"
        for a, b in runs
    ]
    return "all" if runs == [[2, _RANKS[-1]]] else ", ".join(texts) or "none"


def _curves(plans: dict[str, dict[int, Plan]], world_size: int) -> Picture:
    powers = [math.log10(own.seconds) for by_ranks in plans.values() for own in by_ranks.values()]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    sketch = Sketch(720, 250)
    across = {float(n): f"{2**n:,}" for n in (1, 3, 6, 9, 12)}
    up = {float(n): f"{10.0**n:g}" for n in range(low, high + 1)}
    axes = sketch.axes(
        (50, 24, 500, 188), (1, 12), (low, high), across, up, "ranks, N", "modelled seconds a step"
    )
    sketch.line([axes(math.log2(world_size), y) for y in (low, high)], "#bbbbbb", 4)
    for place, ((label, by_ranks), (colour, dash)) in enumerate(
        zip(plans.items(), _STYLES, strict=True)
    ):
        points = {n: axes(math.log2(n), math.log10(own.seconds)) for n, own in by_ranks.items()}
        width = 1.6 if place else 5  # the baseline, which ZeRO-2 would often hide
        sketch.line(points.values(), colour, width, dash)
        for n in (n for n, own in by_ranks.items() if own.fits):
            sketch.dot(points[n], colour, 2.5)
        sketch.line([(570, 40 + 20 * place), (600, 40 + 20 * place)], colour, width, dash)
        sketch.text(606, 44 + 20 * place, label)
    sketch.dot((585, 150), "black", 2.5)
    sketch.text(606, 154, "it fits")
    return sketch.picture("Each method's modelled step time, against the number of ranks.")
