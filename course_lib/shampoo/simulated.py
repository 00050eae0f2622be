"""Shampoo as an optimizer, for all ranks in one process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from course_lib.optimizers import SimulatedOptimizer
from course_lib.shampoo.blocks import Assign, Fold
from course_lib.shampoo.checkpoint import Moments
from course_lib.shampoo.parts import parts_for
from course_lib.shampoo.rule import full_moments


class SimulatedShampoo(SimulatedOptimizer):
    """`Shampoo` over `replicas`, a list with a model for each rank."""

    parts = staticmethod(parts_for)

    def __init__(
        self,
        replicas: Sequence[nn.Module],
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
        super().__init__(replicas, rule, exchange, layout, **keywords)

    def full_moments(self) -> dict[str, Moments]:
        """Each trainable parameter's whole m and v, by name, as every real rank would get them."""
        return full_moments(self._ranks)
