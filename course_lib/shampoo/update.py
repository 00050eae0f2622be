"""Shampoo's step on one block, written to be read. `stacked.py` does the same to many at once."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from course_lib.optimizers.rules.settings import AdamSettings, Rules, not_negative

_FLOOR = 1e-8  # added to every eigenvalue, so that no direction is stretched more than 100 times
NO_ROOT = (
    "Shampoo could not take a block's inverse roots, even in float64. The block keeps its previous "
    "ones, or takes Adam's step. Is a gradient infinite or NaN?"
)


@dataclass(frozen=True)
class Settings(AdamSettings):
    """The hyperparameters of the update. They have the same names and defaults in `Shampoo`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    shampoo_beta: float = 0.9
    shampoo_eps: float = 1e-6
    weight_decay: float = 1e-3
    start_preconditioning: int = 4
    precondition_frequency: int | None = None

    def refreshes(self, t: int) -> bool:
        """Whether roots that exist are computed again at step t."""
        return t % (self.precondition_frequency or self.start_preconditioning or 1) == 0

    def _rules(self) -> Rules:
        start, frequency = self.start_preconditioning, self.precondition_frequency
        return super()._rules() | {
            "shampoo_beta": (0 <= self.shampoo_beta < 1, "in [0, 1)"),
            "shampoo_eps": not_negative(self.shampoo_eps),
            "weight_decay": not_negative(self.weight_decay),
            "start_preconditioning": (isinstance(start, int) and start >= 0, "a step, from 0 up"),
            "precondition_frequency": (
                frequency is None or (isinstance(frequency, int) and frequency >= 1),
                "None, or a whole number from 1 up",
            ),
        }


@dataclass
class BlockState:
    """What a block's owner keeps. For a block of height × width:"""

    m: Tensor  # height × width: Adam's two averages
    v: Tensor
    L: Tensor  # height × height: the average of G Gᵀ
    R: Tensor  # width × width: the average of Gᵀ G
    roots: tuple[Tensor, Tensor] | None = None  # of L and R, as they were at the last refresh
    t: int = 0

    @classmethod
    def start(cls, W: Tensor, shampoo_eps: float = 1e-6) -> "BlockState":
        L, R = (shampoo_eps * torch.eye(n, dtype=W.dtype, device=W.device) for n in W.shape)
        return cls(W.new_zeros(W.shape), W.new_zeros(W.shape), L, R)


def update_block(W: Tensor, G: Tensor, state: BlockState, settings: Settings) -> Tensor:
    """The block W after one step with the gradient G. `state` is brought up to date."""
    s, beta, (beta1, beta2) = state, settings.shampoo_beta, settings.betas
    s.t += 1

    # Which directions have the gradients taken, among the rows and among the columns?
    s.L = beta * s.L + (1 - beta) * G @ G.T
    s.R = beta * s.R + (1 - beta) * G.T @ G

    # Adam's step.
    s.m = beta1 * s.m + (1 - beta1) * G
    s.v = beta2 * s.v + (1 - beta2) * G * G
    U = A = s.m / (1 - beta1**s.t) / ((s.v / (1 - beta2**s.t)).sqrt() + settings.eps)

    # The roots are costly, so they are refreshed only now and then.
    if s.t >= settings.start_preconditioning and (s.roots is None or settings.refreshes(s.t)):
        L_root, R_root = careful_root(s.L), careful_root(s.R)
        if L_root is None or R_root is None:
            warnings.warn(NO_ROOT, RuntimeWarning, stacklevel=2)
        else:
            s.roots = L_root, R_root

    # Graft: Shampoo's direction, at the length of Adam's step.
    if s.t >= settings.start_preconditioning and s.roots is not None:
        S = s.roots[0] @ s.m @ s.roots[1]
        U = S * (A.norm() / S.norm()) if S.norm() > 0 else torch.zeros_like(S)

    return (1 - settings.lr * settings.weight_decay) * W - settings.lr * U


def inverse_root(M: Tensor) -> Tensor:
    """M^(−1/4), for a symmetric matrix or a stack of them."""
    values, Q = torch.linalg.eigh(M)
    values = values - values[..., :1].clamp(max=0)  # rounding can leave the smallest below zero
    return (Q * (values + _FLOOR).pow(-0.25).unsqueeze(-2)) @ Q.mT


def try_root(M: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`inverse_root` computed in `dtype`, or None if that fails."""
    if not M.sum().isfinite():  # a sum finds any NaN or inf, in one quick pass
        return None
    try:
        root = inverse_root(M.to(dtype)).to(M.dtype)
    except torch.linalg.LinAlgError:
        return None
    return root if root.sum().isfinite() else None


def careful_root(M: Tensor) -> Tensor | None:
    """`inverse_root`, with a second try in float64."""
    root = try_root(M, torch.promote_types(M.dtype, torch.float32))
    return try_root(M, torch.float64) if root is None else root
