"""Muon's step on one matrix, written to be read. `batched.py` does the same to many at once."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from course_lib.optimizers.rules.settings import AdamSettings, Rules, a_count, not_negative

Scale = Literal["adamw", "original"]

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s, chosen to lift small values quickly
SMALLEST_NORM = 1e-7  # so that a gradient of zero gives a step of zero


@dataclass(frozen=True, kw_only=True)
class Settings(AdamSettings):
    """The hyperparameters. They have the same names and defaults in `Muon`.

    `betas` and `eps` are for the parameters that take AdamW.
    """

    lr: float = 1e-3
    momentum: float = 0.95
    nesterov: bool = True
    weight_decay: float = 0.1
    ns_steps: int = 5
    scale: Scale = "adamw"
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8

    def step_size(self, rows: int, columns: int) -> float:
        """What multiplies the orthogonalized momentum.

        Its entries are about 1/√max(rows, columns), and those of AdamW's step are about 0.2.
        "adamw" makes them the same, so that one learning rate suits both.
        """
        if self.scale == "adamw":
            return float(self.lr) * 0.2 * max(rows, columns) ** 0.5
        return float(self.lr) * max(1, rows / columns) ** 0.5

    def _rules(self) -> Rules:
        return super()._rules() | {
            "momentum": (0 <= self.momentum < 1, "in [0, 1)"),
            "nesterov": (isinstance(self.nesterov, bool), "True or False"),
            "weight_decay": not_negative(self.weight_decay),
            "ns_steps": a_count(self.ns_steps),
            "scale": (self.scale in ("adamw", "original"), '"adamw" or "original"'),
        }


def update_matrix(W: Tensor, G: Tensor, B: Tensor, settings: Settings) -> Tensor:
    """W after one step with the gradient G. Its momentum B is brought up to date in place."""
    mu = settings.momentum
    B.copy_(mu * B + (1 - mu) * G)
    X = mu * B + (1 - mu) * G if settings.nesterov else B

    X = newton_schulz(X.flatten(1), settings.ns_steps)  # a kernel has a row for each output
    step = settings.step_size(*X.shape) * X.reshape(W.shape)
    return (1 - settings.lr * settings.weight_decay) * W - step


def newton_schulz(
    X: Tensor, steps: int = 5, coefficients: tuple[float, float, float] = COEFFICIENTS
) -> Tensor:
    """The matrix X, with its singular values moved towards 1 by nothing but matrix products.

    Each iteration replaces a singular value s with a·s + b·s³ + c·s⁵.
    """
    if X.shape[0] > X.shape[1]:  # X Xᵀ is smaller for the transpose
        return newton_schulz(X.T, steps, coefficients).T
    a, b, c = coefficients
    X = X / X.norm().clamp(min=SMALLEST_NORM)  # now no singular value is above 1
    for _ in range(steps):
        A = X @ X.T
        X = a * X + (b * A + c * A @ A) @ X
    return X
