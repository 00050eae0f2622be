"""SOAP's rule. Its blocks, their owners and its checkpoints are Shampoo's."""

from torch import Tensor

from course_lib.shampoo.block_rule import BlockRule
from course_lib.shampoo.layout import Stack, StackState
from course_lib.soap import stacked
from course_lib.soap.update import Settings


class SoapRule(BlockRule):
    algorithm = "SOAP"
    settings_class = Settings

    def shapes_of_state(self, stack: Stack) -> dict[str, tuple[int, ...]]:
        return stacked.shapes_of_state(stack.first.height, stack.first.width, self._rotates(stack))

    def step_stack(
        self, stack: Stack, W: Tensor, G: Tensor, state: StackState, t: int, settings: Settings
    ) -> None:
        if state:
            stacked.update_stack(W, G, state, t - 1, settings)
        else:  # the first gradient only sets the bases
            state |= stacked.start_stack(G, settings, self._rotates(stack))

    def _rotates(self, stack: Stack) -> bool:
        return self.replica.params[stack.parameter].dim() > 1
