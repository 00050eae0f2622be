"""Compare two results value by value, and find the first place where they part."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from course_lib.collectives.real_group import Algorithm, as_bytes, choose_algorithm
from course_lib.experiments.checking.report import Match, Report

# Room for sums taken in another order, and for that error to travel through some training steps.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compare(
    simulated: Any,
    real: Any,
    *,
    levels: Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    sides: tuple[str, str] = ("simulated", "real"),
) -> Report:
    """Compare tensors, or nested lists, tuples, dicts and dataclasses of them.

    Two numbers are within tolerance when |simulated − real| ≤ atol + rtol·|simulated|. By default
    both are the dtype's entry in `TOLERANCES`, and atol shrinks with a tensor whose values are all
    below 1: a fixed one would pass any two copies of Adam's tiny v. Integers must be equal.

    NaN, a missing entry, another shape or dtype, and having nothing to compare never match.

    Args:
        levels: names for the outer lists, such as ("step", "rank"), to use in the report.
        sides: names for the two arguments.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {tolerance}.")
    return _compare(_Walk(sides, rtol, atol), simulated, real, levels)


def _compare(walk: "_Walk", simulated: Any, real: Any, levels: Sequence[str]) -> Report:
    walk.visit(simulated, real, (), (levels,) if isinstance(levels, str) else tuple(levels))
    if walk.numbers == 0 and not walk.failures:
        walk.fail((), "there is nothing to compare")
    return Report(
        walk.tensors, walk.numbers, walk.failures, walk.largest, walk.failure, walk.inexact
    )


def check_twins(
    simulated: Any,
    real: Any,
    *,
    device: str | torch.device,
    collectives: Algorithm = "ordered",
    levels: Sequence[str] = (),
    tolerance: float | None = None,
) -> Match:
    """Raise AssertionError unless the twins match as closely as they should.

    That is in every bit for "ordered" collectives on the CPU, and otherwise within tolerance.
    `device` is where the real ranks computed. `tolerance` replaces the dtypes' own in `TOLERANCES`.
    """
    where = torch.device(device)
    ordered = choose_algorithm(collectives, where) == "ordered"
    report = _compare(_Walk(("simulated", "real"), None, None, tolerance), simulated, real, levels)
    report.check(identical=ordered and where.type == "cpu")
    return Match(report, ordered)


Path = tuple[str, ...]


class _Walk:
    """Visits both sides together, depth first, and keeps the tallies."""

    def __init__(
        self,
        sides: tuple[str, str],
        rtol: float | None,
        atol: float | None,
        tolerance: float | None = None,
    ) -> None:
        self.sides, self.rtol, self.atol, self.tolerance = sides, rtol, atol, tolerance
        self.tensors = self.numbers = self.failures = 0
        self.largest = 0.0
        self.failure: str | None = None
        self.inexact: str | None = None

    def visit(self, a: Any, b: Any, path: Path, levels: Path) -> None:
        a, b = _normalize(a), _normalize(b)
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            self.visit_tensors(a, b, path)
        elif isinstance(a, Mapping) and isinstance(b, Mapping):
            for key in [*a, *(key for key in b if key not in a)]:
                self.visit_entry(a, b, key, (*path, str(key)), levels)
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
            fields = getattr(a, "_fields", None) or getattr(b, "_fields", ())
            items = dict(enumerate(a)), dict(enumerate(b))
            for index in range(max(len(a), len(b))):
                name = f"{levels[0]} {index}" if levels else f"item {index}"
                name = fields[index] if index < len(fields) else name
                self.visit_entry(*items, index, (*path, name), levels[1:])
        elif type(a) is not type(b):
            self.fail(path, self.contrast(_kind(a), _kind(b)))
        elif not isinstance(a, str | bytes | torch.dtype | None):
            raise TypeError(f"compare() cannot look inside the {type(a).__name__} at {_at(path)}.")
        elif a != b:
            self.fail(path, self.contrast(repr(a), repr(b)))

    def visit_entry(self, a: Mapping, b: Mapping, key: Any, path: Path, levels: Path) -> None:
        if key in a and key in b:
            self.visit(a[key], b[key], path, levels)
        else:
            self.fail(path, f"it is missing from {self.sides[key in a]}")

    def visit_tensors(self, a: Tensor, b: Tensor, path: Path) -> None:
        self.tensors += 1
        self.numbers += a.numel()
        if a.shape != b.shape:
            return self.fail(path, self.contrast(*(f"shape {tuple(t.shape)}" for t in (a, b))))
        if a.dtype != b.dtype:
            return self.fail(path, self.contrast(str(a.dtype), str(b.dtype)))
        a, b = (t.detach().cpu().to_dense().resolve_conj().contiguous() for t in (a, b))
        if a.is_complex():
            a, b = torch.view_as_real(a), torch.view_as_real(b)
        if torch.equal(as_bytes(a), as_bytes(b)) and not a.isnan().any():
            return None

        gap = (a.double() - b.double()).abs().nan_to_num(nan=0.0, posinf=0.0)
        self.largest = max(self.largest, gap.max().item())
        wrong = ~self.close(a, b)
        if wrong.any():
            return self.fail(path, self.describe_first(a, b, wrong))
        if self.inexact is None:
            changed = (a != b) | (a.signbit() != b.signbit())
            self.inexact = f"{_at(path)}: {self.describe_first(a, b, changed)}."
        return None

    def close(self, a: Tensor, b: Tensor) -> Tensor:
        if not a.is_floating_point():
            return a == b
        default = TOLERANCES.get(a.dtype, 0.0) if self.tolerance is None else self.tolerance
        a, b = a.double(), b.double()
        scale = min(1.0, a.abs().nan_to_num(nan=0.0, posinf=0.0).max().item())
        rtol = default if self.rtol is None else self.rtol
        atol = default * scale if self.atol is None else self.atol
        return torch.isclose(b, a, rtol=rtol, atol=atol)

    def describe_first(self, a: Tensor, b: Tensor, where: Tensor) -> str:
        index = where.nonzero()[0].tolist()
        values = self.contrast(*(_shortest(t[tuple(index)]) for t in (a, b)))
        if not index:
            return values
        return f"at {index}, {values} ({int(where.sum()):,} of {a.numel():,} elements differ)"

    def contrast(self, a: str, b: str) -> str:
        return f"{self.sides[0]} has {a} but {self.sides[1]} has {b}"

    def fail(self, path: Path, reason: str) -> None:
        self.failures += 1
        self.failure = self.failure or f"{_at(path)}: {reason}."


def _normalize(value: Any) -> Any:
    """Numbers and arrays become tensors, and dataclasses become dicts."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        return torch.from_numpy(numpy.array(value))
    if isinstance(value, bool | int | float):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _shortest(element: Tensor) -> str:
    """The fewest digits that tell this number from its neighbours."""
    return str(element.numpy() if element.dtype == torch.float32 else element.item())


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _at(path: Path) -> str:
    return " › ".join(path) or "the top level"
