"""What an exercise is made of: cases, with their known mistakes and their budgets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Generator

Function = Callable[..., Any]  # a learner's answer

UNFIXED = "The bug is not fixed yet. This is its symptom."  # the hint of a bug hunt's own bug


@dataclass(frozen=True)
class Mistake:
    """A known way to go wrong, recognized by the result that it gives."""

    gives: Any
    hint: str
    planted: bool = False  # a bug hunt's own bug: the learner has not started yet


@dataclass(frozen=True)
class Budget:
    """What a right answer may send."""

    most: int  # bytes, from the busiest rank
    hint: str
    # Bytes from all ranks together. No method can do the job with fewer, so it must have peeked.
    least: int = 1
    only: Sequence[str] = ()  # the collectives allowed; by default, any
    calls: int | None = None  # the most collectives allowed


@dataclass(frozen=True)
class Case:
    """One call of the learner's function.

    `expected` is a number, a list by rank, or a dict that names the lists in a returned tuple.
    """

    description: str
    args: tuple[Any, ...]
    expected: Any
    mistakes: Sequence[Mistake] = ()
    budget: Budget | None = None
    sharded: Sequence[str] = ()  # results that may keep no more memory alive than their own size
    apart: bool = True  # no two ranks' results may share memory
    identical: str = ""  # if set, the bits must match too, and this is the hint
    # By an exception's type: a hint, or a function from the exception to a hint.
    crashes: Mapping[type, str | Callable[[Any], str]] = field(default_factory=dict)
    drive: Function | None = None  # drive(fn, *args), in place of fn(*args)
    # Whether entry r of each list of tensors is rank r's, which no other rank may read unsent.
    private: bool = True


Exercise = Callable[[Generator], Iterable[Case]]


def by_name(result: Any) -> dict[str, Any]:
    return result if isinstance(result, dict) else {"": result}
