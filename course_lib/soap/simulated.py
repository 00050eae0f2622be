"""SOAP as an optimizer, for all ranks in one process."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from course_lib.optimizers import SimulatedOptimizer
from course_lib.shampoo.blocks import Fold
from course_lib.soap.parts import parts_for


class SimulatedSoap(SimulatedOptimizer):
    """`Soap` over `replicas`, a list with a model for each rank."""

    parts = staticmethod(parts_for)

    def __init__(
        self,
        replicas: Sequence[nn.Module],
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
        super().__init__(replicas, rule, exchange, layout, **keywords)
