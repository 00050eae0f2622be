"""See the library's functions being called, however a learner has imported or renamed them."""

import cProfile
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def profiled(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Python calls `hook(frame, event, result)` as each function of this thread starts and ends."""
    before: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        if isinstance(before, cProfile.Profile):  # as under %prun; it cannot be set as a hook
            before.enable()
        else:
            sys.setprofile(before)
