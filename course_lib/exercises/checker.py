"""Grade a learner's function on a list of cases: first its values, and then what they cost."""

import copy
import dis
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from html import escape
from numbers import Real
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from course_lib.collectives import Trace
from course_lib.exercises.feedback import Feedback, Status
from course_lib.experiments import compare
from course_lib.memory import held_bytes
from course_lib.threads import one_thread
from course_lib.torch_internals import tree_map_only
from course_lib.views import Picture, grid, table, traffic
from course_lib.views.picture import stack

__all__: list[str] = []

_LESSON_SIZES = ("N", "ranks", "psi", "k")  # globals of the lessons, which suit only their example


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
    drive: Callable[..., Any] | None = None  # drive(fn, *args), in place of fn(*args)


Exercise = Callable[[torch.Generator], Iterable[Case]]


class Stop(Exception):
    """Grading ends at the first thing that is wrong."""

    def __init__(
        self, message: str, evidence: Picture | None = None, status: Status = "failed"
    ) -> None:
        self.message, self.evidence, self.status = message, evidence, status


@one_thread()
def grade(fn: Callable[..., object], name: str, exercise: Exercise, seed: int) -> Feedback:
    cases = list(exercise(torch.Generator().manual_seed(seed)))
    for case in cases:
        try:
            result, trace = _run(fn, case)
            if isinstance(case.expected, int):
                _check_number(result, case, partial(_fits_every_case, fn, cases))
            else:
                _check_tensors(result, case)
            _check_traffic(trace, case.budget)
            _check_memory(result, case)
        except Stop as stop:
            where = f" (Case: {case.description}.)" if stop.evidence else ""
            borrowed = _borrowed_sizes(fn) if stop.status == "failed" else ""
            return Feedback(name, stop.status, stop.message + where + borrowed, stop.evidence)
    cost = ", and within the budget" if any(case.budget for case in cases) else ""
    message = f"Right in all {len(cases)} cases{cost}."
    return Feedback(name, "passed", message, explanation=inspect.getdoc(exercise) or "")


def _run(fn: Callable[..., object], case: Case) -> tuple[Any, Trace]:
    def watched(*args: Any) -> object:
        before = copy.deepcopy(args)
        result = fn(*args)
        if not compare(_marking_nan(before), _marking_nan(args)):
            raise Stop(
                "It changed its inputs. Build new tensors, or clone an input before anything that "
                "works in place, as += and the collectives of `dist` do."
            )
        return result

    args = copy.deepcopy(case.args)
    try:
        with Trace() as trace:
            result = case.drive(watched, *args) if case.drive else watched(*args)
    except Stop:
        raise
    except NotImplementedError as error:
        if error.args:  # torch's, not the stub's
            raise _crashed(error, case) from None
        raise Stop("Write the function, and run this cell again.", None, "not attempted") from None
    except (Exception, SystemExit) as error:
        raise _crashed(error, case) from None
    if result is None:
        raise Stop("It returned None. Is the return statement missing?")
    if isinstance(case.expected, int) and isinstance(result, Tensor) and result.numel() == 1:
        result = result.item()
    if isinstance(case.expected, dict):
        if not isinstance(result, tuple | list) or len(result) != len(case.expected):
            raise Stop(f"It must return a tuple: {', '.join(case.expected)}.")
        result = dict(zip(case.expected, result, strict=True))
    return result, trace


def _crashed(error: BaseException, case: Case) -> Stop:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if frame.filename != __file__]
    text = "".join(summary.format())
    evidence = Picture(f'<pre style="white-space:pre-wrap">{escape(text)}</pre>', text)
    hint = case.crashes.get(type(error), "")
    hint = hint(error) if callable(hint) else hint
    return Stop(f"It raised {type(error).__name__}. {hint}".strip(), evidence)


def _borrowed_sizes(fn: Callable[..., object]) -> str:
    """A hint if `fn` reads one of the lesson's sizes, which is the easiest slip in a notebook."""

    def globals_read(code: CodeType) -> Iterator[str]:
        yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from globals_read(constant)

    code = getattr(fn, "__code__", None)
    names = [name for name in (globals_read(code) if code else ()) if name in _LESSON_SIZES]
    if not names:
        return ""
    return f" Your function reads the notebook's own `{names[0]}`. Work it out from the arguments."


def _check_number(result: Any, case: Case, fits_every_case: Callable[[int], bool]) -> None:
    if not isinstance(result, Real):
        raise Stop(f"It must return a number, not a {type(result).__name__}.")
    if result == case.expected:
        return
    mistake = _only_one(
        mistake
        for place, mistake in enumerate(case.mistakes)
        if result == mistake.gives and fits_every_case(place)
    )
    evidence = table(["", "result"], [["expected", f"{case.expected:,}"], ["yours", f"{result:,}"]])
    raise Stop(mistake.hint if mistake else "The number is wrong.", evidence)


def _fits_every_case(fn: Callable[..., object], cases: Sequence[Case], place: int) -> bool:
    """Whether the mistake at `place` explains all the wrong numbers. One may be a coincidence."""
    for case in cases:
        with suppress(Stop):  # a crash is another mistake, and says nothing about this one
            result = _run(fn, case)[0]
            if isinstance(result, Real) and result not in (
                case.expected,
                case.mistakes[place].gives,
            ):
                return False
    return True


def _only_one(mistakes: Iterable[Mistake]) -> Mistake | None:
    """If several mistakes give the learner's result, naming any one of them may mislead."""
    by_hint = {mistake.hint: mistake for mistake in mistakes}
    return by_hint.popitem()[1] if len(by_hint) == 1 else None


def _check_tensors(result: Any, case: Case) -> None:
    expected, actual = _by_name(case.expected), _by_name(result)
    for name, by_rank in actual.items():
        ranks = len(expected[name])
        is_list = isinstance(by_rank, list | tuple) and len(by_rank) == ranks
        if not is_list or not all(isinstance(tensor, Tensor) for tensor in by_rank):
            raise Stop(f"{name or 'The result'} must be a list of {ranks} tensors, one a rank.")
    evidence = stack(
        *(
            grid({f"expected {name}": expected[name], f"your {name or 'result'}": actual[name]})
            for name in expected
        )
    )
    report = compare(case.expected, result, levels=("rank",), sides=("the answer", "yours"))
    if not report:
        alike = (m for m in case.mistakes if compare(_marking_nan(m.gives), _marking_nan(result)))
        if mistake := _only_one(alike):
            raise Stop(mistake.hint, evidence, "not attempted" if mistake.planted else "failed")
        close = compare(case.expected, result, rtol=1e-3, atol=0)
        hint = "It is very close: is there an epsilon, or a lower precision? " if close else ""
        raise Stop(f"{hint}The values differ, first at {report.first_failure}", evidence)
    if case.identical and report.verdict != "identical":
        raise Stop(f"{case.identical} First at {report.first_inexact}")


def _check_traffic(trace: Trace, budget: Budget | None) -> None:
    if budget is None:
        return
    busiest = max(trace.bytes_by_rank, default=0)
    forbidden = [name for name in trace.operations if budget.only and name not in budget.only]
    if forbidden:
        problem = f"this exercise allows only {' and '.join(budget.only)}, not {forbidden[0]}."
    elif budget.calls is not None and len(trace.events) > budget.calls:
        problem = f"it took {len(trace.events)} collectives, and the budget is {budget.calls}."
    elif busiest > budget.most:
        problem = f"a rank sent {busiest:,} bytes, and the budget is {budget.most:,}. {budget.hint}"
    elif budget.most and not trace.events:
        problem = (
            "nothing was sent. A rank may read another rank's data only through a collective of "
            "`simulated`; the one-line versions in a lesson are not counted."
        )
    elif budget.most and trace.total_bytes < budget.least:
        problem = (
            f"the ranks sent {trace.total_bytes:,} bytes in all, which is too few to do the job. A "
            "rank may read another rank's data only through a collective."
        )
    else:
        return
    raise Stop(f"The values are right, but {problem}", traffic(trace) if trace.events else None)


def _check_memory(result: Any, case: Case) -> None:
    for name in case.sharded:
        for rank, shard in enumerate(_by_name(result)[name]):
            if held_bytes(shard) > shard.nbytes:
                raise Stop(
                    f"The values are right, but rank {rank}'s {name or 'shard'} has "
                    f"{shard.nbytes:,} bytes and keeps {held_bytes(shard):,} alive. A slice is a "
                    "view, which holds on to the whole tensor: .clone() it."
                )
    for by_rank in _by_name(result).values() if case.apart else ():
        if isinstance(by_rank, list | tuple) and held_bytes(*by_rank) < sum(
            map(held_bytes, by_rank)
        ):
            raise Stop(
                "The values are right, but ranks share one tensor, which real ranks cannot do. "
                "Each must compute its own result from its own entry of the list."
            )


def _marking_nan(result: Any) -> Any:
    """`compare` matches no NaN, but an input may have one, and a mistake may be known by one."""
    return tree_map_only(Tensor, lambda tensor: tensor.nan_to_num(nan=-1e30), result)


def _by_name(result: Any) -> dict[str, Any]:
    return result if isinstance(result, dict) else {"": result}
