"""Run a learner's function on real ranks, and turn what goes wrong there into feedback."""

import re
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import torch.distributed as dist

from course_lib.cluster import Cluster, DeadlockError, RankError
from course_lib.exercises.checker import Stop
from course_lib.views import Picture

__all__: list[str] = []

Function = Callable[..., Any]

UNFIXED = "The bug is not fixed yet. This is its symptom."


def on_real_ranks(fn: Function, args_by_rank: Sequence[tuple], hangs: str = "") -> list[Any]:
    """Run `fn` on new CPU ranks. `hangs` is how the diagnosis of a planted deadlock starts."""

    def on_a_rank() -> Any:
        try:
            return fn(*args_by_rank[dist.get_rank()])
        except Stop as stop:
            return stop
        except NotImplementedError as error:
            if error.args:  # torch's, not the stub's
                raise
            return Stop("Write the function, and run this cell again.", None, "not attempted")

    with Cluster(len(args_by_rank), "cpu", timeout=60) as cluster:
        try:
            results = cluster.run(on_a_rank)
        except RankError as error:
            # These ranks are about to end, so what became of their variables is of no interest.
            text = re.split(r"\n\nThe ranks (?:keep|were stopped)", str(error))[0]
            shown = Picture(f'<pre style="white-space:pre-wrap">{escape(text)}</pre>', text)
            if hangs and isinstance(error, DeadlockError) and text.startswith(hangs):
                raise Stop(UNFIXED, shown, "not attempted") from None
            raise Stop("The ranks did not finish.", shown) from None
    for result in results:
        if isinstance(result, Stop):
            raise result
    return results
