"""Loss scaling, in which all ranks skip the same steps.

torch's scaler looks through an optimizer's `param_groups`, unscales each `.grad`, and notes whether
any has overflowed. Left at that, a rank whose gradient is its own could skip a step that the others
take, and a simulation would have only its first rank unscaled. So the scaler is shown a single
stand-in for all the gradients, and unscaling that has the optimizer unscale, and ask all the ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from course_lib.optimizers.layouts.groups import Group
from course_lib.torch_internals import CHECK_AND_UNSCALE

Unscale = Callable[[float], bool]  # takes the scale, and returns whether any rank has overflowed


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, which also discards the gradients of a step that it skips.

    Every rank must call `unscale_` and `step` together. A simulation needs only one scaler, since
    `scale` takes a list of losses.
    """

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **keywords: Any) -> Any:
        result = super().step(optimizer, *args, **keywords)
        if self.is_enabled() and getattr(optimizer, "has_overflowed", False):
            optimizer.zero_grad()
        return result


def groups_for_a_scaler(unscale: Unscale, device: torch.device) -> list[Group]:
    parameter = torch.zeros(1, dtype=torch.float32, device=device)
    gradient = torch.zeros_like(parameter).as_subclass(_StandIn)
    gradient.unscale, parameter.grad = unscale, gradient
    return [{"params": [parameter]}]


class _StandIn(Tensor):
    unscale: Unscale

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != CHECK_AND_UNSCALE:
            return super().__torch_function__(func, types, args, kwargs)
        (stand_in,), found_inf, inverse_scale = args
        found_inf.fill_(stand_in.unscale(1 / inverse_scale.item()))
        return None
