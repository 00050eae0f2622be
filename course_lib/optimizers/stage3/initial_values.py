"""Give values to one rank's model on the meta device, and refuse if they cannot be the right ones.

A tensor there has a shape and no values, and what its constructor did to it is lost. A parent's
constructor often changes its children's weights, so no default could be trusted. The caller says
what to do, with `initialize=`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.optimizers.stage3.freed import FreedParameter, make_ordinary
from course_lib.torch_internals import PRIVATE_RESET, version_of


def reset_parameters(module: nn.Module) -> None:
    """An `initialize=` for a model whose constructors do only what `reset_parameters()` does."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, PRIVATE_RESET, None)
    if reset is not None:
        reset()


def on_meta(model: nn.Module) -> dict[Tensor, str]:
    everything = [*model.named_parameters(), *model.named_buffers()]
    return {tensor: name for name, tensor in everything if tensor.is_meta}


def check_can_initialize(model: nn.Module, initialize: Any) -> None:
    if initialize is None and (names := on_meta(model)):
        raise ValueError(
            f"{next(iter(names.values()))} is on the meta device, so what the constructors gave "
            "it is lost. Pass initialize=, a function that does again what a module's constructor "
            "did to the weights. It is called on every module, parents after their children. If "
            "that is only reset_parameters(), pass course_lib.zero.reset_parameters. For a Hugging "
            "Face model, pass its _init_weights."
        )


class InitialValues:
    """`names` has the tensors that were on the meta device, and `problems` those that are wrong."""

    def __init__(
        self, model: nn.Module, initialize: Callable[..., Any], device: torch.device
    ) -> None:
        self._initialize, self._device, self.names = initialize, device, on_meta(model)
        self.problems: dict[Tensor, str] = {}
        self._originals: dict[Tensor, Tensor] = {}  # the meta tensors that have been swapped out
        self._versions: dict[Tensor, int] = {}  # before anything was written
        self._given: dict[Tensor, Tensor] = {}  # values that the model came with
        holders = Counter[Tensor](
            p for module in model.modules() for p in module.parameters(recurse=False)
        )
        self._spreads = {p: math.nan for p in self.names if holders[p] > 1}  # of the tied ones
        self._conflicts: set[Tensor] = set()

    def initialize(self, module: nn.Module) -> None:
        inside = [*module.parameters(), *module.buffers()] if self.names else []
        if any(tensor in self.names for tensor in inside):
            for tensor in (tensor for tensor in inside if tensor.is_meta):
                self._make_real(tensor)
            self.protect(inside)
            self._initialize(module)
            self.restore(inside)
            self._compare_ties(module)

    def protect(self, tensors: Iterable[Tensor]) -> None:
        """Part of the model may have values already, which a parent's turn must not change."""
        whole = (t for t in tensors if t not in self.names and not isinstance(t, FreedParameter))
        self._given |= {tensor: tensor.detach().clone() for tensor in whole}

    def restore(self, tensors: Iterable[Tensor]) -> None:
        for tensor in (tensor for tensor in tensors if tensor in self._given):
            tensor.data = self._given.pop(tensor)

    def inspect(self, tensors: Iterable[Tensor]) -> None:
        """Note what is wrong with these, which are whole now. A parent may yet mend it."""
        for tensor in (tensor for tensor in tensors if tensor in self._versions):
            self.problems.pop(tensor, None)
            if problem := self._problem(tensor):
                self.problems[tensor] = f"{self.names[tensor]} was on the meta device, {problem}"

    def undo(self) -> None:
        """Put the model back on the meta device, so that the caller can try again."""
        self.restore(list(self._given))
        for tensor, original in self._originals.items():
            if isinstance(tensor, nn.Parameter):
                make_ordinary(tensor)
            torch.utils.swap_tensors(tensor, original)

    def _problem(self, tensor: Tensor) -> str | None:
        is_new = self._versions[tensor] == version_of(tensor)
        if tensor.isnan().any() if tensor.is_floating_point() else is_new:
            return "and nothing gave it values. Make initialize= write to it, in place."
        if tensor in self._conflicts:
            return (
                "and is tied to a module that initialize= gives quite different values. Only the "
                "constructor knew which to keep, so make initialize= leave the other module alone, "
                "or set the weight in their parent's turn."
            )
        if "lora_b" in self.names[tensor].lower() and tensor.any():
            return (
                "and initialize= has not left it at zero, where a LoRA adapter starts. Make it "
                "zero that weight, as PEFT's reset_lora_parameters does."
            )
        return None

    def _compare_ties(self, module: nn.Module) -> None:
        own = set(module.parameters(recurse=False))
        for p, before in self._spreads.items():
            if p.is_meta or isinstance(p, FreedParameter):
                continue
            now = self._spreads[p] = p.double().square().mean().sqrt().item()
            by_chance = 1.1 + 6 / math.sqrt(p.numel() or 1)
            if p in own and (now > by_chance * before or before > by_chance * now):
                self._conflicts.add(p)
            elif p not in own and now != before:
                self._conflicts.discard(p)

    def _make_real(self, tensor: Tensor) -> None:
        """Swapping keeps the object, so tied weights stay tied, and groups still list it."""
        blank = math.nan if tensor.is_floating_point() else 0
        real = torch.full_like(tensor, blank, device=self._device)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)
        self._originals[tensor], self._versions[tensor] = real, version_of(tensor)
