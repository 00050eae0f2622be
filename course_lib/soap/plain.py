"""One step of distributed SOAP, as both twins. Read this file first.

SOAP keeps Shampoo's two factors, L and R, but uses only their eigenvectors. It rotates the gradient
into that basis, runs Adam there, and rotates the step back. That is `update_block`.

It needs whole blocks, just as Shampoo does. So both pairs of twins are those of `shampoo/plain.py`,
and only what an owner does is new. `soap_block_step` takes one block after another, and `soap_step`
takes a whole model in two collectives. `Soap` also steps all blocks of one shape in one call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.collectives import real, simulated
from course_lib.collectives.flat import gradients
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.shampoo import BlockOrder
from course_lib.soap.update import BlockState, Settings, update_block
from course_lib.threads import one_thread

States = dict[int, BlockState]  # of the blocks that one rank owns


@torch.no_grad()
def soap_block_step(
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

        # 2. The first gradient only sets the bases. With the later ones, Adam steps in those.
        if total is not None and i not in states:
            states[i] = BlockState.start(total / N, settings)
        elif total is not None:
            W[i].copy_(update_block(W[i], total / N, states[i], settings))

        # 3. Every rank gets the new block.
        new = real.broadcast(W[i], src=owner)
        W[i].copy_(new)


@one_thread()
@torch.no_grad()
def simulated_soap_block_step(
    W: Sequence[Sequence[Tensor]],
    G: Sequence[Sequence[Tensor]],
    states: Sequence[States],
    owners: Sequence[int],
    settings: Settings,
) -> None:
    """`soap_block_step` for all ranks. The first three arguments are lists by rank."""
    N = len(W)
    ranks = range(N)

    for i, owner in enumerate(owners):
        # 1. The owner gets the block's summed gradient. The others get None.
        totals = simulated.reduce([G[r][i] for r in ranks], dst=owner)

        # 2. The first gradient only sets the bases. With the later ones, Adam steps in those.
        for r, total in enumerate(totals):
            if total is not None and i not in states[r]:
                states[r][i] = BlockState.start(total / N, settings)
            elif total is not None:
                W[r][i].copy_(update_block(W[r][i], total / N, states[r][i], settings))

        # 3. Every rank gets the new block.
        new = simulated.broadcast([W[r][i] for r in ranks], src=owner)
        for r in ranks:
            W[r][i].copy_(new[r])


def soap_step(
    params: Sequence[Tensor],  # the model's parameters
    states: States,
    order: BlockOrder,  # how they are cut into blocks, and who owns each
    settings: Settings,
) -> None:
    """`soap_block_step` for a whole model, in two collectives."""
    r, N = rank_and_world_size()

    # 1. Each owner gets its blocks' summed gradient.
    total = real.reduce_scatter(order.pack(gradients(params)), order.sizes)

    # 2. It steps those blocks. Only the blocks of matrices are rotated.
    chunk = order.pack(params).split(order.sizes)[r]
    W, G = order.blocks(chunk, r), order.blocks(total / N, r)
    step_own_blocks(W, G, [params[i].dim() > 1 for i, _ in order.owned[r]], states, settings)

    # 3. Collect every owner's new blocks.
    w = real.all_gather(chunk, order.sizes)
    order.unpack(w, params)


@one_thread()
def simulated_soap_step(
    params: Sequence[Sequence[Tensor]],
    states: Sequence[States],
    order: BlockOrder,
    settings: Settings,
) -> None:
    """`soap_step` for all ranks. `params` and `states` are lists by rank."""
    N = len(params)
    ranks = range(N)

    # 1. Each owner gets its blocks' summed gradient.
    total = simulated.reduce_scatter([order.pack(gradients(params[r])) for r in ranks], order.sizes)

    # 2. It steps those blocks. Only the blocks of matrices are rotated.
    chunk = [order.pack(params[r]).split(order.sizes)[r] for r in ranks]
    for r in ranks:
        W, G = order.blocks(chunk[r], r), order.blocks(total[r] / N, r)
        rotates = [params[r][i].dim() > 1 for i, _ in order.owned[r]]
        step_own_blocks(W, G, rotates, states[r], settings)

    # 3. Collect every owner's new blocks.
    w = simulated.all_gather(chunk, order.sizes)
    for r in ranks:
        order.unpack(w[r], params[r])


def step_own_blocks(
    W: Sequence[Tensor],
    G: Sequence[Tensor],
    rotates: Sequence[bool],
    states: States,
    settings: Settings,
) -> None:
    """Step each block of weights in `W`, in place, with its gradient in `G`. It sends nothing."""
    for i in range(len(W)):
        if i in states:
            W[i].copy_(update_block(W[i], G[i], states[i], settings))
        else:
            states[i] = BlockState.start(G[i], settings, rotates[i])
