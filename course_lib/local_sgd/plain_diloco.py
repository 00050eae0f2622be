"""DiLoCo, and two ways to arrange it, each as both twins. Read `plain.py` first.

DiLoCo keeps *global* weights, which are the same on all ranks. At a sync, an *outer* optimizer
steps them with the gradient (global − the mean of the ranks' own weights). That is `diloco_step`.

- With *two levels*, the ranks of a node train one model together, under ZeRO. At a sync, each
  averages only its own shard, with its *replica group*: the owners of that shard in all the nodes.
- *Streaming* syncs one *fragment* of the model at a time, and merges it a few steps after it left.
  Nothing needs the mean until then, so it can travel while training goes on. These twins compute
  the same numbers as if it did, but wait for it at once.

`LocalSGD` takes the same steps, with `outer`, and with `ranks_per_node` or `fragments` and `delay`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import RealNodes, SimulatedNodes, real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients
from course_lib.collectives.nodes import in_groups
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.local_sgd.global_weights import Outer
from course_lib.threads import one_thread


def diloco_step(
    params: Sequence[Tensor],  # the model's parameters
    optimizer: Optimizer,  # the inner one, over those: AdamW in the paper
    start: Tensor,  # the global weights, from which a round starts. At first, `flatten(params)`
    outer: Optimizer,  # over `start`: SGD with Nesterov's momentum in the paper
    ends_round: bool,  # true at every h-th step, and the same on every rank
) -> None:
    """Call it on every rank, after backward."""
    _, N = rank_and_world_size()

    # 1. Step on the rank's own gradient. Nothing is sent.
    optimizer.step()

    if ends_round:
        # 2. Sum the ranks' weights.
        total = real.all_reduce(flatten(params))

        # 3. Their mean change is the outer gradient. The next round starts where it leads.
        start.grad = start - total / N
        outer.step()
        copy_into(params, start)


@one_thread()
def simulated_diloco_step(
    params: Sequence[Sequence[Tensor]],
    optimizer: Sequence[Optimizer],
    start: Sequence[Tensor],
    outer: Sequence[Optimizer],
    ends_round: bool,
) -> None:
    """`diloco_step` for all ranks. The first four arguments are lists by rank."""
    N = len(optimizer)
    ranks = range(N)

    # 1. Step on the rank's own gradient. Nothing is sent.
    for r in ranks:
        optimizer[r].step()

    if ends_round:
        # 2. Sum the ranks' weights.
        total = simulated.all_reduce([flatten(params[r]) for r in ranks])

        # 3. Their mean change is the outer gradient. The next round starts where it leads.
        for r in ranks:
            start[r].grad = start[r] - total[r] / N
            outer[r].step()
            copy_into(params[r], start[r])


class Global:
    """One rank's copy of the global weights of some tensors, with their outer optimizer."""

    def __init__(self, local: Sequence[Tensor], outer: Outer) -> None:
        self.local, self.weights = local, flatten(local)
        self.outer = outer([self.weights])
        self.mean = self.weights  # of the workers' own weights, once it has arrived

    @torch.no_grad()
    def merge(self, keep_local: float = 0.0) -> None:
        """Take the outer step, and move the rank's own weights to the result, or towards it."""
        self.weights.grad = self.weights - self.mean
        self.outer.step()
        copy_into(self.local, keep_local * flatten(self.local) + (1 - keep_local) * self.weights)


def two_level_step(
    params: Sequence[Tensor],  # the model's parameters
    shard: Tensor,  # this rank's 1/n of their weights, from `shard_of`
    optimizer: Optimizer,  # an ordinary one, over the shard
    agreed: Global,  # of the shard
    nodes: RealNodes,
    ends_round: bool,
) -> None:
    """Call it on every rank, after backward."""
    N, n = nodes.world_size, nodes.within.world_size

    # 1. Within the node, each owner steps its shard with the node's mean gradient.
    g = flatten(gradients(params))
    total = real.reduce_scatter(g, process_group=nodes.within)
    shard.grad = total / n
    optimizer.step()

    # 2. Once a round, the owners of one shard average it across the nodes.
    if ends_round:
        total = real.all_reduce(shard, process_group=nodes.across)
        agreed.mean = total / (N // n)
        agreed.merge()

    # 3. Within the node, collect every owner's new weights.
    w = real.all_gather(shard, process_group=nodes.within)
    copy_into(params, w)


@one_thread()
def simulated_two_level_step(
    params: Sequence[Sequence[Tensor]],
    shard: Sequence[Tensor],
    optimizer: Sequence[Optimizer],
    agreed: Sequence[Global],
    nodes: SimulatedNodes,
    ends_round: bool,
) -> None:
    """`two_level_step` for all ranks. The first four arguments are lists by rank."""
    N, n = nodes.world_size, nodes.ranks_per_node
    ranks = range(N)

    # 1. Within the node, each owner steps its shard with the node's mean gradient.
    g = [flatten(gradients(params[r])) for r in ranks]
    total = in_groups(simulated.reduce_scatter, nodes.within, g)
    for r in ranks:
        shard[r].grad = total[r] / n
        optimizer[r].step()

    # 2. Once a round, the owners of one shard average it across the nodes.
    if ends_round:
        total = in_groups(simulated.all_reduce, nodes.across, shard)
        for r in ranks:
            agreed[r].mean = total[r] / (N // n)
            agreed[r].merge()

    # 3. Within the node, collect every owner's new weights.
    w = in_groups(simulated.all_gather, nodes.within, shard)
    for r in ranks:
        copy_into(params[r], w[r])


def streaming_step(
    fragments: Sequence[Global],
    optimizer: Optimizer,  # an ordinary one, over all the model's parameters
    leaving: int | None,  # the fragment that leaves after this step, if there is one
    due: int | None,  # and the one that is merged
    keep_local: float = 0.0,
) -> None:
    """Call it on every rank, after backward."""
    _, N = rank_and_world_size()

    # 1. Step on the rank's own gradient.
    optimizer.step()

    # 2. A fragment leaves, with its weights as they are now.
    if leaving is not None:
        w = flatten(fragments[leaving].local)
        total = real.all_reduce(w)
        fragments[leaving].mean = total / N

    # 3. A fragment that left `delay` steps ago is merged.
    if due is not None:
        fragments[due].merge(keep_local)


@one_thread()
def simulated_streaming_step(
    fragments: Sequence[Sequence[Global]],
    optimizer: Sequence[Optimizer],
    leaving: int | None,
    due: int | None,
    keep_local: float = 0.0,
) -> None:
    """`streaming_step` for all ranks. `fragments` and `optimizer` are lists by rank."""
    N = len(optimizer)
    ranks = range(N)

    # 1. Step on the rank's own gradient.
    for r in ranks:
        optimizer[r].step()

    # 2. A fragment leaves, with its weights as they are now.
    if leaving is not None:
        w = [flatten(fragments[r][leaving].local) for r in ranks]
        total = simulated.all_reduce(w)
        for r in ranks:
            fragments[r][leaving].mean = total[r] / N

    # 3. A fragment that left `delay` steps ago is merged.
    if due is not None:
        for r in ranks:
            fragments[r][due].merge(keep_local)
