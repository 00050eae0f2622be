"""One step of data parallelism, as both twins. Read this file first.

Every rank holds the whole model and the whole optimizer, and has run backward on a batch of its
own. The ranks replace their gradients by the mean. If the batches are of one size and the loss is a
mean, that is the gradient of all the batches together. And if the ranks begin with the same
weights, they take the same step and stay the same.

Every message pays the network's latency, so the gradients of several parameters travel together, as
one *bucket*. `DataParallelOptimizer` takes the same step, but sends each bucket while backward is
still running.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.threads import one_thread

Buckets = Sequence[Sequence[Tensor]]


def data_parallel_step(
    buckets: Buckets,  # the model's parameters, in lists whose gradients travel together
    optimizer: Optimizer,  # an ordinary one, over all those parameters
) -> None:
    """Call it on every rank, after backward."""
    _, N = rank_and_world_size()

    for params in buckets:
        # 1. Join the bucket's gradients into one message.
        g = flatten(gradients(params))

        # 2. Sum that over the ranks.
        total = real.all_reduce(g)

        # 3. The mean replaces the rank's own gradient.
        copy_into(gradients(params), total / N)

    # 4. Every rank takes the same step.
    optimizer.step()


@one_thread()
def simulated_data_parallel_step(
    buckets: Sequence[Buckets], optimizer: Sequence[Optimizer]
) -> None:
    """`data_parallel_step` for all ranks. Each argument is a list by rank.

    `zip(*buckets)` gives one bucket at a time, with every rank's copy of it. The simulation uses
    one thread, as a real rank does, because more threads would round differently.
    """
    N = len(optimizer)
    ranks = range(N)

    for params in zip(*buckets, strict=True):
        # 1. Join the bucket's gradients into one message.
        g = [flatten(gradients(params[r])) for r in ranks]

        # 2. Sum that over the ranks.
        total = simulated.all_reduce(g)

        # 3. The mean replaces the rank's own gradient.
        for r in ranks:
            copy_into(gradients(params[r]), total[r] / N)

    # 4. Every rank takes the same step.
    for r in ranks:
        optimizer[r].step()
