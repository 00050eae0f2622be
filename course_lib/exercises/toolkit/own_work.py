"""An answer must be the learner's own work, and not a call of the library's version of it.

So an answer may call the library's plumbing, and nothing else in it: no algorithm, formula or
optimizer. The two tables make the exceptions that an exercise's statement asks for.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.profiling import profiled

# Each entry is a package, a module, a class or a function, by its path within course_lib.
PLUMBING = (
    *("collectives.simulated", "collectives.real", "collectives.real_group"),
    *("collectives.simulated_group", "collectives.nodes", "collectives.trace"),
    *("collectives.chunks", "collectives.flat", "zero.update"),  # pad, shard_of, adam_update, …
    *("cluster", "exercises", "memory", "threads", "torch_internals"),
    # A learner may look at what their function does.
    *("experiments.checking", "views.toolkit.charts"),
    *("views.toolkit.grids", "views.toolkit.picture"),
)
# By exercise: what it may call besides the plumbing.
ALLOWED: dict[str, tuple[str, ...]] = {
    "share_roots": ("shampoo.update.inverse_root",),
}
# By exercise: the plumbing that it is about, and so may not call.
FORBIDDEN: dict[str, tuple[str, ...]] = {
    "ordered_reduce_scatter": ("collectives.chunks.add_in_rank_order",),
    "tree_broadcast": ("collectives.real",),
}


def without_the_library(fn: Callable[..., object], args: Sequence[Any], exercise: str) -> object:
    """Call `fn`, and stop the grading if it had the library do its work."""
    allowed, forbidden = PLUMBING + ALLOWED.get(exercise, ()), FORBIDDEN.get(exercise, ())
    here, used = sys._getframe(), []

    def hook(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _in_library(frame) and (path := _path_of(frame)):
            is_refused = _is_under(path, forbidden) or not _is_under(path, allowed)
            if is_refused and not _library_is_between(frame, here):
                used.append(path)

    with profiled(hook):
        result = fn(*args)
    if used:  # only now, because a real rank that stopped halfway would leave the others waiting
        module, _, name = used[0].rpartition(".")
        raise Fault(
            f"It calls the library's `{name}`, from course_lib.{module}. This exercise asks you to "
            "write that part yourself. Small helpers, such as `pad` and `shard_of`, are allowed."
        )
    return result


def _in_library(frame: FrameType, part: str = "course_lib.") -> bool:
    return str(frame.f_globals.get("__name__")).startswith(part)


def _path_of(frame: FrameType) -> str | None:
    """The public function that is running, or the class that is being built.

    Other methods do not count, since an exercise may hand the learner an object to use.
    """
    code, module = frame.f_code, frame.f_globals["__name__"].removeprefix("course_lib.")
    if code.co_name == "__init__":
        return f"{module}.{type(frame.f_locals.get('self')).__name__}"
    is_public = code.co_qualname.isidentifier() and not code.co_name.startswith("_")
    return f"{module}.{code.co_name}" if is_public else None


def _is_under(path: str, entries: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{entry}.") for entry in entries)


def _library_is_between(frame: FrameType, start: FrameType) -> bool:
    """What the library calls for its own purposes is not the learner's doing."""
    caller = frame.f_back
    while caller is not None and caller is not start:
        # A cluster wraps the real collectives to watch them, and only passes the call on.
        if _in_library(caller) and not _in_library(caller, "course_lib.cluster.watch."):
            return True
        caller = caller.f_back
    return False
