"""`update.py`, tuned: blocks of one shape are stacked, and stepped in place by batched products."""

import torch
from torch import Tensor

from course_lib.shampoo.layout import StackState
from course_lib.shampoo.update import Settings, careful_root, try_root


def shapes_of_state(height: int, width: int) -> dict[str, tuple[int, ...]]:
    """Of one block. "rooted" says whether it has roots, and is on the CPU."""
    block, left, right = (height, width), (height, height), (width, width)
    moments = {"m": block, "v": block}
    return moments | {"L": left, "R": right, "L_root": left, "R_root": right, "rooted": ()}


def dtype_of(name: str, state_dtype: torch.dtype) -> torch.dtype:
    """In bfloat16, 0.999·v rounds back to v, so v would never decay. It keeps float32 or better."""
    return torch.promote_types(state_dtype, torch.float32) if name == "v" else state_dtype


def start_stack(G: Tensor, shampoo_eps: float) -> StackState:
    state = {
        name: G.new_zeros((len(G), *shape), dtype=dtype_of(name, G.dtype))
        for name, shape in shapes_of_state(*G.shape[1:]).items()
    }
    for name in "LR":
        state[name].diagonal(dim1=1, dim2=2).fill_(shampoo_eps)
    return state | {"rooted": torch.zeros(len(G), dtype=torch.bool)}


def update_stack(W: Tensor, G: Tensor, state: StackState, t: int, settings: Settings) -> bool:
    """Step the blocks W, and use G up as scratch space. Returns False if a root failed."""
    beta, (beta1, beta2), lr = settings.shampoo_beta, settings.betas, float(settings.lr)
    m, v, rooted = state["m"], state["v"], state["rooted"]
    state["L"].baddbmm_(G, G.mT, beta=beta, alpha=1 - beta)
    state["R"].baddbmm_(G.mT, G, beta=beta, alpha=1 - beta)
    m.lerp_(G, 1 - beta1)
    v.mul_(beta2).addcmul_(G, G, value=1 - beta2)

    # Adam's step is `scale` × U: the bias corrections are folded into two numbers.
    correction = (1 - beta2**t) ** 0.5
    scale = correction / (1 - beta1**t)
    U = torch.div(m, torch.sqrt(v, out=G).add_(settings.eps * correction), out=G)

    succeeded = True
    if t >= settings.start_preconditioning:
        if settings.refreshes(t) or not rooted.all():
            succeeded = _refresh(state, everything=settings.refreshes(t))
        S = torch.bmm(torch.bmm(state["L_root"], m), state["R_root"])
        adam, length = (torch.linalg.vector_norm(X, dim=(1, 2), keepdim=True) for X in (U, S))
        S.mul_(torch.where(length > 0, adam / length, 0))
        U = S if rooted.all() else torch.where(rooted.view(-1, 1, 1).to(S.device), S, U)
    W.mul_(1 - lr * settings.weight_decay).sub_(U, alpha=lr * scale)
    return succeeded


def _refresh(state: StackState, everything: bool) -> bool:
    L, R, rooted = state["L"], state["R"], state["rooted"]
    if everything or not rooted.any():
        dtype = torch.promote_types(L.dtype, torch.float32)
        L_root, R_root = try_root(L, dtype), try_root(R, dtype)
        if L_root is not None and R_root is not None:
            state.update(L_root=L_root, R_root=R_root, rooted=rooted.fill_(True))
            return True

    # One block at a time, so that a bad one costs the others nothing.
    succeeded = True
    for block in [block for block in range(len(L)) if everything or not rooted[block]]:
        L_root, R_root = careful_root(L[block]), careful_root(R[block])
        if L_root is None or R_root is None:
            succeeded = False
        else:
            state["L_root"][block], state["R_root"][block], rooted[block] = L_root, R_root, True
    return succeeded
