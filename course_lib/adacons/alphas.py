"""From the ranks' gradients to their alphas. These functions are pure, and both twins use them."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Unsort = Literal["published", "inverse"]

EPS = 1e-8
_LEAST_SUM = 1e-6  # as a share of the sum of the alphas' sizes
_FEW_ROWS = 4  # with more, all N² dot products take longer than the mean and N of them


class Alphas(NamedTuple):
    """Every stage of one step's alphas. Each is a vector of N numbers."""

    raw: Tensor  # by rank: ⟨ḡ, gᵢ⟩ / ‖gᵢ‖
    order: Tensor  # the ranks, from the lowest raw value to the highest
    sorted: Tensor  # by place
    smoothed: Tensor  # by place: the running average of `sorted`
    handed_back: Tensor  # by rank
    normalized: Tensor  # by rank; they add up to 1
    fell_back: bool  # to equal weights, because the sum was too small to divide by


def compute_alphas(
    raw: Tensor,
    smoothed: Tensor | None = None,
    momentum: float = 0.99,
    unsort: Unsort = "inverse",
) -> Alphas:
    """Smooth the ranks' raw values over steps, and divide by their sum.

    Batches are drawn at random, so a running average for each *rank* would mean nothing. The raw
    values are sorted, and the average is kept for each *place*: lowest, second lowest, and so on.
    `smoothed` is those averages from the last step, or None at the first.

    `unsort` says how they are handed back. "inverse" gives each rank the average of its own place.
    "published" applies the sorting permutation again, as the authors' code does, and so can give a
    rank the average of another's place.
    """
    check_settings(momentum, unsort)
    ascending, order = raw.sort(stable=True)
    M = ascending if smoothed is None else momentum * smoothed + (1 - momentum) * ascending
    back = M[order] if unsort == "published" else M[order.argsort()]
    fell_back = bool(back.sum() <= _LEAST_SUM * back.abs().sum())
    normalized = torch.full_like(back, 1 / len(back)) if fell_back else back / back.sum()
    return Alphas(raw, order, ascending, M, back, normalized, fell_back)


def consensus(
    gradients: Tensor,
    smoothed: Tensor | None = None,
    momentum: float = 0.99,
    unsort: Unsort = "inverse",
) -> tuple[Tensor, Alphas]:
    """The aggregate and the alphas, in one process, from a matrix with a row for each rank."""
    dots, squares = products(gradients)
    alphas = compute_alphas(per_length(dots, squares), smoothed, momentum, unsort)
    return per_length(alphas.normalized, squares).to(gradients) @ gradients, alphas


def products(rows: Tensor) -> Tensor:
    """2 × N, in float64: ⟨ḡ, gᵢ⟩ and ‖gᵢ‖². Both add up over any split of the columns."""
    rows = rows.to(precise(rows))
    if len(rows) <= _FEW_ROWS:
        pairs = (rows @ rows.T).double()  # every ⟨gᵢ, gⱼ⟩, from a single reading of the rows
        return torch.stack([pairs.mean(dim=1), pairs.diagonal()])
    mean = rows.new_full((len(rows),), 1 / len(rows)) @ rows
    return torch.stack([rows @ mean, torch.stack([row @ row for row in rows])]).double()


def per_length(values: Tensor, squares: Tensor) -> Tensor:
    """Divide by the gradients' norms, given their squares."""
    return values / (squares.sqrt() + EPS)


def precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def check_settings(momentum: float, unsort: str) -> None:
    if not 0 <= momentum < 1:
        raise ValueError(f"alpha_momentum must be in [0, 1), not {momentum}.")
    if unsort not in ("published", "inverse"):
        raise ValueError(f'unsort must be "published" or "inverse", not {unsort!r}.')
