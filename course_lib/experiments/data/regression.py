"""The regression experiment of AdaCons's authors: find w = 0, from the loss ½·mean((w·x)²).

x is uniform on [0, 1], so all inputs share one large component, and the problem is ill-conditioned.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from course_lib.adacons import consensus
from course_lib.adacons.alphas import EPS

METHODS = ("mean", "mean of normalized", "published", "inverse")


@dataclass(frozen=True)
class Regression:
    """`batch` examples, shared among the ranks, and two such batches for each update."""

    world_size: int
    batch: int = 128
    size: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        if self.world_size < 1 or self.batch % self.world_size:
            raise ValueError(
                f"{self.world_size} ranks cannot share a batch of {self.batch} evenly."
            )

    def start(self) -> Tensor:
        return 10 * self._uniform(0, self.size) - 5

    def inputs(self, step: int) -> Tensor:
        """ranks × 2 batches × examples × size."""
        return self._uniform(step, self.world_size, 2, self.batch // self.world_size, self.size)

    def loss(self, w: Tensor) -> float:
        """The expected loss, exactly: x has a mean of 1/2, and a variance of 1/12."""
        return (w.sum() ** 2 / 4 + w @ w / 12).item() / 2

    def train(
        self,
        method: str,
        steps: int = 500,
        lr: Callable[[int], float] | None = None,
        momentum: float = 0.99,
    ) -> list[float]:
        """The loss after each update. With no `lr`, each goes as near to 0 as its line does."""
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {method!r}.")
        w, smoothed, losses = self.start(), None, []
        for step in range(1, steps + 1):
            x = self.inputs(step).flatten(1, 2)
            g = ((x @ w).unsqueeze(1) @ x).squeeze(1) * (2 / x.shape[1])
            if method in ("published", "inverse"):
                u, alphas = consensus(g, smoothed, momentum, method)  # type: ignore[arg-type]
                smoothed = alphas.smoothed
            else:
                u = (g if method == "mean" else g / (g.norm(dim=1, keepdim=True) + EPS)).mean(dim=0)
            w = w - (lr(step - 1) if lr else u @ w / (u @ u)) * u
            losses.append(self.loss(w))
        return losses

    def _uniform(self, step: int, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + step)
        return torch.rand(shape, generator=generator).double()
