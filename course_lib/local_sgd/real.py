"""Local SGD as an optimizer, on one real rank. Its communication is `exchange.py`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from course_lib.compression import Compressor
from course_lib.local_sgd.global_weights import Outer
from course_lib.local_sgd.parts import parts_for
from course_lib.local_sgd.rounds import Rounds
from course_lib.local_sgd.schedule import Schedule
from course_lib.optimizers import RealOptimizer


class LocalSGD(Rounds, RealOptimizer):
    """Steps `optimizer_class` on this rank's own gradient, and averages the weights every h steps.

    Args:
        schedule: a constant h, a `QuadraticRule`, or any `schedule(steps_done, lr) -> int`. It is
            asked at each round's first step, with the first parameter group's learning rate.
        average_state: the names of the inner optimizer's state to average too, such as "exp_avg".
        outer: for DiLoCo. It builds an optimizer from a list of parameters, which at each sync
            steps the round's first weights with the gradient (those − the ranks' mean).
        start_step: what `steps_done` starts from.
        compress: a `Compressor`, for each rank's outer gradient.
        fragments: a count, or a list of the model's modules. One after another, each is merged
            once in a round, at even intervals.
        delay: a fragment leaves so many steps before it is merged, and travels under them.
        keep_local: the share of a rank's own weights that it keeps at a merge.
        ranks_per_node: each so many consecutive ranks train one model, on their mean gradient.
            `optimizer_class` may then be `Shampoo`, `Muon`, `Soap`, or such as
            `partial(Zero, optimizer_class=AdamW)`.
        keywords: `params`, `collectives`, `broadcast_buffers` and `process_group`, as for every
            optimizer here. The rest go to `optimizer_class`.

    Nothing is sent between syncs. End training with `synchronize()`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: Callable[..., Optimizer],
        schedule: Schedule = 4,
        average_state: Iterable[str] = (),
        outer: Outer | None = None,
        start_step: int = 0,
        *,
        compress: Compressor | None = None,
        fragments: int | Sequence[Any] = 1,
        delay: int = 0,
        keep_local: float = 0.0,
        ranks_per_node: int | None = None,
        **keywords: Any,
    ) -> None:
        rule, exchange, layout, keywords = parts_for(
            model,
            optimizer_class,
            schedule,
            average_state,
            outer,
            start_step,
            compress,
            fragments,
            delay,
            keep_local,
            ranks_per_node,
            **keywords,
        )
        super().__init__(model, rule, exchange, layout, **keywords)
