"""Shampoo as an optimizer, on one real rank. It has ZeRO's exchange, `ToOwners`."""

from typing import Any

import torch
from torch import nn

from course_lib.optimizers import RealOptimizer
from course_lib.shampoo.blocks import Assign, Fold
from course_lib.shampoo.checkpoint import Moments
from course_lib.shampoo.parts import parts_for
from course_lib.shampoo.rule import full_moments


class Shampoo(RealOptimizer):
    """Blocked Shampoo with Adam grafting. Only a block's owner keeps its state.

    Args:
        lr, betas, eps: Adam's, whose step gives each block's update its length.
        shampoo_beta, shampoo_eps: the decay of L and R, and the multiple of I that they start as.
        weight_decay: decoupled, as in AdamW.
        block_size: the most rows or columns in a block.
        start_preconditioning: earlier steps are Adam's own.
        precondition_frequency: steps between refreshes of the roots. None means
            `start_preconditioning`.
        fold: which axes of a tensor with more than two are merged, "leading" or "trailing".
        assign: "balanced" assigns blocks by their state's size; "tensor", whole tensors in turn.
        state_dtype: by default float32, or float64 for float64 parameters.
        overlap: gather the new weights during the next forward pass.
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here.

    After backward, `.grad` is the mean, but holds only this rank's pieces, as under `Zero`.
    """

    parts = staticmethod(parts_for)

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        shampoo_beta: float = 0.9,
        shampoo_eps: float = 1e-6,
        weight_decay: float = 1e-3,
        block_size: int = 128,
        start_preconditioning: int = 4,
        precondition_frequency: int | None = None,
        fold: Fold = "leading",
        assign: Assign = "balanced",
        state_dtype: torch.dtype | None = None,
        *,
        overlap: bool = False,
        **keywords: Any,
    ) -> None:
        rule, exchange, layout, keywords = self.parts(
            lr=lr,
            betas=betas,
            eps=eps,
            shampoo_beta=shampoo_beta,
            shampoo_eps=shampoo_eps,
            weight_decay=weight_decay,
            block_size=block_size,
            start_preconditioning=start_preconditioning,
            precondition_frequency=precondition_frequency,
            fold=fold,
            assign=assign,
            state_dtype=state_dtype,
            overlap=overlap,
            **keywords,
        )
        super().__init__(model, rule, exchange, layout, **keywords)

    def full_moments(self) -> dict[str, Moments]:
        """Each trainable parameter's whole m and v, by name. Every rank must call it."""
        return full_moments(self._ranks)
