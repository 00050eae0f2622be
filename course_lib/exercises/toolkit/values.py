"""Compare a result with the right one, and name the mistake that explains a wrong one."""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from torch import Tensor

from course_lib.exercises.toolkit.cases import Case, Mistake, by_name
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.running import marking_nan
from course_lib.experiments import compare
from course_lib.views import grid, table
from course_lib.views.toolkit.picture import stack


def check_number(result: Any, case: Case, fits_every_case: Callable[[int], bool]) -> None:
    if not isinstance(result, Real):
        raise Fault(f"It must return a number, not a {type(result).__name__}.")
    if result == case.expected:
        return
    mistake = only_one(
        mistake
        for place, mistake in enumerate(case.mistakes)
        if result == mistake.gives and fits_every_case(place)
    )
    evidence = table(["", "result"], [["expected", f"{case.expected:,}"], ["yours", f"{result:,}"]])
    raise Fault(mistake.hint if mistake else "The number is wrong.", evidence)


def check_tensors(result: Any, case: Case) -> None:
    expected, actual = by_name(case.expected), by_name(result)
    for name, by_rank in actual.items():
        ranks = len(expected[name])
        is_list = isinstance(by_rank, list | tuple) and len(by_rank) == ranks
        if not is_list or not all(isinstance(tensor, Tensor) for tensor in by_rank):
            raise Fault(f"{name or 'The result'} must be a list of {ranks} tensors, one a rank.")
    evidence = stack(
        *(
            grid({f"expected {name}": expected[name], f"your {name or 'result'}": actual[name]})
            for name in expected
        )
    )
    report = compare(case.expected, result, levels=("rank",), sides=("the answer", "yours"))
    if not report:
        alike = (m for m in case.mistakes if compare(marking_nan(m.gives), marking_nan(result)))
        if mistake := only_one(alike):
            raise Fault(mistake.hint, evidence, "not attempted" if mistake.planted else "failed")
        close = compare(case.expected, result, rtol=1e-3, atol=0)
        hint = "It is very close: is there an epsilon, or a lower precision? " if close else ""
        raise Fault(f"{hint}The values differ, first at {report.first_failure}", evidence)
    if case.identical and report.verdict != "identical":
        raise Fault(f"{case.identical} First at {report.first_inexact}")


def only_one(mistakes: Iterable[Mistake]) -> Mistake | None:
    """If several mistakes give the learner's result, naming any one of them may mislead."""
    by_hint = {mistake.hint: mistake for mistake in mistakes}
    return by_hint.popitem()[1] if len(by_hint) == 1 else None
