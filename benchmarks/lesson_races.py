"""The races that the lessons run live, with tuned learning rates and five seeds.

A lesson draws these as bands behind its own run, so its settings must be the ones here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.optim import SGD, AdamW

from benchmarks import shipping
from benchmarks.measure import print_table
from benchmarks.sweeps import SEEDS, spread, tune
from course_lib.adacons import AdaCons, MeanOfNormalized
from course_lib.compression import PowerSGD, Quantize, TopK
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.experiments import (
    METHODS,
    WARM_UP,
    Race,
    char_transformer,
    digits_mlp,
    mislabelled,
    skewed,
)
from course_lib.local_sgd import LocalSGD, QuadraticRule
from course_lib.muon import Muon
from course_lib.optimizers import RealOptimizer
from course_lib.shampoo import Shampoo
from course_lib.soap import Soap

Racer = Callable[..., Any]  # from a model and `lr=` to an optimizer


@dataclass(frozen=True)
class Sweep:
    race: Callable[[int, dict[str, Any]], Race]  # from a seed and the racers
    racers: dict[str, tuple[Racer, float]]  # each with the rate at which its tuning starts


def quadratic(ratio: float, steps: int, min_h: int, warm_up: int = 0) -> Racer:
    """alpha is `ratio` times the peak rate, so that the rounds do not depend on the tuning."""

    def racer(model: Any, lr: float) -> LocalSGD:
        rule = QuadraticRule(ratio * lr, steps, min_h, warm_up, warmup_h=min_h)
        return LocalSGD(model, AdamW, rule, lr=lr)

    return racer


def at_its_rate(method: Any, steps: int) -> Racer:
    return lambda model, lr: method.at(lr).real(steps)(model, lr=lr)


DATA_PARALLEL = partial(DataParallelOptimizer, optimizer_class=AdamW)
LOCAL = partial(LocalSGD, optimizer_class=AdamW)
OUTER = partial(SGD, lr=0.7, momentum=0.5, nesterov=True)
SHAMPOO = partial(Shampoo, block_size=64, precondition_frequency=10, weight_decay=0.01)
CLIPPED: dict[str, Any] = {"warmup_steps": 10, "clip": 1.0}


def on_the_transformer(seed: int, racers: dict[str, Any]) -> Race:
    return Race(char_transformer(batch_size=24, seed=seed), racers, 2, 150, turns=30, **CLIPPED)


def capstone(seed: int, racers: dict[str, Any]) -> Race:
    workload = char_transformer(48, 2, seed=seed)
    return Race(workload, racers, 4, 120, decay="cosine", warmup_steps=WARM_UP)


SWEEPS = {
    "Shampoo": Sweep(
        on_the_transformer,
        {"AdamW": (DATA_PARALLEL, 0.01), "Shampoo": (SHAMPOO, 0.02)},
    ),
    "matrix optimizers": Sweep(
        on_the_transformer,
        {
            "AdamW": (DATA_PARALLEL, 0.01),
            "Shampoo": (SHAMPOO, 0.02),
            "Muon": (partial(Muon, weight_decay=0.01), 0.04),
            "SOAP": (partial(Soap, block_size=64, betas=(0.9, 0.95)), 0.02),
        },
    ),
    "local SGD": Sweep(
        lambda seed, racers: Race(
            char_transformer(32, 1, seed=seed), racers, 4, 480, decay="cosine", turns=15, **CLIPPED
        ),
        {
            "data parallel": (DATA_PARALLEL, 0.01),
            "h = 16": (partial(LOCAL, schedule=16), 0.01),
            "quadratic rule": (quadratic(2.5, 480, 8, warm_up=10), 0.01),
            "DiLoCo": (partial(LOCAL, schedule=16, outer=OUTER), 0.01),
        },
    ),
    "skewed data": Sweep(
        lambda seed, racers: Race(
            skewed(digits_mlp(batch_size=16, seed=seed)), racers, 4, 192, decay="cosine", turns=12
        ),
        {
            "data parallel": (DATA_PARALLEL, 0.04),
            "h = 8": (partial(LOCAL, schedule=8), 0.02),
            "quadratic rule": (quadratic(2, 192, 4), 0.04),
            "DiLoCo": (partial(LOCAL, schedule=8, outer=OUTER), 0.02),
        },
    ),
    "compression": Sweep(
        lambda seed, racers: Race(
            char_transformer(48, 1, batch_size=16, seed=seed), racers, 2, 160, turns=16, **CLIPPED
        ),
        {
            "float32": (DATA_PARALLEL, 0.02),
            "4 bits": (partial(DATA_PARALLEL, compress=Quantize(4)), 0.02),
            "PowerSGD": (partial(DATA_PARALLEL, compress=PowerSGD(4)), 0.01),
            "top-k": (partial(DATA_PARALLEL, compress=TopK(0.05)), 0.01),
        },
    ),
    "a bad rank": Sweep(
        lambda seed, racers: Race(
            mislabelled(digits_mlp(batch_size=32, seed=seed)), racers, 4, 100
        ),
        {
            "mean": (partial(DataParallelOptimizer, optimizer_class=SGD, momentum=0.9), 0.2),
            "normalized": (
                partial(RealOptimizer, rule=SGD, exchange=MeanOfNormalized(), momentum=0.9),
                0.4,
            ),
            "AdaCons": (partial(AdaCons, optimizer_class=SGD, unsort="inverse", momentum=0.9), 0.4),
        },
    ),
    "capstone": Sweep(
        capstone,
        {m.label: (at_its_rate(m, 120), m.peak) for name, m in METHODS.items() if name != "zero"},
    ),
    "capstone, clipped": Sweep(
        lambda seed, racers: replace(capstone(seed, racers), clip=1.0),
        {"data parallel": (DATA_PARALLEL, 0.01)},
    ),
}


def run(sweep: Sweep, name: str, lr: float, seed: int) -> Race:
    return sweep.race(seed, {name: partial(sweep.racers[name][0], lr=lr)}).run()


def final_loss(sweep: Sweep, name: str, lr: float, seed: int) -> float:
    return run(sweep, name, lr, seed).curves[name][-1].loss


def main() -> bool:
    rows, table = [], []
    for title, sweep in SWEEPS.items():
        for name, (_, lr) in sweep.racers.items():
            if title != "capstone":  # `capstone_race` has tuned those
                lr = tune(partial(final_loss, sweep, name), lr)
            races = [run(sweep, name, lr, seed) for seed in SEEDS]
            losses = [[point.loss for point in race.curves[name]] for race in races]
            steps = [point.step for point in races[0].curves[name]]
            row = {"race": title, "method": name, "lr": lr, "ranks": races[0].world_size}
            rows.append(row | {"steps": steps, "losses": losses})
            table.append([title, name, lr, spread([curve[-1] for curve in losses])])
    print_table(["race", "method", "peak lr", "final held-out loss"], table)
    shipping.save("lesson_races", rows)
    return True
