"""Cut up a model when a stage 3 optimizer is built, and give values to one on the meta device.

A tensor on the meta device has a shape and no values, so a model of any size can be built there.
Its units are then made real one at a time, initialized, and cut up, so no rank holds it whole.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.stage3.freed import make_ordinary
from course_lib.optimizers.stage3.layout import ByUnit
from course_lib.optimizers.stage3.shards import Shards
from course_lib.torch_internals import PRIVATE_RESET, version_of


@torch.no_grad()
def cut_up(ranks: Ranks) -> None:
    """Leave each rank with its slices of rank 0's weights."""
    builders = [_Builder(replica) for replica in ranks.replicas]
    devices = [own.shards.device for own in builders[:1] if own.shards.device.type == "cuda"]
    try:
        for steps in zip(*(builder.steps() for builder in builders), strict=True):
            # Real ranks each have their own generator, so simulated ones draw the same numbers.
            for builder, (module, _) in reversed(list(zip(builders, steps, strict=True))):
                with nullcontext() if builder is builders[0] else torch.random.fork_rng(devices):
                    builder.initialize(module)
            if (unit := steps[0][1]) is not None:
                for builder in builders:
                    builder.check(builder.shards.units[unit].params)
                ranks.copy_from_rank_0([own.shards.units[unit].params for own in builders])
                for builder in builders:
                    builder.shards.free(unit)
        for builder in builders:
            builder.check(list(builder.unchecked))
    except BaseException:
        for builder in builders:
            builder.undo()
        raise


class _Builder:
    def __init__(self, replica: Replica) -> None:
        assert isinstance(replica.shards, Shards) and isinstance(replica.layout, ByUnit)
        self.model, self.shards = replica.model, replica.shards
        self.reset: Callable[[nn.Module], Any] = replica.layout.initialize or _reset
        everything = [*self.model.named_parameters(), *self.model.named_buffers()]
        self.names = {tensor: name for name, tensor in everything if tensor.is_meta}
        self.originals: dict[Tensor, Tensor] = {}  # the meta tensors that have been swapped out
        self.unchecked: dict[Tensor, int] = {}  # with how often each had been written to

    def steps(self) -> Iterator[tuple[nn.Module, int | None]]:
        """Each module, children first, with its number if it is a unit."""
        numbers = {unit.module: n for n, unit in enumerate(self.shards.units)}
        for module in dict.fromkeys(_children_first(self.model)):
            yield module, numbers.get(module)

    def initialize(self, module: nn.Module) -> None:
        if not self.names:
            return
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        for tensor in (tensor for tensor in own if tensor.is_meta):
            self._make_real(tensor)
        if any(tensor in self.names for tensor in own):
            self.reset(module)

    def check(self, tensors: list[Tensor]) -> None:
        """A tensor that nothing has initialized is still NaN, or has never been written to."""
        for tensor in (tensor for tensor in tensors if tensor in self.unchecked):
            is_new = self.unchecked.pop(tensor) == version_of(tensor)
            if tensor.isnan().any() if tensor.is_floating_point() else is_new:
                raise ValueError(
                    f"{self.names[tensor]} was on the meta device, and nothing gave it values. "
                    "Give its module a reset_parameters() that writes to it in place, or pass "
                    "initialize=, a function that does so for any module."
                )

    def undo(self) -> None:
        """Put the model back on the meta device, so that the caller can try again."""
        for tensor, original in self.originals.items():
            if isinstance(tensor, nn.Parameter):
                make_ordinary(tensor)
            torch.utils.swap_tensors(tensor, original)

    def _make_real(self, tensor: Tensor) -> None:
        """Swapping keeps the object, so tied weights stay tied, and groups still list it."""
        blank = math.nan if tensor.is_floating_point() else 0
        real = torch.full_like(tensor, blank, device=self.shards.device)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)
        self.originals[tensor], self.unchecked[tensor] = real, version_of(tensor)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    """The order in which constructors end, and so in which they draw their random numbers."""
    for child in module.children():
        yield from _children_first(child)
    yield module


def _reset(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None) or getattr(module, PRIVATE_RESET, None)
    if reset is not None:
        reset()
