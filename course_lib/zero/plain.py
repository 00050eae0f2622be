"""One step of ZeRO-2, as both twins. Read this file first.

In data parallelism every rank keeps the same optimizer state, and takes the same step. ZeRO shares
that work out. The weights are flattened, and each rank *owns* a shard of them. The all-reduce is
split into its two halves, with the step between them: a reduce-scatter gives each owner its shard
of the gradient, the owner steps that shard, and an all-gather gives everyone the new weights. The
traffic and the result are the same, but a rank keeps state for only 1/N of the weights. That is
ZeRO's stage 1. At stage 2, a rank also keeps only its shard of the gradient.

There are two pairs of twins here. `sharded_step` takes any model, and any optimizer that works
element by element. It flattens and shards a few parameters at a time, which are called a *bucket*.
`zero2_step` is lesson 03's: a whole training step for one small model, with Adam written out.

`Zero` takes the step of `sharded_step`, but sends each bucket while backward is still running, so
that the whole gradient never exists at once.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from course_lib.collectives import Algorithm, real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients, shard_of, unflatten
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.threads import one_thread
from course_lib.zero.checks import check_lists, check_settings, check_tensors
from course_lib.zero.update import Zero2State, adam_update, mlp_gradient

Buckets = Sequence[Sequence[Tensor]]


def own_shards(buckets: Buckets, rank: int, world_size: int) -> list[Tensor]:
    """A copy of this rank's shard of each bucket's weights. Build its optimizer over these.

    From then on the shards are the true weights: each step overwrites the parameters with them.
    """
    return [shard_of(flatten(params), rank, world_size) for params in buckets]


def sharded_step(
    buckets: Buckets,  # the model's parameters, in lists whose gradients travel together
    shards: Sequence[Tensor],  # from `own_shards`: one for each bucket
    optimizer: Optimizer,  # an ordinary one, over the shards and not over the parameters
) -> None:
    """Call it on every rank, after backward. Afterwards the parameters have no `.grad`."""
    _, N = rank_and_world_size()

    for i, params in enumerate(buckets):
        # 1. Each owner gets its shard of the summed gradient.
        g = flatten(gradients(params))
        total = real.reduce_scatter(g)

        # 2. Divide that shard by N. Free the whole gradient.
        shards[i].grad = total / N
        for p in params:
            p.grad = None

    # 3. Step the shards, which are all that the optimizer knows.
    optimizer.step()

    for i, params in enumerate(buckets):
        # 4. Collect every owner's new weights.
        w = real.all_gather(shards[i])
        copy_into(params, w)


@one_thread()
def simulated_sharded_step(
    buckets: Sequence[Buckets],
    shards: Sequence[Sequence[Tensor]],
    optimizer: Sequence[Optimizer],
) -> None:
    """`sharded_step` for all ranks. Each argument is a list by rank."""
    N = len(optimizer)
    ranks = range(N)

    for i, params in enumerate(zip(*buckets, strict=True)):
        # 1. Each owner gets its shard of the summed gradient.
        g = [flatten(gradients(params[r])) for r in ranks]
        total = simulated.reduce_scatter(g)

        # 2. Divide that shard by N. Free the whole gradient.
        for r in ranks:
            shards[r][i].grad = total[r] / N
            for p in params[r]:
                p.grad = None

    # 3. Step the shards, which are all that the optimizer knows.
    for r in ranks:
        optimizer[r].step()

    for i, params in enumerate(zip(*buckets, strict=True)):
        # 4. Collect every owner's new weights.
        w = simulated.all_gather([shards[r][i] for r in ranks])
        for r in ranks:
            copy_into(params[r], w[r])


def zero2_step(
    x: Tensor,  # batch × inputs: this rank's own batch
    y: Tensor,  # batch × outputs
    w1: Tensor,  # hidden × inputs
    b1: Tensor,  # hidden
    w2: Tensor,  # outputs × hidden
    b2: Tensor,  # outputs
    m: Tensor,  # k = ⌈Ψ/N⌉: this rank's shard of Adam's first moment
    v: Tensor,  # k: and of its second
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,  # counts from 1
    *,
    process_group: ProcessGroup | None = None,
    collectives: Algorithm | None = None,
) -> Zero2State:
    """One Adam step on a two-layer model, with m and v sharded. Every rank must call it.

    The parameters are flattened in the order w1, b1, w2, b2, and padded with zeros to N·k
    elements. Rank r owns elements [r·k, (r + 1)·k). Returns the new (w1, b1, w2, b2, m, v), and
    changes no input.

    To stay simple it broadcasts on every call and builds the whole gradient, so it has ZeRO-2's
    arithmetic and state, but it sends more than ZeRO-2 does, and has a higher peak of memory.
    """
    r, N = rank_and_world_size(process_group)
    check_tensors(r, N, x, y, w1, b1, w2, b2, m, v)
    check_settings(lr, beta1, beta2, eps, step)
    like = (w1, b1, w2, b2)
    adam = (lr, beta1, beta2, eps, step)
    via: dict[str, Any] = {"process_group": process_group, "collectives": collectives}

    # 1. Flatten, and start from rank 0's parameters.
    w = flatten(like)
    w = real.broadcast(w, src=0, **via)

    # 2. Backward, on this rank's own batch.
    g = mlp_gradient(w, like, x, y)

    # 3. Keep one shard of the mean gradient.
    g_shard = real.reduce_scatter(g, **via)
    g_shard = g_shard / N

    # 4. Adam, on that shard alone.
    w_shard = shard_of(w, r, N)
    w_shard, m, v = adam_update(w_shard, g_shard, m, v, *adam)

    # 5. Collect everyone's updated shards.
    w = real.all_gather(w_shard, **via)
    return Zero2State._make([*unflatten(w, like), m, v])


@one_thread()
def simulated_zero2_step(
    x: Sequence[Tensor],
    y: Sequence[Tensor],
    w1: Sequence[Tensor],
    b1: Sequence[Tensor],
    w2: Sequence[Tensor],
    b2: Sequence[Tensor],
    m: Sequence[Tensor],
    v: Sequence[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> list[Zero2State]:
    """`zero2_step` with a list by rank for each tensor. Returns each rank's result, by rank."""
    N = check_lists(x, y, w1, b1, w2, b2, m, v)
    check_settings(lr, beta1, beta2, eps, step)
    like = (w1[0], b1[0], w2[0], b2[0])  # for their shapes
    adam = (lr, beta1, beta2, eps, step)
    ranks, m, v = range(N), list(m), list(v)

    # 1. Flatten, and start from rank 0's parameters.
    w = [flatten((w1[r], b1[r], w2[r], b2[r])) for r in ranks]
    w = simulated.broadcast(w, src=0)

    # 2. Backward, on this rank's own batch.
    g = [mlp_gradient(w[r], like, x[r], y[r]) for r in ranks]

    # 3. Keep one shard of the mean gradient.
    g_shard = simulated.reduce_scatter(g)
    g_shard = [g_shard[r] / N for r in ranks]

    # 4. Adam, on that shard alone.
    w_shard = [shard_of(w[r], r, N) for r in ranks]
    for r in ranks:
        w_shard[r], m[r], v[r] = adam_update(w_shard[r], g_shard[r], m[r], v[r], *adam)

    # 5. Collect everyone's updated shards.
    w = simulated.all_gather(w_shard)
    return [Zero2State._make([*unflatten(w[r], like), m[r], v[r]]) for r in ranks]
