"""One step of hybrid sharding, which PyTorch calls HSDP, as both twins. Read `plain.py` first.

Ranks on one machine, a *node*, talk far faster than ranks on different ones. So each node shards
the weights among its own n ranks, and all that crosses between nodes is one all-reduce of each
shard, in the *replica group* of ranks that own it. Every node then has the mean over all N ranks,
and takes the same step. A rank keeps 1/n of the state, and not 1/N.

`Zero(..., ranks_per_node=n)` takes the same step.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import RealNodes, SimulatedNodes, real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients
from course_lib.collectives.nodes import in_groups
from course_lib.threads import one_thread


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

    # 3. Step the shard with the mean.
    shard.grad = total / nodes.world_size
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
    ranks = range(nodes.world_size)

    # 1. Within the node, each owner gets its shard of the node's summed gradient.
    g = [flatten(gradients(params[r])) for r in ranks]
    of_node = in_groups(simulated.reduce_scatter, nodes.within, g)

    # 2. Across the nodes, the owners of one shard add their sums. Only this is slow.
    total = in_groups(simulated.all_reduce, nodes.across, of_node)

    # 3. Step the shard with the mean.
    for r in ranks:
        shard[r].grad = total[r] / nodes.world_size
        optimizer[r].step()

    # 4. Within the node, collect every owner's new weights.
    w = in_groups(simulated.all_gather, nodes.within, shard)
    for r in ranks:
        copy_into(params[r], w[r])
