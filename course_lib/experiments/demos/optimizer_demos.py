"""The optimizers' demos: each trains a small workload with both of its twins."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from course_lib.collectives import Flavour
from course_lib.experiments.data.workloads import (
    Workload,
    char_transformer,
    digits_conv,
    digits_mlp,
)
from course_lib.experiments.training.loops import train_real, train_simulated
from course_lib.experiments.training.methods import METHODS
from course_lib.experiments.training.runs import Demo, Run

__all__: list[str] = []


def _demo(name: str, workload: Callable[..., Workload], keywords: dict[str, Any]) -> Demo:
    simulated, real = METHODS[name].twins
    # float64 keeps "within tolerance" a sharp test of the communication, on any hardware.
    load = partial(workload, dtype=torch.float64)

    def run_simulated(steps: Iterable[int], world_size: int) -> list[Run]:
        return train_simulated(load(), partial(simulated, **keywords), world_size, steps)

    def run_real(steps: Iterable[int], collectives: Flavour) -> Run:
        return train_real(load(), partial(real, collectives=collectives, **keywords), steps)

    return Demo(run_simulated, run_real, METHODS[name].tolerance)


_ADAM = {"optimizer_class": torch.optim.Adam, "lr": 1e-2}
_JOBS: dict[str, tuple[Callable[..., Workload], dict[str, Any]]] = {
    "data_parallel": (digits_conv, _ADAM),
    "zero": (partial(char_transformer, width=32, layers=1, batch_size=4), _ADAM),
    "shampoo": (digits_mlp, {"lr": 3e-3, "block_size": 32}),
    "local_sgd": (digits_mlp, _ADAM),
    "adacons": (digits_mlp, _ADAM),
}

DEMOS = {name: _demo(name, *job) for name, job in _JOBS.items()}
