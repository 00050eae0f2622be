"""What an exercise is made of: cases, with their known mistakes and their budgets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Generator, Tensor

from course_lib.collectives import pad

__all__: list[str] = []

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


def inputs(
    generator: Generator, *sizes: tuple[int, int]
) -> Iterator[tuple[str, int, list[Tensor]]]:
    """A list by rank for each (ranks, length). The first is integers, for legible feedback."""
    for place, (n, length) in enumerate(sizes):
        values = torch.randn(n, length, generator=generator)
        # Two ranks with the same numbers would hide which of them a result came from.
        while place == 0 and (values.frac().any() or len(values.unique(dim=0)) < n):
            values = torch.randint(1, 10, (n, length), generator=generator).float()
        yield f"{n} ranks, {length} elements on each", n, [row.clone() for row in values]


def shards_of(whole: Tensor, n: int) -> list[Tensor]:
    return [row.clone() for row in pad(whole.flatten(), n).view(n, -1)]
