"""Lesson 05's plots, one of which lesson 12 draws again. Its widgets are in `blocking.py`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from course_lib import soap
from course_lib.shampoo import BlockState, Settings, update_block
from course_lib.views.toolkit.plots import PURPLE, Plot, new_figure

__all__ = ["plot_paths"]

_STEPS = 30
_METHODS = ("SGD", "Adam", "Shampoo", "SOAP")


def plot_paths(methods: Sequence[str] = ("SGD", "Adam", "Shampoo")) -> Plot:
    """Optimizers in a narrow, tilted valley, each at its best learning rate."""
    if len(methods) < 2 or not set(methods) <= set(_METHODS):
        raise ValueError(f"methods must list two or more of {_METHODS}, not {methods!r}.")
    turn = torch.tensor([[0.8, -0.6], [0.6, 0.8]], dtype=torch.float64)
    H = turn @ torch.diag(turn.new_tensor([1, 100])) @ turn.T
    start = turn @ turn.new_tensor([[-4], [1]])

    def loss(points: Tensor) -> Tensor:
        return ((points @ H) * points).sum(-1) / 2

    figure, axes = new_figure(len(methods), width=7.8, height=2.8)
    x, y = torch.meshgrid(*[torch.linspace(-5, 2, 80, dtype=H.dtype)] * 2, indexing="xy")
    for ax, method in zip(axes, methods, strict=True):
        paths = map(partial(_descend, method, H, start), (2 ** (-n / 2) for n in range(16)))
        path = min(paths, key=lambda path: loss(path[-1]).item())
        heights = loss(torch.stack([x, y], dim=-1))
        ax.contour(x, y, heights, [0.5, 2, 8, 32, 128, 512], colors="#bbbbbb", linewidths=0.7)
        ax.plot(*path.T, ".-", color=PURPLE, lw=0.9, ms=4)
        ax.plot(0, 0, "k+", ms=10)
        ax.set(xlim=(-5, 2), ylim=(-5, 2), aspect="equal", xlabel="w₁", ylabel="w₂")
        ax.set_title(f"{method}: loss {loss(path[-1]):.2g}", fontsize=10)
        ax.grid(False)
    return Plot(
        figure,
        f"{_STEPS} steps of {', '.join(methods[:-1])} and {methods[-1]} towards the cross, in a "
        "valley that is 100 times more curved across than along. None has momentum, and each has "
        "its best learning rate.",
    )


def _descend(method: str, H: Tensor, w: Tensor, lr: float) -> Tensor:
    if method == "SOAP":
        of_soap = soap.Settings(lr, (0, 0.999), weight_decay=0, precondition_frequency=1)
        step = partial(
            soap.update_block, state=soap.BlockState.start(H @ w, of_soap), settings=of_soap
        )
    else:
        start = 1 if method == "Shampoo" else _STEPS + 1
        settings = Settings(lr, (0, 0.999), weight_decay=0, start_preconditioning=start)
        step = partial(update_block, state=BlockState.start(w), settings=settings)
    path = [w]
    for _ in range(_STEPS):
        w = w - lr * H @ w if method == "SGD" else step(w, H @ w)
        path.append(w)
    return torch.stack(path)[..., 0]
