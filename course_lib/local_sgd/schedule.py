"""How long each round is. These are pure functions, so a run can be planned without training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

Schedule = int | Callable[[int, float], int]  # a constant h, or (steps_done, lr) -> h


@dataclass(frozen=True)
class QuadraticRule:
    """h = max(⌊(alpha / lr)^power⌋, min_h), after `warmup_steps` in which h = `warmup_h`.

    No round goes past `total_steps`. With alpha = 0, h is always `warmup_h`.
    """

    alpha: float
    total_steps: int
    min_h: int = 1
    warmup_steps: int = 0
    warmup_h: int = 1
    power: float = 2

    def __post_init__(self) -> None:
        for name, least in (("total_steps", 1), ("min_h", 1), ("warmup_steps", 0), ("warmup_h", 1)):
            check_count(name, getattr(self, name), least)
        for name in ("alpha", "power"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(
                    f"{name} must be finite and at least 0, not {getattr(self, name)}."
                )

    def __call__(self, steps_done: int, lr: float) -> int:
        if not lr >= 0:
            raise ValueError(f"The learning rate must be at least 0, not {lr}.")
        left = self.total_steps - steps_done
        if steps_done < self.warmup_steps or self.alpha == 0:
            h = self.warmup_h
        else:
            try:
                h = max(math.floor((self.alpha / float(lr)) ** self.power), self.min_h)
            except (ZeroDivisionError, OverflowError):
                h = left
        return max(min(h, left), 1)


class Round(NamedTuple):
    """`h` steps, after `start` steps have been done. It syncs when `end` have been."""

    start: int
    h: int

    @property
    def end(self) -> int:
        return self.start + self.h


def plan_rounds(
    schedule: Schedule, lr: Callable[[int], float] | Sequence[float], total_steps: int | None = None
) -> list[Round]:
    """The rounds that `LocalSGD` would take, if `lr(t)` or `lr[t]` is the rate after t steps.

    The last is cut short at `total_steps`, as by `synchronize()`. By default that is the length of
    `lr`, or the rule's own.
    """
    if total_steps is None:
        total_steps = getattr(schedule, "total_steps", None) if callable(lr) else len(lr)
    if total_steps is None:
        raise ValueError("Give total_steps: neither this schedule nor this lr says where to stop.")
    check_schedule(schedule)
    rate, rounds, t = lr if callable(lr) else lr.__getitem__, [], 0
    while t < total_steps:
        h = min(length_of_round(schedule, t, rate(t)), total_steps - t)
        rounds.append(Round(t, h))
        t += h
    return rounds


def lr_curve(
    decay: str, peak: float, total_steps: int, warmup_steps: int = 0, floor: float = 0.0
) -> Callable[[int], float]:
    """The rate after t steps: a line from `floor` up to `peak`, and then a decay to `floor`.

    `decay` is "cosine", "linear", "constant", or "step", which halves five times at even intervals.
    """
    if decay not in _DECAYS:
        raise ValueError(f"decay must be one of {', '.join(_DECAYS)}, not {decay!r}.")
    check_count("warmup_steps", warmup_steps, 0)
    check_count("total_steps", total_steps, warmup_steps + 1)
    if not 0 <= floor <= peak:
        raise ValueError(f"floor must be from 0 up to peak, but they are {floor} and {peak}.")

    def lr(t: int) -> float:
        if t < warmup_steps:
            return floor + (peak - floor) * t / warmup_steps
        progress = min((t - warmup_steps) / (total_steps - warmup_steps), 1)
        return floor + (peak - floor) * _DECAYS[decay](progress)

    return lr


_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "step": lambda progress: 0.5 ** min(int(6 * progress), 5),
    "constant": lambda progress: 1.0,
}


def length_of_round(schedule: Schedule, steps_done: int, lr: float) -> int:
    h = schedule(steps_done, lr) if callable(schedule) else schedule
    if type(h) is not int or h < 1:  # the full check is slow, and a plan may have 100,000 rounds
        check_count(f"The schedule's h after {steps_done} steps", h, 1)
    return int(h)


def check_schedule(schedule: Schedule) -> None:
    if not callable(schedule):
        check_count("schedule, unless it is a function of (steps_done, lr),", schedule, 1)


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
