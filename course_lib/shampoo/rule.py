"""Shampoo's rule: an owner steps its stacks of blocks, and alone keeps their state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from course_lib.optimizers import Piece
from course_lib.optimizers.checkpoints.gathering import gather_parts
from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.rules.owner import Owner
from course_lib.shampoo import checkpoint, stacked
from course_lib.shampoo.block_rule import BlockRule, all_stacks
from course_lib.shampoo.checkpoint import Moments
from course_lib.shampoo.layout import Stack, StackState
from course_lib.shampoo.update import NO_ROOT, Settings


class ShampooRule(BlockRule):
    algorithm = "Shampoo"
    settings_class = Settings

    def __init__(
        self, replica: Owner, defaults: dict[str, Any], state_dtype: torch.dtype | None
    ) -> None:
        if state_dtype not in (None, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(
                "state_dtype must be None, or torch's bfloat16, float32 or float64, not "
                f"{state_dtype!r}."
            )
        super().__init__(replica, defaults)
        self.state_dtype, self.settings = state_dtype, {"state_dtype": state_dtype}

    def shapes_of_state(self, stack: Stack) -> dict[str, tuple[int, ...]]:
        return stacked.shapes_of_state(*stack.shape[1:])

    def step(self, weights: Mapping[Piece, Tensor], /) -> None:
        self._root_failed = False
        super().step(weights)
        if self._root_failed:
            self.replica.warn_after_step(NO_ROOT)

    def step_stack(
        self, stack: Stack, W: Tensor, G: Tensor, state: StackState, t: int, settings: Settings
    ) -> None:
        if not state:
            state |= stacked.start_stack(G, settings.shampoo_eps)
        self._root_failed |= not stacked.update_stack(W, G, state, t, settings)

    def dtype(self, index: int, name: str = "m") -> torch.dtype:
        return stacked.dtype_of(name, self.state_dtype or super().dtype(index))


def full_moments(ranks: Ranks) -> dict[str, Moments]:
    """Collect each trainable parameter's m and v from the owners of its blocks."""
    rules = [replica.rule for replica in ranks.replicas if isinstance(replica.rule, ShampooRule)]
    entries = gather_parts(ranks, [rule.own_parts(only=Moments._fields) for rule in rules])
    replica, moments = ranks.replicas[0], {}
    stacks: dict[int, list[Stack]] = {index: [] for index in replica.trainable}
    for stack in all_stacks(replica):
        stacks[stack.parameter].append(stack)
    for index, own in stacks.items():
        p = replica.params[index]
        zeros = p.new_zeros(p.shape, dtype=rules[0].dtype(index))
        moments[replica.names[index]] = checkpoint.assemble(entries.get(index, {}), own, zeros)
    return moments
