"""The base of a method's hyperparameters, which its plain twins and its optimizers share."""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass, fields
from typing import Any, Self

Rules = dict[str, tuple[bool, str]]  # for a setting: whether it is valid, and what it must be


@dataclass(frozen=True)
class AdamSettings:
    """Adam's settings, which every matrix optimizer has too. A bad value is refused by name."""

    lr: float
    betas: tuple[float, float]
    eps: float

    def __post_init__(self) -> None:
        for name, (holds, rule) in self._rules().items():
            if not holds:
                raise ValueError(f"{name} must be {rule}, not {getattr(self, name)!r}.")

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> Self:
        """From a parameter group."""
        return cls(**cls.take_from(dict(group)))

    @classmethod
    def take_from(cls, keywords: dict[str, Any], *others: str) -> dict[str, Any]:
        """Remove these settings, and any `others`, from `keywords`, and return them."""
        return {name: keywords.pop(name) for name in (*(f.name for f in fields(cls)), *others)}

    def _rules(self) -> Rules:
        is_pair = isinstance(self.betas, Sized) and len(self.betas) == 2
        are_betas = is_pair and all(0 <= beta < 1 for beta in self.betas)
        return {
            "lr": not_negative(self.lr),
            "betas": (are_betas, "two numbers in [0, 1)"),
            "eps": (self.eps > 0, "above 0"),
        }


def not_negative(value: float) -> tuple[bool, str]:
    return 0 <= value < math.inf, "at least 0, and finite"


def a_count(value: Any) -> tuple[bool, str]:
    return isinstance(value, int) and value >= 1, "a whole number from 1 up"
