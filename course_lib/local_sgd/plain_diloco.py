"""Two ways to arrange DiLoCo, each as both twins. Read `plain.py` first.

DiLoCo keeps *global* weights, which are the same on all ranks. At a sync, an *outer* optimizer
steps them with the gradient (global − the mean of the ranks' own weights).

- With *two levels*, the ranks of a node train one model together, under ZeRO. At a sync, each
  averages only its own shard, with its counterparts in the other nodes.
- *Streaming* syncs one *fragment* of the model at a time, and merges it a few steps after it left.
  Nothing needs the mean until then, so it can travel while training goes on. These twins compute
  the same numbers as if it did, but wait for it at once.

`LocalSGD` takes the same steps, with `ranks_per_node`, or with `fragments` and `delay`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import RealNodes, SimulatedNodes, real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.local_sgd.rank import Outer
from course_lib.threads import one_thread

__all__ = [
    "Global",
    "simulated_streaming_step",
    "simulated_two_level_step",
    "streaming_step",
    "two_level_step",
]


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
    # 1. Within the node, each owner steps its shard with the node's mean gradient.
    g = flatten(gradients(params))
    total = real.reduce_scatter(g, process_group=nodes.within)
    shard.grad = total / nodes.within.world_size
    optimizer.step()

    # 2. Once a round, the owners of one shard average it across the nodes.
    if ends_round:
        total = real.all_reduce(shard, process_group=nodes.across)
        agreed.mean = total / nodes.across.world_size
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
    # 1. Within the node, each owner steps its shard with the node's mean gradient.
    for within, ranks in nodes.within(range(len(params))):
        g = [flatten(gradients(params[r])) for r in ranks]
        total = simulated.reduce_scatter(g, process_group=within)
        for i, r in enumerate(ranks):
            shard[r].grad = total[i] / within.world_size
            optimizer[r].step()

    # 2. Once a round, the owners of one shard average it across the nodes.
    if ends_round:
        for across, ranks in nodes.across(range(len(params))):
            total = simulated.all_reduce([shard[r] for r in ranks], process_group=across)
            for i, r in enumerate(ranks):
                agreed[r].mean = total[i] / across.world_size
                agreed[r].merge()

    # 3. Within the node, collect every owner's new weights.
    for within, ranks in nodes.within(range(len(params))):
        w = simulated.all_gather([shard[r] for r in ranks], process_group=within)
        for i, r in enumerate(ranks):
            copy_into(params[r], w[i])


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
