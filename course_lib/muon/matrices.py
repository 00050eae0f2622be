"""Which parameters take Muon, and which rank owns each. It needs only the model and its shapes."""

from collections.abc import Sequence

from torch import Tensor, nn

from course_lib.shampoo.blocks import assign_by_cost, matrix_shape


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The parameters with two or more axes, less the embeddings and the output layer.

    The output layer is taken to be the model's last matrix, which may be tied to an earlier one.
    """
    listed = [p for _, p in model.named_parameters(remove_duplicate=False) if p.dim() > 1]
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    left_out = {*listed[-1:], *(p for table in tables for p in table.parameters())}
    return [p for p in dict.fromkeys(listed) if p not in left_out]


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
