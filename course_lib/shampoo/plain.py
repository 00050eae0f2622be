"""One step of distributed Shampoo, as both twins. Read this file first.

Shampoo multiplies a layer's gradient by one matrix on the left and another on the right, which it
learns from earlier gradients, and which are its state along with Adam's. That needs the gradient as
a whole matrix, and is costly. So each matrix is cut into *blocks*, which are stepped as if they
were separate, and each block is given to one rank, its *owner*. Only the owner keeps the block's
state and computes its step, which is `update_block`. Every rank still holds all the weights, for
forward and backward.

`shampoo_block_step` is just that, one block after another. It is slow, since each block takes two
collectives, and the other ranks wait while its owner works. So `shampoo_step` lays all the blocks
end to end by owner, for two collectives in all, whose chunks have unequal `sizes`. Either sends as
much as one all-reduce. `Shampoo` is quicker still: it steps all blocks of one shape in one call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.collectives import real, simulated
from course_lib.collectives.flat import gradients
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.shampoo.order import BlockOrder
from course_lib.shampoo.update import BlockState, Settings, update_block
from course_lib.threads import one_thread

States = dict[int, BlockState]  # of the blocks that one rank owns


@torch.no_grad()
def shampoo_block_step(
    W: Sequence[Tensor],  # the blocks of the weights: whole matrices, or views of their parts
    G: Sequence[Tensor],  # this rank's gradient for each
    states: States,  # an empty dict at the first step, which this fills
    owners: Sequence[int],  # of each block
    settings: Settings,  # the learning rate, and the rest
) -> None:
    """Call it on every rank, after backward."""
    _, N = rank_and_world_size()

    for i, owner in enumerate(owners):
        # 1. The owner gets the block's summed gradient. The others get None.
        total = real.reduce(G[i], dst=owner)

        # 2. It updates L and R, and steps along L^(−1/4) m R^(−1/4).
        if total is not None:
            if i not in states:
                states[i] = BlockState.start(W[i], settings.shampoo_eps)
            W[i].copy_(update_block(W[i], total / N, states[i], settings))

        # 3. Every rank gets the new block.
        new = real.broadcast(W[i], src=owner)
        W[i].copy_(new)


@one_thread()
@torch.no_grad()
def simulated_shampoo_block_step(
    W: Sequence[Sequence[Tensor]],
    G: Sequence[Sequence[Tensor]],
    states: Sequence[States],
    owners: Sequence[int],
    settings: Settings,
) -> None:
    """`shampoo_block_step` for all ranks. The first three arguments are lists by rank."""
    N = len(W)
    ranks = range(N)

    for i, owner in enumerate(owners):
        # 1. The owner gets the block's summed gradient. The others get None.
        totals = simulated.reduce([G[r][i] for r in ranks], dst=owner)

        # 2. It updates L and R, and steps along L^(−1/4) m R^(−1/4).
        for r, total in enumerate(totals):
            if total is not None:
                if i not in states[r]:
                    states[r][i] = BlockState.start(W[r][i], settings.shampoo_eps)
                W[r][i].copy_(update_block(W[r][i], total / N, states[r][i], settings))

        # 3. Every rank gets the new block.
        new = simulated.broadcast([W[r][i] for r in ranks], src=owner)
        for r in ranks:
            W[r][i].copy_(new[r])


def shampoo_step(
    params: Sequence[Tensor],  # the model's parameters
    states: States,
    order: BlockOrder,  # how they are cut into blocks, and who owns each
    settings: Settings,
) -> None:
    """`shampoo_block_step` for a whole model, in two collectives."""
    r, N = rank_and_world_size()

    # 1. Lay out the blocks so that chunk r is rank r's.
    w = order.pack(params)
    g = order.pack(gradients(params))

    # 2. Each owner gets its blocks' summed gradient.
    total = real.reduce_scatter(g, order.sizes)

    # 3. It steps those blocks. W lists views of `chunk`.
    chunk = w.split(order.sizes)[r]
    W, G = order.blocks(chunk, r), order.blocks(total / N, r)
    step_own_blocks(W, G, states, settings)

    # 4. Collect every owner's new blocks.
    w = real.all_gather(chunk, order.sizes)
    order.unpack(w, params)


@one_thread()
def simulated_shampoo_step(
    params: Sequence[Sequence[Tensor]],
    states: Sequence[States],
    order: BlockOrder,
    settings: Settings,
) -> None:
    """`shampoo_step` for all ranks. `params` and `states` are lists by rank."""
    N = len(params)
    ranks = range(N)

    # 1. Lay out the blocks so that chunk r is rank r's.
    w = [order.pack(params[r]) for r in ranks]
    g = [order.pack(gradients(params[r])) for r in ranks]

    # 2. Each owner gets its blocks' summed gradient.
    total = simulated.reduce_scatter(g, order.sizes)

    # 3. It steps those blocks. W lists views of `chunk`.
    chunk = [w[r].split(order.sizes)[r] for r in ranks]
    for r in ranks:
        W, G = order.blocks(chunk[r], r), order.blocks(total[r] / N, r)
        step_own_blocks(W, G, states[r], settings)

    # 4. Collect every owner's new blocks.
    w = simulated.all_gather(chunk, order.sizes)
    for r in ranks:
        order.unpack(w[r], params[r])


def step_own_blocks(
    W: Sequence[Tensor], G: Sequence[Tensor], states: States, settings: Settings
) -> None:
    """Step each block of weights in `W`, in place, with its gradient in `G`. It sends nothing."""
    for i in range(len(W)):
        if i not in states:
            states[i] = BlockState.start(W[i], settings.shampoo_eps)
        W[i].copy_(update_block(W[i], G[i], states[i], settings))
