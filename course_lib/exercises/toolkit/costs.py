"""Check what a result with the right values has cost, in traffic and in memory."""

from typing import Any

from course_lib.collectives import Trace
from course_lib.exercises.toolkit.cases import Budget, Case, Stop, by_name
from course_lib.memory import held_bytes
from course_lib.views import traffic

__all__: list[str] = []


def check_traffic(trace: Trace, budget: Budget | None) -> None:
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


def check_memory(result: Any, case: Case) -> None:
    for name in case.sharded:
        for rank, shard in enumerate(by_name(result)[name]):
            if held_bytes(shard) > shard.nbytes:
                raise Stop(
                    f"The values are right, but rank {rank}'s {name or 'shard'} has "
                    f"{shard.nbytes:,} bytes and keeps {held_bytes(shard):,} alive. A slice is a "
                    "view, which holds on to the whole tensor: .clone() it."
                )
    for by_rank in by_name(result).values() if case.apart else ():
        if isinstance(by_rank, list | tuple) and held_bytes(*by_rank) < sum(
            map(held_bytes, by_rank)
        ):
            raise Stop(
                "The values are right, but ranks share one tensor, which real ranks cannot do. "
                "Each must compute its own result from its own entry of the list."
            )
