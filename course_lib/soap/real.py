"""SOAP as an optimizer, on one real rank. It has ZeRO's exchange, `ToOwners`."""

from typing import Any

from torch import nn

from course_lib.optimizers import RealOptimizer
from course_lib.shampoo.blocks import Fold
from course_lib.soap.parts import parts_for


class Soap(RealOptimizer):
    """Adam in the eigenbasis of Shampoo's factors. Only a block's owner keeps its state.

    A parameter's first gradient only sets its bases, so the first step moves no weight.

    Args:
        lr, betas, eps: Adam's. The second beta is also the decay of L and R.
        weight_decay: decoupled, as in AdamW.
        block_size: the most rows or columns in a block.
        precondition_frequency: steps between refreshes of the bases.
        fold: which axes of a tensor with more than two are merged, "leading" or "trailing".
        overlap: gather the new weights during the next forward pass.
        keywords: `params`, `collectives`, `broadcast_buffers`, `master_weights` and
            `process_group`, as for every optimizer here.

    After backward, `.grad` is the mean, but holds only this rank's pieces, as under `Zero`.
    """

    parts = staticmethod(parts_for)

    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        block_size: int = 128,
        precondition_frequency: int = 10,
        fold: Fold = "trailing",
        *,
        overlap: bool = False,
        **keywords: Any,
    ) -> None:
        rule, exchange, layout, keywords = self.parts(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            block_size=block_size,
            precondition_frequency=precondition_frequency,
            fold=fold,
            overlap=overlap,
            **keywords,
        )
        super().__init__(model, rule, exchange, layout, **keywords)
