"""Read a rank's stack: which lines are the learner's, and whether torch is waiting in C++."""

import linecache
import os
import site
import sysconfig
import threading
from collections.abc import Container, Iterable, Mapping
from concurrent.futures import thread as pool
from itertools import takewhile
from types import FrameType

import torch

from course_lib import torch_internals

Place = tuple[str, int, str]  # file, line and function
Site = tuple[str, ...]  # places as text, innermost first

_DEPTH = 2  # the learner's line, and the one that called it
_CLUSTER = os.path.dirname(os.path.dirname(__file__))
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (
    "<frozen ",
    _TORCH,
    os.path.dirname(_CLUSTER) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages() + os.sep,
)
_library_files: set[str] = set()  # those met so far
_RANK = os.path.join(_CLUSTER, "processes", "rank.py")
_OPERATORS = torch_internals.OPERATOR_FILES
_POOL_WORKER = pool._worker.__code__
# A thread whose innermost frame is in one of these, and that uses no processor, waits for a rank.
_C10D, _FUNCTIONAL = torch_internals.C10D_FILE, torch_internals.FUNCTIONAL_FILE
_WAITS_IN_CPP = {
    torch_internals.BACKWARD_FILE: "backward",
    **dict.fromkeys(torch_internals.DDP_FILES, "DistributedDataParallel"),
}


def learners_places(frame: FrameType | None) -> tuple[Place, ...]:
    """This runs on every call, so it reads no source."""
    places: tuple[Place, ...] = ()
    while frame is not None:
        file = frame.f_code.co_filename
        if file not in _library_files:
            if _is_learners(file):
                places += ((file, frame.f_lineno, frame.f_code.co_name),)
            if len(places) == _DEPTH or file == _RANK:  # the rest is the rank's own loop
                break
        frame = frame.f_back
    return places


def site_of_traceback(places: Iterable[Place]) -> Site:
    """The same for a traceback's places, which come outermost first."""
    return describe([place for place in places if _is_learners(place[0])][::-1][:_DEPTH])


def describe(places: Iterable[Place]) -> Site:
    """Such as "line 4, in train: loss.backward()". A cell's file has a name that means nothing."""
    site = []
    for file, line, function in places:
        where = [f"line {line}"] + [f"in {function}"] * (function != "<module>")
        if os.path.isfile(file):
            where.insert(0, os.path.basename(file))
        source = linecache.getline(file, line or 0).strip()[:160]
        site.append(", ".join(where) + (f": {source}" if source else ""))
    return tuple(site)


def inside_torch(frame: FrameType) -> str:
    """What a thread is inside, if that can wait for other ranks without our seeing the wait."""
    codes = [caller.f_code for caller in (frame, *_callers(frame))]
    operated = (code.co_filename for code in codes if not code.co_filename.startswith(_OPERATORS))
    if next(operated, "") == _FUNCTIONAL:
        return "a functional collective"
    if codes[0].co_filename != _C10D:
        return _WAITS_IN_CPP.get(codes[0].co_filename, "")
    # Name the function that the learner called, and not its helper.
    in_torch = takewhile(lambda code: code.co_filename.startswith((_TORCH, _CLUSTER)), codes)
    return [code.co_name for code in in_torch if code.co_filename == _C10D][-1]


def idle_threads(frames: Mapping[int, FrameType], callers: Container[int]) -> set[int]:
    """Threads that no rank can be waiting for. `callers` are those that have communicated."""
    idle = set()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is None or type(thread).__name__ == "_DummyThread":  # one that C++ started
            continue
        # Such as a progress bar's, or a pool's with no task.
        in_background = thread.daemon and thread.ident not in callers and not learners_places(frame)
        if in_background or frame.f_code is _POOL_WORKER:
            idle.add(thread.ident or 0)
    return idle


def _callers(frame: FrameType) -> Iterable[FrameType]:
    while frame.f_back is not None:
        frame = frame.f_back
        yield frame


def _is_learners(file: str) -> bool:
    in_library = file.startswith(_LIBRARIES)
    if in_library and file != _RANK:
        _library_files.add(file)
    return not in_library
