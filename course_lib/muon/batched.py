"""`update.py`, tuned: matrices of one shape are stacked, and iterated by batched products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from course_lib.muon.update import COEFFICIENTS, SMALLEST_NORM, Settings


def update_matrices(
    W: Sequence[Tensor],
    G: Sequence[Tensor],
    B: Sequence[Tensor],
    settings: Settings,
    ns_dtype: torch.dtype,
) -> None:
    """Step the matrices W, which have one shape, and their momenta B, in place."""
    mu, (rows, columns) = settings.momentum, W[0].shape
    X = W[0].new_empty((len(W), rows, columns), dtype=ns_dtype)
    for own, gradient, momentum in zip(X, G, B, strict=True):
        momentum.lerp_(gradient, 1 - mu)
        own.copy_(gradient.lerp(momentum, mu) if settings.nesterov else momentum)

    (a, b, c), is_tall = COEFFICIENTS, rows > columns
    X = X.mT if is_tall else X
    X /= torch.linalg.vector_norm(X, dim=(1, 2), keepdim=True).clamp(min=SMALLEST_NORM)
    for _ in range(settings.ns_steps):
        A = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(A, A, A, beta=b, alpha=c), X, beta=a)

    for weights, step in zip(W, X.mT if is_tall else X, strict=True):
        weights.mul_(1 - float(settings.lr) * settings.weight_decay)
        weights.sub_(step, alpha=settings.step_size(rows, columns))


def adamw(w: Tensor, g: Tensor, state: dict[str, Any], settings: Settings) -> None:
    """AdamW's step, in place, for a slice of anything that is not a hidden matrix."""
    (beta1, beta2), lr = settings.betas, float(settings.lr)
    state["step"] = t = state["step"] + 1
    m = state["exp_avg"].lerp_(g, 1 - beta1)
    v = state["exp_avg_sq"].mul_(beta2).addcmul_(g, g, value=1 - beta2)
    root = v.sqrt().div_((1 - beta2**t) ** 0.5).add_(settings.eps)
    w.mul_(1 - lr * settings.weight_decay).addcdiv_(m, root, value=-lr / (1 - beta1**t))
