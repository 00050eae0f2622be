"""One step of ZeRO in nodes, as both twins. Read `plain.py` first.

Ranks on one machine, a *node*, talk far faster than ranks on different ones. So each node shards
the weights among its own n ranks, and all that crosses between nodes is one all-reduce of each
shard, among the *counterparts* that own it. Every node then has the mean over all N ranks, and
takes the same step. A rank keeps 1/n of the state, and not 1/N.

`Zero(..., ranks_per_node=n)` takes the same step.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import RealNodes, SimulatedNodes, real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients
from course_lib.threads import one_thread

__all__ = ["simulated_step_in_nodes", "step_in_nodes"]


def step_in_nodes(
    params: Sequence[Tensor],  # the model's parameters
    shard: Tensor,  # this rank's 1/n of their weights, from `shard_of`
    optimizer: Optimizer,  # an ordinary one, over the shard
    nodes: RealNodes,
) -> None:
    """Call it on every rank, after backward."""
    # 1. Within the node, each owner gets its shard of the node's summed gradient.
    g = flatten(gradients(params))
    of_node = real.reduce_scatter(g, process_group=nodes.within)

    # 2. Across the nodes, the owners of one shard add their sums. Only this is slow.
    total = real.all_reduce(of_node, process_group=nodes.across)
    shard.grad = total / nodes.world_size

    # 3. Step the shard.
    optimizer.step()

    # 4. Within the node, collect every owner's new weights.
    w = real.all_gather(shard, process_group=nodes.within)
    copy_into(params, w)


@one_thread()
def simulated_step_in_nodes(
    params: Sequence[Sequence[Tensor]],
    shard: Sequence[Tensor],
    optimizer: Sequence[Optimizer],
    nodes: SimulatedNodes,
) -> None:
    """`step_in_nodes` for all ranks. The first three arguments are lists by rank."""
    # 1. Within the node, each owner gets its shard of the node's summed gradient.
    g, of_node = [flatten(gradients(own)) for own in params], []
    for within, own in nodes.within(g):
        of_node += simulated.reduce_scatter(own, process_group=within)

    # 2. Across the nodes, the owners of one shard add their sums. Only this is slow.
    for across, own, shards in nodes.across(of_node, shard):
        total = simulated.all_reduce(own, process_group=across)
        for i in range(across.world_size):
            shards[i].grad = total[i] / nodes.world_size

    # 3. Step the shard.
    for own in optimizer:
        own.step()

    # 4. Within the node, collect every owner's new weights.
    for within, shards, models in nodes.within(shard, params):
        w = simulated.all_gather(shards, process_group=within)
        for i in range(within.world_size):
            copy_into(models[i], w[i])
