"""Mark one notebook: run it in one kernel, and check the functions that it defined in another.

The second kernel has the installed checkers, whatever the notebook did to its own `check`. That
guards against accidents. It is no sandbox, so what either kernel says is only ever taken as text.
"""

import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from course_lib.grading.entries import Entry
from course_lib.grading.files import copy_helpers
from course_lib.grading.kernel import GRACE_SECONDS, START_SECONDS, Kernel, Outcome
from course_lib.grading.notebooks import names_in
from course_lib.grading.results import CHECKED, OLDER, Mark

_CELL_SHARE, _CHECK_SHARE = 1 / 3, 1 / 5  # of the limit, so that one endless loop leaves time over
_TROUBLE = {"timed out": "ran out of time", "crashed": "ended its Python process"}
_EXPORT = """
import cloudpickle as _pickle, pathlib as _pathlib
_pathlib.Path({file!r}).write_bytes(_pickle.dumps({name}))
"""
_CHECK = """
import json, pathlib, pickle
from course_lib.exercises import check
file = pathlib.Path({file!r})
feedback = check(pickle.loads(file.read_bytes()), {name!r}, seed={seed})
verdict = feedback.status, feedback.message, feedback.evidence.text if feedback.evidence else ""
file.with_suffix(".json").write_text(json.dumps(verdict))
"""


def mark(
    sources: Sequence[str], beside: Sequence[Entry], names: Sequence[str], limit: float, seed: int
) -> dict[str, Mark]:
    """Run a notebook's code cells in a scratch folder, and mark the exercises with these names."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (work := scratch / "work").mkdir()
        copy_helpers(beside, work)
        files = {name: scratch / f"{name}.pickle" for name in names}

        with closing(Kernel(work)) as kernel:
            deadline = time.monotonic() + limit
            cells = [
                (source, kernel.run(source, min(deadline - time.monotonic(), limit * _CELL_SHARE)))
                for source in sources
            ]
            exports = {
                name: kernel.run(_EXPORT.format(file=str(file), name=name), GRACE_SECONDS)
                for name, file in files.items()
            }

        marks, checker = {}, None
        for name, file in files.items():
            if not file.exists():
                marks[name] = _why_missing(name, cells, exports[name])
                continue
            if checker is None or not checker.usable:
                checker = stack.enter_context(closing(Kernel(scratch)))
                start = f"import sys, course_lib.exercises; sys.path.append({str(work)!r})"
                if (outcome := checker.run(start, START_SECONDS)).status != "ok":
                    raise OSError(f"The checkers would not load: {outcome.error or outcome.status}")
            code = _CHECK.format(file=str(file), name=name, seed=seed)
            outcome = checker.run(code, limit * _CHECK_SHARE)
            marks[name] = _read_verdict(file.with_suffix(".json"), outcome, limit * _CHECK_SHARE)
        return marks


def _why_missing(name: str, cells: Sequence[tuple[str, Outcome]], export: Outcome) -> Mark:
    own = [outcome for source, outcome in cells if name in names_in(source)]
    if not own:
        reason = "This copy of the lesson is older than the exercise, or its cell was deleted."
        return Mark(OLDER, reason)
    if export.status == "error" and not export.error.startswith("NameError"):
        return Mark("not defined", "It uses something that cannot be pickled.", export.error)
    if own[-1].status == "error" and export.status == "error":
        return Mark("not defined", f"Its cell raised {own[-1].error}")
    for source, outcome in cells:
        if outcome.status in _TROUBLE:
            reason = f"A cell {_TROUBLE[outcome.status]}, so the function could not be checked."
            return Mark(outcome.status, reason, source)
    return Mark("not defined", f"After the last cell, there is no function called {name}.")


def _read_verdict(file: Path, outcome: Outcome, seconds: float) -> Mark:
    if outcome.status in _TROUBLE:
        within = f", which is {seconds:.3g} seconds" if outcome.status == "timed out" else ""
        return Mark(outcome.status, f"Its check {_TROUBLE[outcome.status]}{within}.")
    if outcome.status == "error":
        return Mark("failed", f"It could not be checked: {outcome.error}")
    try:
        status, reason, evidence = map(str, json.loads(file.read_bytes()))
    except (OSError, RecursionError, TypeError, ValueError):
        status = ""
    if status not in CHECKED:
        return Mark("failed", "It interfered with its check, which gave no verdict.")
    return Mark(status, reason, evidence, int(status == "passed"))
