"""One step of AdaCons, as both twins. Read this file first.

Data parallelism steps along ḡ, the mean of the ranks' gradients. AdaCons steps along the
*aggregate* Σ αᵢ·gᵢ/‖gᵢ‖, in which every gradient is scaled to a length of 1 and multiplied by its
*alpha*. The alphas come from the raw values ⟨ḡ, gᵢ⟩/‖gᵢ‖, which say how well each gradient agrees
with the mean. `compute_alphas` sorts those, smooths them over steps, hands them back to the ranks,
and makes them add up to 1. By default it hands them back as the method's authors do, which can give
a rank another rank's value; `unsort="inverse"` gives each its own.

The alphas need ḡ, and the aggregate needs the alphas, so the definition sends the gradient twice.
That is `two_pass_step`. But an all-to-all gives each rank one shard of *every* gradient, and the
dot products and the aggregate can both be worked out shard by shard. So `adacons_step` gets the
same result for hardly more than one all-reduce. `AdaCons` can do either.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from course_lib.adacons.alphas import EPS, Alphas, Unsort, compute_alphas, per_length, products
from course_lib.collectives import real, simulated
from course_lib.collectives.flat import copy_into, flatten, gradients
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.threads import one_thread


def two_pass_step(
    params: Sequence[Tensor],  # the model's parameters
    optimizer: Optimizer,  # an ordinary one, over those
    last: Alphas | None,  # what the last step returned, or None at the first
    momentum: float = 0.99,  # of the alphas' running average
    unsort: Unsort = "inverse",  # see `compute_alphas`
) -> Alphas:
    """Call it on every rank, after backward. Every rank gets the same alphas."""
    r, N = rank_and_world_size()
    smoothed = last.smoothed if last else None

    # 1. The first pass: the mean gradient.
    g = flatten(gradients(params))
    total = real.all_reduce(g)

    # 2. Share how well each rank agrees with it: ⟨ḡ, gᵢ⟩/‖gᵢ‖.
    unit = g / (g.norm() + EPS)
    raw = real.all_gather(total / N @ unit)

    # 3. Sort, smooth, hand back, and divide by the sum.
    alphas = compute_alphas(raw, smoothed, momentum, unsort)

    # 4. The second pass: the aggregate, Σ αᵢ·gᵢ/‖gᵢ‖.
    aggregate = real.all_reduce(alphas.normalized[r] * unit)

    # 5. Step with it, in place of the rank's own gradient.
    copy_into(gradients(params), aggregate)
    optimizer.step()
    return alphas


@one_thread()
def simulated_two_pass_step(
    params: Sequence[Sequence[Tensor]],
    optimizer: Sequence[Optimizer],
    last: Sequence[Alphas | None],
    momentum: float = 0.99,
    unsort: Unsort = "inverse",
) -> list[Alphas]:
    """`two_pass_step` for all ranks. The first three arguments and the result are lists by rank."""
    N = len(optimizer)
    ranks = range(N)
    smoothed = [own.smoothed if own else None for own in last]

    # 1. The first pass: the mean gradient.
    g = [flatten(gradients(params[r])) for r in ranks]
    total = simulated.all_reduce(g)

    # 2. Share how well each rank agrees with it: ⟨ḡ, gᵢ⟩/‖gᵢ‖.
    unit = [g[r] / (g[r].norm() + EPS) for r in ranks]
    raw = simulated.all_gather([total[r] / N @ unit[r] for r in ranks])

    # 3. Sort, smooth, hand back, and divide by the sum.
    alphas = [compute_alphas(raw[r], smoothed[r], momentum, unsort) for r in ranks]

    # 4. The second pass: the aggregate, Σ αᵢ·gᵢ/‖gᵢ‖.
    aggregate = simulated.all_reduce([alphas[r].normalized[r] * unit[r] for r in ranks])

    # 5. Step with it, in place of the rank's own gradient.
    for r in ranks:
        copy_into(gradients(params[r]), aggregate[r])
        optimizer[r].step()
    return alphas


def adacons_step(
    params: Sequence[Tensor],
    optimizer: Optimizer,
    last: Alphas | None,
    momentum: float = 0.99,
    unsort: Unsort = "inverse",
) -> Alphas:
    """`two_pass_step` in one pass."""
    _, N = rank_and_world_size()

    # 1. Get a shard of every gradient. Row i is rank i's.
    g = flatten(gradients(params))
    arrived = real.all_to_all(g)
    rows = arrived.view(N, -1)

    # 2. Add up the shards' parts of ⟨ḡ, gᵢ⟩ and ‖gᵢ‖².
    parts = products(rows)
    sums = real.all_reduce(parts)

    # 3. Weigh the rows, for one shard of the aggregate.
    alphas, shard = weigh(rows, sums, last, momentum, unsort)

    # 4. Collect the whole aggregate.
    aggregate = real.all_gather(shard)

    # 5. Step with it, in place of the rank's own gradient.
    copy_into(gradients(params), aggregate)
    optimizer.step()
    return alphas


@one_thread()
def simulated_adacons_step(
    params: Sequence[Sequence[Tensor]],
    optimizer: Sequence[Optimizer],
    last: Sequence[Alphas | None],
    momentum: float = 0.99,
    unsort: Unsort = "inverse",
) -> list[Alphas]:
    """`adacons_step` for all ranks. The first three arguments and the result are lists by rank."""
    N = len(optimizer)
    ranks = range(N)

    # 1. Get a shard of every gradient. Row i is rank i's.
    g = [flatten(gradients(params[r])) for r in ranks]
    arrived = simulated.all_to_all(g)
    rows = [arrived[r].view(N, -1) for r in ranks]

    # 2. Add up the shards' parts of ⟨ḡ, gᵢ⟩ and ‖gᵢ‖².
    parts = [products(rows[r]) for r in ranks]
    sums = simulated.all_reduce(parts)

    # 3. Weigh the rows, for one shard of the aggregate.
    weighed = [weigh(rows[r], sums[r], last[r], momentum, unsort) for r in ranks]
    alphas, shard = zip(*weighed, strict=True)

    # 4. Collect the whole aggregate.
    aggregate = simulated.all_gather(shard)

    # 5. Step with it, in place of the rank's own gradient.
    for r in ranks:
        copy_into(gradients(params[r]), aggregate[r])
        optimizer[r].step()
    return list(alphas)


def weigh(
    rows: Tensor,  # one shard of every rank's gradient, with a row for each rank
    sums: Tensor,  # 2 × N: ⟨ḡ, gᵢ⟩ and ‖gᵢ‖² for the whole gradients
    last: Alphas | None,
    momentum: float,
    unsort: Unsort,
) -> tuple[Alphas, Tensor]:
    """The alphas, and this shard of Σ αᵢ·gᵢ/‖gᵢ‖. It sends nothing."""
    dots, squares = sums
    raw = per_length(dots, squares)  # ⟨ḡ, gᵢ⟩/‖gᵢ‖
    alphas = compute_alphas(raw, last.smoothed if last else None, momentum, unsort)
    factors = per_length(alphas.normalized, squares)  # αᵢ/‖gᵢ‖
    return alphas, factors.to(rows.dtype) @ rows
