"""Run a learner's function on real ranks, and turn what goes wrong there into feedback."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import torch.distributed as dist

from course_lib.cluster import Cluster, DeadlockError, RankError
from course_lib.exercises.toolkit.cases import UNFIXED, Stop
from course_lib.exercises.toolkit.watching import Call, watching_calls
from course_lib.views import Picture, table

__all__: list[str] = []

Function = Callable[..., Any]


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
            text = error.diagnosis
            shown = Picture(f'<pre style="white-space:pre-wrap">{escape(text)}</pre>', text)
            if hangs and isinstance(error, DeadlockError) and text.startswith(hangs):
                raise Stop(UNFIXED, shown, "not attempted") from None
            raise Stop("The ranks did not finish.", shown) from None
    for result in results:
        if isinstance(result, Stop):
            raise result
    return results


def watch_real_ranks(
    fn: Function, args_by_rank: Sequence[tuple]
) -> tuple[list[Any], list[list[Call]]]:
    """Run `fn` as `on_real_ranks` does. Returns its results and its calls, both by rank."""

    def watched(*args: Any) -> tuple[Any, list[Call]]:
        with watching_calls() as calls:
            return fn(*args), calls

    both = on_real_ranks(watched, args_by_rank)
    return [result for result, _ in both], [calls for _, calls in both]


def check_cost(
    calls: Sequence[Sequence[Call]], budgets: Sequence[int], hint: str, most_calls: int = 0
) -> None:
    """Stop if a rank sent more bytes than its budget, or made more than `most_calls`, if given.

    Call it only once the values are right, since a wrong value is the more useful thing to hear.
    """
    sent = [sum(call.sent for call in own) for own in calls]
    rows = [
        [f"rank {r}", len(own), f"{sent[r]:,}", f"{budgets[r]:,}"] for r, own in enumerate(calls)
    ]
    shown = table(["", "calls", "bytes sent", "budget"], rows)
    made = max(map(len, calls))
    if most_calls and made > most_calls:
        raise Stop(
            f"The values are right, but a rank made {made} calls, and the budget is {most_calls}. "
            "Each call pays the latency, so join what you can into one message.",
            shown,
        )
    for r, budget in enumerate(budgets):
        if sent[r] > budget:
            problem = f"rank {r} sent {sent[r]:,} bytes, and its budget is {budget:,}"
            raise Stop(f"The values are right, but {problem}. {hint}", shown)
