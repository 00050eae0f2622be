"""What one rank computes alone in a ZeRO-2 step. Both twins call these."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from course_lib.collectives.flat import flatten, unflatten


class Zero2State(NamedTuple):
    """What a rank holds between steps: all the parameters, and its shard of Adam's moments."""

    w1: Tensor  # hidden × inputs
    b1: Tensor  # hidden
    w2: Tensor  # outputs × hidden
    b2: Tensor  # outputs
    m: Tensor  # k = ⌈Ψ/N⌉
    v: Tensor  # k


def mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """The model that `zero2_step` trains: linear, ReLU, linear."""
    return F.linear(F.relu(F.linear(x, w1, b1)), w2, b2)


@torch.enable_grad()
def mlp_gradient(flat: Tensor, like: Sequence[Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The flat gradient of the mean squared error on one batch, at the flat parameters."""
    params = [p.requires_grad_() for p in unflatten(flat.detach(), like)]
    loss = F.mse_loss(mlp(x, *params), y)
    return flatten(torch.autograd.grad(loss, params))


@torch.no_grad()
def adam_update(
    w: Tensor,
    g: Tensor,
    m: Tensor,
    v: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Adam's new (w, m, v). No element looks at another, so it works on any shard."""
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    m_hat = m / (1 - beta1**step)
    v_hat = v / (1 - beta2**step)
    return w - lr * m_hat / (v_hat.sqrt() + eps), m, v
