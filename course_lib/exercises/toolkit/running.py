"""Call a learner's function on one case, and turn whatever goes wrong into feedback."""

import copy
import traceback
from collections.abc import Callable
from html import escape
from typing import Any, NamedTuple

from torch import Tensor

from course_lib.collectives import Trace
from course_lib.exercises.toolkit import own_work
from course_lib.exercises.toolkit.cases import Case, Stop
from course_lib.exercises.toolkit.own_work import without_the_library
from course_lib.experiments import compare
from course_lib.torch_internals import tree_map_only
from course_lib.views import Picture

__all__: list[str] = []

_OWN_FILES = (__file__, own_work.__file__)  # which are left out of a learner's traceback


class Run(NamedTuple):
    result: Any
    trace: Trace
    calls: list[tuple[Any, ...]]  # the arguments of each call in this process, not on real ranks


def run(fn: Callable[..., object], name: str, case: Case) -> Run:
    calls: list[tuple[Any, ...]] = []

    def watched(*args: Any) -> object:
        before = copy.deepcopy(args)
        calls.append(before)
        result = without_the_library(fn, args, name)
        # The 0 is there because comparing nothing fails, and a rank's only input may be empty.
        if not compare(marking_nan((0, *before)), marking_nan((0, *args))):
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
    return Run(result, trace, calls)


def _crashed(error: BaseException, case: Case) -> Stop:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if frame.filename not in _OWN_FILES]
    text = "".join(summary.format())
    evidence = Picture(f'<pre style="white-space:pre-wrap">{escape(text)}</pre>', text)
    hint = case.crashes.get(type(error), "")
    hint = hint(error) if callable(hint) else hint
    return Stop(f"It raised {type(error).__name__}. {hint}".strip(), evidence)


def marking_nan(result: Any) -> Any:
    """`compare` matches no NaN, but an input may have one, and a mistake may be known by one."""
    return tree_map_only(Tensor, lambda tensor: tensor.nan_to_num(nan=-1e30), result)
