"""What a right answer may cost in traffic, memory and time, and the checks of those budgets."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from course_lib.collectives import Trace, chunk_size
from course_lib.exercises.toolkit.cases import Budget, Case, by_name
from course_lib.exercises.toolkit.feedback import Fault
from course_lib.exercises.toolkit.traffic import Call, whole_bytes_sent
from course_lib.memory import held_bytes
from course_lib.views import table, traffic

_FLOAT = 4  # bytes


def all_reduce_bytes(numel: int, world_size: int) -> int:
    """What each rank sends in an all-reduce of float32."""
    return 2 * (world_size - 1) * chunk_size(numel, world_size) * _FLOAT


def fewest_bytes(numel: int, world_size: int) -> int:
    """What the ranks must send between them, by any method, to give all of them a float32 sum.

    Each element takes N − 1 messages to be added up, and N − 1 more to reach everyone.
    """
    return 2 * (world_size - 1) * numel * _FLOAT


def greedy_load(costs: Iterable[int], world_size: int) -> int:
    """The busiest rank's load, if each job goes to the idlest rank, from the costliest down."""
    loads = [0] * world_size
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads)


def check_traffic(trace: Trace, budget: Budget | None) -> None:
    """What simulated ranks sent."""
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
    raise Fault(f"The values are right, but {problem}", traffic(trace) if trace.events else None)


def check_cost(
    calls: Sequence[Sequence[Call]], budgets: Sequence[int], hint: str, most_calls: int = 0
) -> None:
    """A real rank may not send more than its budget, or make more than `most_calls`, if given.

    Call it only once the values are right, since a wrong value is the more useful thing to hear.
    """
    sent = [whole_bytes_sent(own) for own in calls]
    rows = [
        [f"rank {r}", len(own), f"{sent[r]:,}", f"{budgets[r]:,}"] for r, own in enumerate(calls)
    ]
    shown = table(["", "calls", "bytes sent", "budget"], rows)
    made = max(map(len, calls))
    if most_calls and made > most_calls:
        raise Fault(
            f"The values are right, but a rank made {made} calls, and the budget is {most_calls}. "
            "Each call pays the latency, so join what you can into one message.",
            shown,
        )
    for r, budget in enumerate(budgets):
        if sent[r] > budget:
            problem = f"rank {r} sent {sent[r]:,} bytes, and its budget is {budget:,}"
            raise Fault(f"The values are right, but {problem}. {hint}", shown)


def check_memory(result: Any, case: Case) -> None:
    for name in case.sharded:
        for rank, shard in enumerate(by_name(result)[name]):
            if held_bytes(shard) > shard.nbytes:
                raise Fault(
                    f"The values are right, but rank {rank}'s {name or 'shard'} has "
                    f"{shard.nbytes:,} bytes and keeps {held_bytes(shard):,} alive. A slice is a "
                    "view, which holds on to the whole tensor: .clone() it."
                )
    for by_rank in by_name(result).values() if case.apart else ():
        if isinstance(by_rank, list | tuple) and held_bytes(*by_rank) < sum(
            map(held_bytes, by_rank)
        ):
            raise Fault(
                "The values are right, but ranks share one tensor, which real ranks cannot do. "
                "Each must compute its own result from its own entry of the list."
            )
