"""Which rank owns each of Muon's matrices. It needs only their shapes."""

from collections.abc import Sequence

from course_lib.shampoo.blocks import assign_by_cost, matrix_shape


def iteration_cost(shape: Sequence[int]) -> int:
    """The operations in one Newton-Schulz iteration: two products with X, and one of A with A."""
    short, long = sorted(matrix_shape(shape, "trailing"))
    return 2 * short**2 * (2 * long + short)


def assign_matrices(
    shapes: Sequence[Sequence[int]], world_size: int, loads: Sequence[int] = ()
) -> list[int]:
    """The owner of each matrix. The costliest goes first, to the rank with the least so far.

    Ties go to the earlier matrix and the lower rank. `loads` are costs that the ranks already have.
    """
    return assign_by_cost(list(map(iteration_cost, shapes)), world_size, loads)
