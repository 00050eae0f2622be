"""What the ranks tell each other at a sync when something is unusual, and the error for it."""

from collections.abc import Sequence
from typing import NamedTuple

from course_lib.optimizers.gradients.used import HALF_FROZEN


class Report(NamedTuple):
    """What a rank tells the others at a sync, if any of them has something to tell."""

    rank: int
    steps_done: int
    trouble: str | None
    new: list[str]  # the parameters that it has begun to train since the last sync
    frozen: list[str]  # those that it has stopped training
    shares: list[list[int]]  # in a node, how many elements of each bucket each rank owns
    edit: str | None  # a checksum of any weights that the caller has made the global ones


def find_problem(reports: Sequence[Report]) -> RuntimeError | None:
    """The error for a sync, from every rank's report. None if all have only grown alike."""
    for report in reports:
        if report.trouble:
            return RuntimeError(f"On rank {report.rank}, {report.trouble}")
    if len({report.steps_done for report in reports}) > 1:
        return RuntimeError(
            "The ranks came to this sync after different numbers of steps: "
            f"{[report.steps_done for report in reports]}. They must all have the same schedule "
            "and learning rate, and call step() equally often."
        )
    for report in reports:
        for theirs in reports:
            changes = [f"{name} was unfrozen" for name in report.new if name not in theirs.new]
            changes += [f"{name} was frozen" for name in report.frozen if name not in theirs.frozen]
            if changes:
                return RuntimeError(
                    f"{changes[0]} on rank {report.rank}, but not on rank {theirs.rank}. "
                    f"{HALF_FROZEN}"
                )
    for report in (report for report in reports if report.edit != reports[0].edit):
        return RuntimeError(
            f"Ranks {reports[0].rank} and {report.rank} were given different weights at the start "
            "of this round. Their global weights now differ, and no sync can mend that. Set the "
            "weights alike on every rank, or before the optimizer is built, which copies rank 0's."
        )
    if any(report.shares != reports[0].shares for report in reports):
        return RuntimeError(
            "The nodes unfroze their parameters in different orders, and so have shared them out "
            f"differently. {HALF_FROZEN}"
        )
    return None
