"""One step of distributed Muon, as both twins. Read this file first.

Muon steps a weight matrix along its momentum, with every singular value moved close to 1. That is
`update_matrix`. A slice of a matrix has other singular values, so ZeRO's even cut would give
another algorithm. Each matrix therefore has one *owner*, which alone keeps its momentum and
computes its step. Only a model's `hidden_matrices` take Muon, and the rest take AdamW.

`muon_adamw_step` is the whole method, one matrix after another. `muon_step` is its first half in
only two collectives, so that all the owners work at the same time. `Muon` also shards the AdamW
half, as ZeRO does, within those two collectives, and steps all matrices of one shape in one call.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.collectives import real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients, unflatten
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.muon.update import Settings, update_matrix
from course_lib.threads import one_thread

Momenta = dict[int, Tensor]  # of the matrices that one rank owns


@torch.no_grad()
def muon_adamw_step(
    matrices: Sequence[Tensor],  # the parameters that take Muon
    others: Sequence[Tensor],  # those that take AdamW
    adamw: Optimizer,  # an ordinary one, over the others
    momenta: Momenta,  # an empty dict at the first step, which this fills
    owners: Sequence[int],  # of each matrix, as from `assign_matrices`
    settings: Settings,  # the learning rate, and the rest
) -> None:
    """Call it on every rank, after backward."""
    _, N = rank_and_world_size()
    W, G = matrices, gradients(matrices)

    for i, owner in enumerate(owners):
        # 1. The owner gets the matrix's summed gradient. The others get None.
        total = real.reduce(G[i], dst=owner)

        # 2. It updates the momentum B, and steps along B orthogonalized.
        if total is not None:
            B = momenta.setdefault(i, torch.zeros_like(total))
            W[i].copy_(update_matrix(W[i], total / N, B, settings))

        # 3. Every rank gets the new matrix.
        new = real.broadcast(W[i], src=owner)
        W[i].copy_(new)

    # 4. The other parameters take AdamW, under data parallelism.
    summed = real.all_reduce(flatten(gradients(others)))
    copy_into(gradients(others), summed / N)
    adamw.step()


@one_thread()
@torch.no_grad()
def simulated_muon_adamw_step(
    matrices: Sequence[Sequence[Tensor]],
    others: Sequence[Sequence[Tensor]],
    adamw: Sequence[Optimizer],
    momenta: Sequence[Momenta],
    owners: Sequence[int],
    settings: Settings,
) -> None:
    """`muon_adamw_step` for all ranks. The first four arguments are lists by rank."""
    N = len(matrices)
    ranks = range(N)
    W, G = matrices, [gradients(matrices[r]) for r in ranks]

    for i, owner in enumerate(owners):
        # 1. The owner gets the matrix's summed gradient. The others get None.
        totals = simulated.reduce([G[r][i] for r in ranks], dst=owner)

        # 2. It updates the momentum B, and steps along B orthogonalized.
        for r, total in enumerate(totals):
            if total is not None:
                B = momenta[r].setdefault(i, torch.zeros_like(total))
                W[r][i].copy_(update_matrix(W[r][i], total / N, B, settings))

        # 3. Every rank gets the new matrix.
        new = simulated.broadcast([W[r][i] for r in ranks], src=owner)
        for r in ranks:
            W[r][i].copy_(new[r])

    # 4. The other parameters take AdamW, under data parallelism.
    summed = simulated.all_reduce([flatten(gradients(others[r])) for r in ranks])
    for r in ranks:
        copy_into(gradients(others[r]), summed[r] / N)
        adamw[r].step()


def muon_step(
    matrices: Sequence[Tensor], momenta: Momenta, owners: Sequence[int], settings: Settings
) -> None:
    """Parts 1 to 3 of `muon_adamw_step`, for all the matrices at once."""
    r, N = rank_and_world_size()

    # 1. Sort the matrices so that chunk r is rank r's.
    owned, sizes = by_owner(matrices, owners, N)
    g = flatten(gradients(chain(*owned)))

    # 2. Each owner gets its matrices' summed gradient.
    total = real.reduce_scatter(g, sizes)

    # 3. It steps those matrices, each of which is whole.
    chunk = step_own(owned[r], total / N, momenta, settings)

    # 4. Collect every owner's new matrices.
    w = real.all_gather(chunk, sizes)
    copy_into(list(chain(*owned)), w)


@one_thread()
def simulated_muon_step(
    matrices: Sequence[Sequence[Tensor]],
    momenta: Sequence[Momenta],
    owners: Sequence[int],
    settings: Settings,
) -> None:
    """`muon_step` for all ranks. `matrices` and `momenta` are lists by rank."""
    N = len(matrices)
    ranks = range(N)

    # 1. Sort the matrices so that chunk r is rank r's.
    owned, sizes = zip(*[by_owner(matrices[r], owners, N) for r in ranks], strict=True)
    g = [flatten(gradients(chain(*owned[r]))) for r in ranks]

    # 2. Each owner gets its matrices' summed gradient.
    total = simulated.reduce_scatter(g, sizes[0])

    # 3. It steps those matrices, each of which is whole.
    chunk = [step_own(owned[r][r], total[r] / N, momenta[r], settings) for r in ranks]

    # 4. Collect every owner's new matrices.
    w = simulated.all_gather(chunk, sizes[0])
    for r in ranks:
        copy_into(list(chain(*owned[r])), w[r])


def by_owner(
    matrices: Sequence[Tensor], owners: Sequence[int], world_size: int
) -> tuple[list[list[Tensor]], list[int]]:
    """For each rank, the matrices that it owns, and the number of elements in them."""
    owned: list[list[Tensor]] = [[] for _ in range(world_size)]
    for matrix, owner in zip(matrices, owners, strict=True):
        owned[owner].append(matrix)
    return owned, [sum(matrix.numel() for matrix in own) for own in owned]


@torch.no_grad()
def step_own(W: Sequence[Tensor], mean: Tensor, momenta: Momenta, settings: Settings) -> Tensor:
    """The matrices W after a step, end to end. `mean` has their gradients, likewise."""
    stepped = torch.empty_like(mean)
    for i, (new, G) in enumerate(zip(unflatten(stepped, W), unflatten(mean, W), strict=True)):
        new.copy_(update_matrix(W[i], G, momenta.setdefault(i, torch.zeros_like(G)), settings))
    return stepped
