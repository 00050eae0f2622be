"""One step of ZeRO-3, as both twins, for a model that is a chain of layers. Read `plain.py` first.

At stage 2 every rank still holds all the weights. At stage 3 it holds only its shard of them, and
gathers one layer at a time: once for the forward pass, and once more for the backward pass. Nothing
is gathered after the step, so a step has two all-gathers and one reduce-scatter, where stage 2 has
one of each.

Autograd saves the weights that a forward pass has used, so dropping a reference would free nothing.
`free` therefore empties their storage, and `backward_layer` fills it again before it is read.
`Zero(stage=3)` takes the same step through hooks, so its model need not be a chain.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from course_lib.collectives import real, simulated
from course_lib.collectives.flat import unflatten
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.threads import one_thread

Loss = Callable[[Tensor], Tensor]
Graph = tuple[Tensor, Tensor, Tensor]  # a layer's weights, input and output, joined by autograd


def zero3_step(
    layers: Sequence[nn.Module],  # only their shapes are used, so they may be on the meta device
    shards: Sequence[Tensor],  # this rank's shard of each layer's flattened weights
    optimizer: Optimizer,  # an ordinary one, over the shards
    x: Tensor,  # this rank's own batch
    loss_of: Loss,  # from the last layer's output to this rank's loss
) -> Tensor:
    """Forward, backward and the step. Every rank must call it. Returns this rank's loss."""
    _, N = rank_and_world_size()
    graphs = {}

    for i, layer in enumerate(layers):
        # 1. Gather the layer, run it, and free it.
        w = real.all_gather(shards[i])
        x, graphs[i] = forward_layer(layer, w, x)
        free(w)

    # 2. Start the backward pass, with the loss's gradient for the last output.
    g_x, loss = torch.func.grad_and_value(loss_of)(x)

    for i in reversed(range(len(layers))):
        # 3. Gather the layer again, for the gradients of its weights and of its input.
        w = real.all_gather(shards[i])
        g, g_x = backward_layer(graphs.pop(i), w, g_x)

        # 4. Each owner keeps its shard of the mean gradient. Free the rest.
        total = real.reduce_scatter(g)
        shards[i].grad = total / N
        del w, g

    # 5. Step the shards. They are the only weights, so there is nothing to gather.
    optimizer.step()
    return loss


@one_thread()
def simulated_zero3_step(
    layers: Sequence[nn.Module],
    shards: Sequence[Sequence[Tensor]],
    optimizer: Sequence[Optimizer],
    x: Sequence[Tensor],
    loss_of: Sequence[Loss],
) -> list[Tensor]:
    """`zero3_step` for all ranks. Each argument but `layers` is a list by rank."""
    N = len(optimizer)
    ranks, graphs = range(N), {}

    for i, layer in enumerate(layers):
        # 1. Gather the layer, run it, and free it.
        w = simulated.all_gather([shards[r][i] for r in ranks])
        x, graphs[i] = zip(*[forward_layer(layer, w[r], x[r]) for r in ranks], strict=True)
        for r in ranks:
            free(w[r])

    # 2. Start the backward pass, with the loss's gradient for the last output.
    g_x, loss = zip(*[torch.func.grad_and_value(loss_of[r])(x[r]) for r in ranks], strict=True)

    for i in reversed(range(len(layers))):
        # 3. Gather the layer again, for the gradients of its weights and of its input.
        w = simulated.all_gather([shards[r][i] for r in ranks])
        g, g_x = zip(*map(backward_layer, graphs.pop(i), w, g_x), strict=True)

        # 4. Each owner keeps its shard of the mean gradient. Free the rest.
        total = simulated.reduce_scatter(g)
        for r in ranks:
            shards[r][i].grad = total[r] / N
        del w, g

    # 5. Step the shards. They are the only weights, so there is nothing to gather.
    for r in ranks:
        optimizer[r].step()
    return list(loss)


def forward_layer(layer: nn.Module, w: Tensor, x: Tensor) -> tuple[Tensor, Graph]:
    """The layer's output for `x`, with the flattened weights `w` in place of its own.

    Each layer gets a graph of its own, so that backward can stop between layers for a gather.
    """
    w, x = w.detach().requires_grad_(), x.detach().requires_grad_(x.is_floating_point())
    params = dict(layer.named_parameters())
    weights = unflatten(w, list(params.values()))
    y = functional_call(layer, dict(zip(params, weights, strict=True)), x)
    return y.detach(), (w, x, y)


def free(w: Tensor) -> None:
    """Take away the memory behind `w`, and behind any view of it that autograd has saved."""
    w.untyped_storage().resize_(0)


def backward_layer(graph: Graph, gathered: Tensor, g_y: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of the layer's output, those of its weights and of its input."""
    w, x, y = graph
    w.untyped_storage().resize_(gathered.nbytes)
    w.data.copy_(gathered)  # through `.data`, or autograd would refuse weights that were changed
    y.backward(g_y)
    assert w.grad is not None
    return w.grad, torch.zeros_like(x) if x.grad is None else x.grad  # tokens have no gradient
