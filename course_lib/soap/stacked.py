"""`update.py`, tuned: blocks of one shape are stacked, and stepped in place by batched products.

The blocks of a vector are never rotated, so they keep only m and v.
"""

import torch
from torch import Tensor

from course_lib.shampoo.layout import StackState
from course_lib.soap.update import Settings, eigenvectors, refresh


def shapes_of_state(height: int, width: int, rotates: bool) -> dict[str, tuple[int, ...]]:
    block, left, right = (height, width), (height, height), (width, width)
    factors = {"L": left, "R": right, "Q_L": left, "Q_R": right} if rotates else {}
    return {"m": block, "v": block, **factors}


def start_stack(G: Tensor, settings: Settings, rotates: bool) -> StackState:
    state = {"m": torch.zeros_like(G), "v": torch.zeros_like(G)}
    if rotates:
        L, R = ((1 - settings.betas[1]) * M for M in (G @ G.mT, G.mT @ G))
        state |= {"L": L, "R": R, "Q_L": eigenvectors(L), "Q_R": eigenvectors(R)}
    return state


def update_stack(W: Tensor, G: Tensor, state: StackState, t: int, settings: Settings) -> None:
    (beta1, beta2), m, v, rotates = settings.betas, state["m"], state["v"], "L" in state

    def rotated(X: Tensor) -> Tensor:
        return state["Q_L"].mT @ X @ state["Q_R"] if rotates else X

    m.lerp_(G, 1 - beta1)
    turned = rotated(G)
    v.mul_(beta2).addcmul_(turned, turned, value=1 - beta2)
    U = rotated(m) / v.sqrt().add_(settings.eps)
    W.sub_(state["Q_L"] @ U @ state["Q_R"].mT if rotates else U, alpha=settings.step_size(t))
    W.mul_(1 - float(settings.lr) * settings.weight_decay)
    if not rotates:
        return

    state["L"].baddbmm_(G, G.mT, beta=beta2, alpha=1 - beta2)
    state["R"].baddbmm_(G.mT, G, beta=beta2, alpha=1 - beta2)
    if t % settings.precondition_frequency == 0:
        state["Q_L"], rows = refresh(state["L"], state["Q_L"])
        state["Q_R"], columns = refresh(state["R"], state["Q_R"])
        state["v"] = v.take_along_dim(rows[:, :, None], 1).take_along_dim(columns[:, None, :], 2)
