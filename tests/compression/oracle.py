"""The three compressors from their formulas, in one process and with nothing of the library's."""

import math

import torch


def compressed_means(compress, g, kept):
    """`g` is [rank][tensor]. Returns each tensor's mean, and what to pass as `kept` next time."""
    dtype = torch.promote_types(g[0][0].dtype, torch.float32)
    g = [[own.detach().to(dtype).contiguous() for own in tensors] for tensors in g]
    if type(compress).__name__ == "Quantize":
        flat = [torch.cat([own.flatten() for own in tensors]) for tensors in g]
        mean, kept = quantized(flat, compress, kept)
        parts = mean.split([own.numel() for own in g[0]])
        return [part.view(own.shape) for part, own in zip(parts, g[0], strict=True)], kept
    one = {"TopK": top_k, "PowerSGD": power_sgd}[type(compress).__name__]
    by_tensor = zip(zip(*g, strict=True), kept or [None] * len(g[0]), strict=True)
    means, kept = zip(*(one(same, compress, own) for same, own in by_tensor), strict=True)
    return list(means), list(kept)


def mixed(compress, kept, factor, other=None):
    """What is kept for one tensor, with its residuals times `factor`, plus those of `other`."""
    name = type(compress).__name__
    if name == "Quantize":
        return [own * factor + more for own, more in zip(kept, other or (0, 0), strict=True)]
    (own,), (more,) = kept, other or [None]
    if name == "TopK":
        return [own * factor + (0 if more is None else more)]
    return [own and (own[0] * factor + (more[0] if more else 0), own[1])]


def top_k(g, compress, e):
    x = torch.stack(g).flatten().view(len(g), -1) + (0 if e is None else e)
    places = x.abs().topk(math.ceil(compress.fraction * x.shape[1] - 1e-9)).indices
    sent = torch.zeros_like(x).scatter(1, places, x.gather(1, places))
    return sent.mean(dim=0).view(g[0].shape), (x - sent) * compress.error_feedback


def rounded(x, bits):
    top, runs = 2 ** (bits - 1) - 1, []
    for run in x.split(256):
        scale = run.abs().max() / top
        runs.append((run / scale).round() * scale if scale else run)
    return torch.cat(runs)


def quantized(g, compress, kept):
    """Each sender has a residual, e, and so has each owner, d."""
    N, n = len(g), len(g[0])
    e, d = kept or (0, 0)
    x = torch.nn.functional.pad(torch.stack(g), (0, -n % N)).view(N, N, -1) + e
    sent = x.clone()
    for r in range(N):
        for owner in set(range(N)) - {r}:
            sent[r, owner] = rounded(x[r, owner], compress.bits)
    mean = sent.mean(dim=0) + d
    result = torch.stack([rounded(chunk, compress.bits) for chunk in mean])
    return result.flatten()[:n], (x - sent, mean - result) if compress.error_feedback else None


def power_sgd(g, compress, kept):
    r, shape = compress.matrix_rank, g[0].shape
    if len(shape) < 2 or (shape[0] + shape[1:].numel()) * r >= shape.numel():
        return torch.stack(g).mean(dim=0), None
    M = torch.stack(g).flatten(2)
    generator = torch.Generator().manual_seed(0)
    e, Q = kept or (0, torch.randn(M.shape[2], r, generator=generator, dtype=torch.float64))
    M = M + e
    P = (M @ Q.to(M)).mean(dim=0)
    if not M.any():
        return torch.zeros_like(M[0]).view(shape), kept
    for i in range(r):  # Gram-Schmidt, as in the paper
        P[:, i] -= P[:, :i] @ (P[:, :i].T @ P[:, i])
        P[:, i] /= P[:, i].norm()
    Q = (M.mT @ P).mean(dim=0)
    return (P @ Q.T).view(shape), ((M - P @ (P.T @ M)) * compress.error_feedback, Q)
