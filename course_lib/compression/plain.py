"""Three compressed means, each as both twins. Read this file first.

Data parallelism needs the mean of the ranks' gradients. Here each rank sends a short message in
place of its gradient, so the mean is only approximate. What a message leaves out is the rank's
*residual*, e. It is added to the next gradient, so nothing is lost, only late. That is *error
feedback*. Every function returns the mean, which is the same on all ranks, and the new residual.

The three differ in how their messages can be combined:

- Two top-k messages have different places, so their sum is longer than either. Every rank must get
  every message, and the traffic grows with the number of ranks, N.
- Quantized messages have different scales, so they cannot be added as they are. But an owner can
  decode its chunk of each, add those, and quantize the sum. The traffic does not grow.
- PowerSGD's messages are linear in the gradient, so an ordinary all-reduce adds them.

`TopK`, `Quantize` and `PowerSGD` compute the same means. They also send all of a model's tensors
together, and can do so in the background.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from course_lib.collectives import pad, real, simulated
from course_lib.collectives.real_group import rank_and_world_size
from course_lib.compression.codes import dequantize, largest, orthonormal, quantize, spread
from course_lib.threads import one_thread

ByRank = Sequence[Tensor]


def top_k_mean(g: Tensor, e: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Call it on every rank, with its gradient and its residual, which starts as zeros."""
    r, N = rank_and_world_size()

    # 1. Add the residual, and pick the largest elements.
    x = g + e
    values, places = largest(x, fraction)

    # 2. Every rank gets every rank's message, and spreads each one out.
    all_values = real.all_gather(values)
    all_places = real.all_gather(places)
    decoded = spread_each(all_values, all_places, N, g.shape)

    # 3. Average those. The residual is what the rank's own message left out.
    mean = sum(decoded, torch.zeros_like(g)) / N
    return mean, x - decoded[r]


@one_thread()
def simulated_top_k_mean(g: ByRank, e: ByRank, fraction: float) -> tuple[ByRank, ByRank]:
    """`top_k_mean` for all ranks. The tensors, and both results, are lists by rank."""
    N = len(g)
    ranks = range(N)

    # 1. Add the residual, and pick the largest elements.
    x = [g[r] + e[r] for r in ranks]
    values, places = zip(*(largest(x[r], fraction) for r in ranks), strict=True)

    # 2. Every rank gets every rank's message, and spreads each one out.
    all_values = simulated.all_gather(values)
    all_places = simulated.all_gather(places)
    decoded = [spread_each(all_values[r], all_places[r], N, g[r].shape) for r in ranks]

    # 3. Average those. The residual is what the rank's own message left out.
    mean = [sum(decoded[r], torch.zeros_like(g[r])) / N for r in ranks]
    return mean, [x[r] - decoded[r][r] for r in ranks]


def quantized_mean(g: Tensor, e: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Call it on every rank. `g` and `e` are vectors."""
    r, N = rank_and_world_size()

    # 1. Add the residual, cut the result into a chunk for each owner, and quantize each.
    x = pad(g + e, N).view(N, -1)
    codes, scales = quantize_rows(x, bits)
    left_out = x - dequantize_rows(codes, scales, bits, x)

    # 2. The owner decodes its chunk from every rank, and averages. Its own never had to travel.
    codes, scales = real.all_to_all(codes), real.all_to_all(scales)
    chunks = dequantize_rows(codes, scales, bits, x)
    chunks[r] = x[r]
    mean = sum(chunks, torch.zeros_like(x[r])) / N

    # 3. It quantizes that mean, and every rank collects all the owners' means.
    codes, scales = quantize(mean, bits)
    codes, scales = real.all_gather(codes), real.all_gather(scales)
    means = dequantize_rows(codes, scales, bits, x)

    # 4. What that rounding left out is the owner's residual. The next mean will divide it by N.
    left_out[r] = N * (mean - means[r])
    return means.view(-1)[: len(g)], left_out.view(-1)[: len(g)]


@one_thread()
def simulated_quantized_mean(g: ByRank, e: ByRank, bits: int) -> tuple[ByRank, ByRank]:
    """`quantized_mean` for all ranks."""
    N, n = len(g), len(g[0])
    ranks = range(N)

    # 1. Add the residual, cut the result into a chunk for each owner, and quantize each.
    x = [pad(g[r] + e[r], N).view(N, -1) for r in ranks]
    sent = [quantize_rows(x[r], bits) for r in ranks]
    left_out = [x[r] - dequantize_rows(*sent[r], bits, x[r]) for r in ranks]

    # 2. The owner decodes its chunk from every rank, and averages. Its own never had to travel.
    codes = simulated.all_to_all([codes for codes, _ in sent])
    scales = simulated.all_to_all([scales for _, scales in sent])
    chunks = [dequantize_rows(codes[r], scales[r], bits, x[r]) for r in ranks]
    for r in ranks:
        chunks[r][r] = x[r][r]
    mean = [sum(chunks[r], torch.zeros_like(x[r][r])) / N for r in ranks]

    # 3. It quantizes that mean, and every rank collects all the owners' means.
    sent = [quantize(mean[r], bits) for r in ranks]
    codes = simulated.all_gather([codes for codes, _ in sent])
    scales = simulated.all_gather([scales for _, scales in sent])
    means = [dequantize_rows(codes[r], scales[r], bits, x[r]) for r in ranks]

    # 4. What that rounding left out is the owner's residual. The next mean will divide it by N.
    for r in ranks:
        left_out[r][r] = N * (mean[r] - means[r][r])
    return [means[r].view(-1)[:n] for r in ranks], [left_out[r].view(-1)[:n] for r in ranks]


def power_sgd_mean(g: Tensor, e: Tensor, Q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Call it on every rank. `g` is a matrix, and `Q` has a row for each of its columns.

    `Q` must be the same on all ranks. The third result is the `Q` for the next step.
    """
    _, N = rank_and_world_size()

    # 1. Add the residual, and find a few directions in which the mean is large.
    M = g + e
    total = real.all_reduce(M @ Q)
    P = orthonormal(total / N)

    # 2. Measure the rank's matrix along those directions, and average the measurements.
    own = M.T @ P
    total = real.all_reduce(own)
    Q = total / N

    # 3. P and Q stand for the mean. The residual is what lies outside P's directions.
    return P @ Q.T, M - P @ own.T, Q


@one_thread()
def simulated_power_sgd_mean(g: ByRank, e: ByRank, Q: ByRank) -> tuple[ByRank, ByRank, ByRank]:
    """`power_sgd_mean` for all ranks."""
    N = len(g)
    ranks = range(N)

    # 1. Add the residual, and find a few directions in which the mean is large.
    M = [g[r] + e[r] for r in ranks]
    total = simulated.all_reduce([M[r] @ Q[r] for r in ranks])
    P = [orthonormal(total[r] / N) for r in ranks]

    # 2. Measure the rank's matrix along those directions, and average the measurements.
    own = [M[r].T @ P[r] for r in ranks]
    total = simulated.all_reduce(own)
    Q = [total[r] / N for r in ranks]

    # 3. P and Q stand for the mean. The residual is what lies outside P's directions.
    return [P[r] @ Q[r].T for r in ranks], [M[r] - P[r] @ own[r].T for r in ranks], Q


def spread_each(values: Tensor, places: Tensor, N: int, shape: Sequence[int]) -> list[Tensor]:
    """From N top-k messages, joined end to end, the tensor that each stands for."""
    messages = zip(values.view(N, -1), places.view(N, -1), strict=True)
    return [spread(*message, shape) for message in messages]


def quantize_rows(x: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes of all the rows, joined end to end, and likewise their scales."""
    codes, scales = zip(*(quantize(row, bits) for row in x), strict=True)
    return torch.cat(codes), torch.cat(scales)


def dequantize_rows(codes: Tensor, scales: Tensor, bits: int, like: Tensor) -> Tensor:
    """Undo `quantize_rows`, into a matrix of the shape of `like`."""
    messages = zip(codes.view(len(like), -1), scales.view(len(like), -1), strict=True)
    return torch.stack([dequantize(*message, bits, like.shape[1:]) for message in messages])
