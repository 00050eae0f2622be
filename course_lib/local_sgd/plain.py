"""One step of local SGD, as both twins. Read this file first.

Every rank holds the whole model and an optimizer of its own, and steps on the gradient of its own
batch. So the ranks' weights drift apart. After a *round* of h such steps, they average the weights,
and are the same again. That costs one all-reduce for h steps, where data parallelism makes h. Each
rank keeps its own optimizer state, such as momentum, throughout.

`LocalSGD` takes the same step. It also counts the rounds, and can average the optimizer's state.
`plain_diloco.py` goes on to DiLoCo, which gives each round's change to a second optimizer.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import real, simulated
from course_lib.collectives.flat import copy_into, flatten
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.threads import one_thread


def local_sgd_step(
    params: Sequence[Tensor],  # the model's parameters
    optimizer: Optimizer,  # an ordinary one, over those
    ends_round: bool,  # true at every h-th step, and the same on every rank
) -> None:
    """Call it on every rank, after backward."""
    _, N = rank_and_world_size()

    # 1. Step on the rank's own gradient. Nothing is sent.
    optimizer.step()

    if ends_round:
        # 2. Join the weights into one message, and sum it.
        w = flatten(params)
        total = real.all_reduce(w)

        # 3. The mean replaces the rank's own weights.
        copy_into(params, total / N)


@one_thread()
def simulated_local_sgd_step(
    params: Sequence[Sequence[Tensor]], optimizer: Sequence[Optimizer], ends_round: bool
) -> None:
    """`local_sgd_step` for all ranks. `params` and `optimizer` are lists by rank."""
    N = len(optimizer)
    ranks = range(N)

    # 1. Step on the rank's own gradient. Nothing is sent.
    for r in ranks:
        optimizer[r].step()

    if ends_round:
        # 2. Join the weights into one message, and sum it.
        w = [flatten(params[r]) for r in ranks]
        total = simulated.all_reduce(w)

        # 3. The mean replaces the rank's own weights.
        for r in ranks:
            copy_into(params[r], total[r] / N)
