"""Loss scaling for float16, in which all ranks skip the same steps."""

from typing import Any

import torch

from course_lib.optimizers.engine.engine import Engine


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with the same arguments and calls, for the optimizers here.

    torch's scaler looks for overflow in this rank's `.grad`. But a rank may hold only shards, or a
    gradient of its own, so one rank could skip a step that the others take. This one has the
    optimizer ask all the ranks. Every rank must therefore call `unscale_` and `step` together. A
    simulation needs only one scaler, since `scale` takes a list of losses.
    """

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._verdicts: dict[Engine, _Verdict] = {}

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divide the gradients by the scale, so that they can be clipped before the step."""
        if isinstance(optimizer, Engine) and self.is_enabled():
            if optimizer not in self._verdicts:
                self._verdicts[optimizer] = _Verdict(optimizer, optimizer.unscale(self.get_scale()))
            optimizer = self._verdicts[optimizer]
        super().unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **keywords: Any) -> Any:
        """Step, unless any rank's gradient has overflowed. Then discard the gradients."""
        if not (isinstance(optimizer, Engine) and self.is_enabled()):
            return super().step(optimizer, *args, **keywords)
        if optimizer not in self._verdicts:
            self.unscale_(optimizer)
        result = super().step(self._verdicts[optimizer], *args, **keywords)
        if self._verdicts[optimizer].overflowed:
            optimizer.zero_grad()
        return result

    def update(self, new_scale: Any = None) -> None:
        """Lower the scale if this step was skipped, or raise it after enough that were not."""
        super().update(new_scale)
        self._verdicts.clear()


class _Verdict(torch.optim.Optimizer):
    """Stands for one of our optimizers before torch's scaler, with one gradient: inf or zero."""

    def __init__(self, optimizer: Engine, overflowed: bool) -> None:
        flag = torch.zeros(
            1, dtype=torch.float32, device=optimizer.param_groups[0]["params"][0].device
        )
        flag.grad = torch.full_like(flag, torch.inf if overflowed else 0)
        super().__init__([flag], {})
        self.optimizer, self.overflowed = optimizer, overflowed

    def step(self, *args: Any, **keywords: Any) -> Any:
        return self.optimizer.step(*args, **keywords)
