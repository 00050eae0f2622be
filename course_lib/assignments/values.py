"""Compare a learner's numbers with those of one process, and name the likely mistake."""

from collections.abc import Callable, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from course_lib.exercises.toolkit.feedback import Fault

# By name. They are kept in numpy, so that a rank's memory limit does not count them.
Values = dict[str, numpy.ndarray]
History = Sequence[Values]  # the weights at the start, and after each step

_TOLERANCE = 2e-3  # of a tensor's length. Rounding stays under a tenth of that.


def copied(tensor: Tensor) -> numpy.ndarray:
    # A tensor that numpy has seen can never be resized, so it is shown only a clone.
    return tensor.detach().clone().numpy().copy()


def weights_of(model: torch.nn.Module) -> Values:
    return {name: copied(p) for name, p in model.named_parameters()}


def close(actual: numpy.ndarray, expected: numpy.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(numpy.linalg.norm(actual - expected) <= _TOLERANCE * numpy.linalg.norm(expected))


def side_by_side(actual: numpy.ndarray, expected: numpy.ndarray) -> str:
    """A few elements of each, from the one that differs most."""
    if actual.shape != expected.shape:
        return f"  expected the shape {expected.shape}, and found {actual.shape}"
    first = int(numpy.abs(actual - expected).argmax())
    rows = {"expected": expected, "yours": actual}
    return f"  from element {first:,} of {expected.size:,}\n" + "\n".join(
        f"  {label:<9}" + "".join(f"{x:>12.4g}" for x in values.flat[first : first + 4])
        for label, values in rows.items()
    )


def check_history(
    by_rank: Sequence[History], expected: History, mistakes: Mapping[str, Callable[[], History]]
) -> None:
    """Every rank's weights must have moved as `expected` did.

    `mistakes` gives, by its hint, the history that a known mistake leads to on rank 0.
    """

    def moved(history: History, step: int, name: str) -> numpy.ndarray:
        now, start = history[step][name], expected[0][name]
        return now - start if now.shape == start.shape else now

    def first_wrong(history: History, wanted: History, step: int) -> str | None:
        names = (n for n in wanted[0] if not close(moved(history, step, n), moved(wanted, step, n)))
        return next(names, None)

    for step in range(len(expected)):
        for rank, history in enumerate(by_rank):
            if (name := first_wrong(history, expected, step)) is None:
                continue
            hints = [h for h, wrong in mistakes.items() if not first_wrong(history, wrong(), step)]
            if not numpy.isfinite(history[step][name]).all():
                hints = ["It is not finite. Was something divided by zero, or never filled in?"]
            elif step and not moved(history, step, name).any():
                hints = ["It has not moved at all on this rank. Do the new weights reach it?"]
            elif rank:
                hints = ["Rank 0 has it right, so the ranks have parted."]
            when = f"After step {step}" if step else "Before the first step"
            raise Fault(
                f"{when}, {name} is wrong on rank {rank}. {hints[0] if len(hints) == 1 else ''}\n"
                f"These are its changes since the start.\n"
                + side_by_side(moved(history, step, name), moved(expected, step, name))
            )
