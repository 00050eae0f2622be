"""What both twins offer their caller, beyond what every optimizer does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from course_lib.adacons.alphas import Alphas
from course_lib.optimizers.engine.engine import Engine

_KEY = "smoothed_alphas"


class Aggregating(Engine):
    def aggregate(self) -> None:
        """Replace `.grad` by the aggregate, unless it is that already. Every rank must call it."""
        self._check_open()
        with torch.no_grad(), self._ranks.working():
            self._reducer.reduce()

    @property
    def stages(self) -> Alphas | None:
        """Every stage of the latest alphas. They are the same on all ranks."""
        return self._replicas[0].state.stages

    @property
    def alphas(self) -> Tensor | None:
        """The latest alphas, by rank, in float64 on the CPU."""
        return self.stages.normalized if self.stages else None

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """A copy of the whole state, on the CPU.

        The first group has a copy of the smoothed alphas, because `torch.distributed.checkpoint`
        keeps only "state" and "param_groups".
        """
        saved = super().state_dict(all_ranks)
        if saved[_KEY] is not None:
            saved["param_groups"][0][_KEY] = saved[_KEY].tolist()
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a whole state. If that raises, nothing has changed."""
        groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        if groups and _KEY in groups[0]:
            first = dict(groups[0])
            smoothed = torch.tensor(first.pop(_KEY), dtype=torch.float64, device="cpu")
            state_dict = {_KEY: smoothed, **state_dict, "param_groups": [first, *groups[1:]]}
        super().load_state_dict(state_dict)
