"""Lesson 06's widgets: ranks drifting within rounds, and the rounds that a rule gives."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.experiments.checking.report import counted
from course_lib.local_sgd import QuadraticRule, SimulatedLocalSGD, lr_curve, plan_rounds
from course_lib.views.toolkit.picture import Picture, rank_colour
from course_lib.views.toolkit.plots import PURPLE
from course_lib.views.toolkit.sketch import Sketch
from course_lib.views.toolkit.widgets import Explorer, choice, scale

__all__ = ["drift_explorer", "schedule_explorer"]

_RANKS, _STEPS = 4, 48
_CURVATURE = (0.15, 1.0)  # the loss is ½(0.15·w₁² + w₂²)

_PEAK, _FLOOR = 0.008, 1e-6  # of the learning rate
_VIT_B = {  # from the quadratic rule's paper
    "total": 93_600,
    "alpha": 0.0175,
    "power": 2,
    "min_h": 4,
    "warm_up": 10_000 / 93_600,
    "decay": "cosine",
}


def drift_explorer() -> Explorer:
    """Four ranks on a two-dimensional bowl, for any h and learning rate."""
    return Explorer(
        draw_drift,
        h=scale("h", [(str(h), h) for h in (1, 2, 4, 8, 12, 16, 24, 48)], 12),
        lr=scale("learning rate", [(str(lr), lr) for lr in (0.05, 0.1, 0.2, 0.4)], 0.2),
        data=choice("data", ["even", "skewed"], "even"),
    )


def draw_drift(h: int, lr: float, data: str) -> Picture:
    path = _paths(h, lr, skew=1.5 * (data == "skewed"))
    drift = (path - path.mean(dim=1, keepdim=True)).square().sum(dim=2).mean(dim=1).sqrt()
    # Each step has two points: after the local step, and after any sync.
    steps = [0, *(1 + point // 2 for point in range(2 * _STEPS))]

    sketch = Sketch(720, 270)
    plane = sketch.axes(
        (40, 24, 340, 204), (-7, 3), (-3, 3), _ticks(-6, 2, 2), _ticks(-2, 2, 2), "w₁", "w₂"
    )
    turns = [2 * math.pi * n / 40 for n in range(41)]
    for size in (0.4, 0.8, 1.1):
        a, b = (size / math.sqrt(curvature) for curvature in _CURVATURE)
        sketch.line([plane(a * math.cos(t), b * math.sin(t)) for t in turns], "#cccccc", 1)
    for r in range(_RANKS):
        sketch.line([plane(*point) for point in path[:, r].tolist()], rank_colour(r), 1.3)
        sketch.text(395, 40 + 15 * r, f"rank {r}", style=f'fill="{rank_colour(r)}"')
    for point in path[:: 2 * h, 0].tolist():
        sketch.dot(plane(*point), "black", 2.5)
    saw = sketch.axes(
        (480, 24, 225, 204),
        (0, _STEPS),
        (0, 3),
        _ticks(0, _STEPS, 12),
        _ticks(0, 3, 1),
        "step",
        "distance from the ranks' mean",
    )
    sketch.line(map(saw, steps, drift.tolist()), PURPLE)
    return sketch.picture(
        "Left: four ranks' paths, which part and meet again. Right: their distance, as a sawtooth.",
        f"{counted(_STEPS // h, 'sync')} in {_STEPS} steps",
        f"Black dots are syncs. The largest distance is {drift.max():.2f}.",
    )


def _paths(h: int, lr: float, skew: float) -> Tensor:
    """points × ranks × 2. With `skew`, each rank's data has an optimum of its own."""
    replicas = [nn.ParameterList([torch.tensor([-6.0, 2.0]).double()]) for _ in range(_RANKS)]
    optimizer = SimulatedLocalSGD(replicas, torch.optim.SGD, schedule=_STEPS + 1, lr=lr)
    optima = skew * torch.tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    points = [torch.stack([w.detach() for (w,) in replicas])]
    for step, noise in enumerate(_noise(), start=1):
        for (w,), gradient in zip(
            replicas, (points[-1] - optima) * torch.tensor(_CURVATURE) + noise, strict=True
        ):
            w.grad = gradient
        optimizer.step()
        points.append(torch.stack([w.detach() for (w,) in replicas]))
        if step % h == 0:
            optimizer.synchronize()
        points.append(torch.stack([w.detach() for (w,) in replicas]))
    return torch.stack(points)


@cache
def _noise() -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return 0.9 * torch.randn(_STEPS, _RANKS, 2, generator=generator, dtype=torch.float64)


def _ticks(first: int, last: int, every: int) -> dict[float, str]:
    return {n: f"{n:,}".replace("-", "−") for n in range(first, last + 1, every)}


def schedule_explorer() -> Explorer:
    """The rounds of a whole run, from the rule alone. It opens on the authors' ViT-B settings."""

    def over(*values: Any) -> list[tuple[str, Any]]:
        return [(str(value), value) for value in values]

    shares = [("none", 0.0), ("5%", 0.05), ("10.7%", _VIT_B["warm_up"]), ("25%", 0.25)]
    lengths = [(f"{steps:,}", steps) for steps in (1_000, 10_000, 93_600)]
    explorer = Explorer(
        draw_schedule,
        total=scale("steps", lengths, _VIT_B["total"]),
        alpha=scale("alpha", over(0.004, 0.008, 0.0175, 0.03, 0.06), _VIT_B["alpha"]),
        power=scale("power", over(1, 2, 3), _VIT_B["power"]),
        min_h=scale("min_h", over(1, 2, 4, 8, 16), _VIT_B["min_h"]),
        warm_up=scale("warm-up", shares, _VIT_B["warm_up"]),
        decay=choice("decay", ["cosine", "linear", "step"], _VIT_B["decay"]),
    )
    explorer.add_preset("Go back to the ViT-B settings", _VIT_B)
    return explorer


def draw_schedule(
    total: int, alpha: float, power: int, min_h: int, warm_up: float, decay: str
) -> Picture:
    warmup_steps = round(warm_up * total)
    lr = lr_curve(decay, _PEAK, total, warmup_steps, _FLOOR)
    rule = QuadraticRule(alpha, total, min_h, warmup_steps, min_h, power)
    rounds = plan_rounds(rule, lr)

    sketch, left, width = Sketch(720, 300), 56, 640
    top = sketch.axes(
        (left, 22, width, 60),
        (0, total),
        (0, _PEAK),
        {},
        {0: "0", _PEAK: f"{_PEAK}"},
        "",
        "learning rate",
    )
    sketch.line([top(t, lr(t)) for t in (total * n // 300 for n in range(301))], "black")
    decades = {float(n): f"{10**n:,}" for n in range(6)}
    middle = sketch.axes((left, 108, width, 100), (0, total), (0, 5), {}, decades, "", "h")
    first_at = {width * own.start // total: own for own in reversed(rounds)}  # one for each pixel
    shown = sorted({*first_at.values(), *(own for own in rounds if own.h * width > total)})
    sketch.line(
        [middle(t, math.log10(own.h)) for own in shown for t in (own.start, own.end)], PURPLE, 2
    )
    bottom = sketch.axes(
        (left, 234, width, 22),
        (0, total),
        (0, 1),
        _ticks(0, total, total // 4),
        {},
        "step",
        "syncs",
    )
    marks = sorted({round(bottom(own.end, 0)[0]) for own in rounds})
    sketch.boxes([(x - 1, 234, 1, 22) for x in marks], PURPLE)
    caption = (
        f"A constant h = {min_h} would take {-(-total // min_h):,}. The longest round has "
        f"{counted(max(own.h for own in rounds), 'step')}. During warm-up, h is min_h."
    )
    last = rounds[-1]
    if replace(rule, total_steps=2 * total)(last.start, lr(last.start)) > last.h:
        caption += f" The run's end cuts the last round short, to {counted(last.h, 'step')}."
    return sketch.picture(
        "The learning rate, each round's length on a logarithmic axis, and a mark at each sync.",
        f"{counted(len(rounds), 'sync')}: {len(rounds) / total:.1%} of data parallel's traffic",
        caption,
    )
