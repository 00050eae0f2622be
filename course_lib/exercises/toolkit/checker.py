"""Grade a learner's function on a list of cases: its values, their cost, and what it read."""

import dis
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from types import CodeType

import torch

from course_lib.exercises.toolkit.cases import Case, Exercise
from course_lib.exercises.toolkit.costs import check_memory, check_traffic
from course_lib.exercises.toolkit.feedback import Fault, Feedback
from course_lib.exercises.toolkit.peeking import check_reads
from course_lib.exercises.toolkit.running import run
from course_lib.exercises.toolkit.values import check_number, check_tensors
from course_lib.threads import one_thread

_LESSON_SIZES = ("N", "ranks", "psi", "k")  # globals of the lessons, which suit only their example


@one_thread()
def grade(fn: Callable[..., object], name: str, exercise: Exercise, seed: int) -> Feedback:
    cases, runs = list(exercise(torch.Generator().manual_seed(seed))), []
    try:
        for case in cases:
            result, trace, calls = run(fn, name, case)
            if isinstance(case.expected, int):
                check_number(result, case, partial(_fits_every_case, fn, name, cases))
            else:
                check_tensors(result, case)
            check_traffic(trace, case.budget)
            check_memory(result, case)
            runs.append((case, calls))
        for case, calls in runs:  # this comes last, because it runs the function many more times
            check_reads(fn, case, calls)
    except Fault as fault:
        where = f" (Case: {case.description}.)" if fault.evidence else ""
        borrowed = _borrowed_sizes(fn) if fault.status == "failed" else ""
        return Feedback(name, fault.status, fault.message + where + borrowed, fault.evidence)
    cost = ", and within the budget" if any(case.budget for case in cases) else ""
    message = f"Right in all {len(cases)} cases{cost}."
    return Feedback(name, "passed", message, explanation=inspect.getdoc(exercise) or "")


def _fits_every_case(
    fn: Callable[..., object], name: str, cases: Sequence[Case], place: int
) -> bool:
    """Whether the mistake at `place` explains all the wrong numbers. One may be a coincidence."""
    for case in cases:
        with suppress(Fault):  # a crash is another mistake, and says nothing about this one
            result = run(fn, name, case).result
            if isinstance(result, Real) and result not in (
                case.expected,
                case.mistakes[place].gives,
            ):
                return False
    return True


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
