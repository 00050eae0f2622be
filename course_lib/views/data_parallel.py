"""Pictures and widgets for lesson 02."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from course_lib.collectives import simulated
from course_lib.experiments.checking.report import counted
from course_lib.optimizers import fill_buckets
from course_lib.views.toolkit.catalogue import tensors_of
from course_lib.views.toolkit.grids import grid
from course_lib.views.toolkit.picture import Picture, format_bytes
from course_lib.views.toolkit.timelines import COMMUNICATE, Span, timeline
from course_lib.views.toolkit.widgets import Explorer, choice, scale, slider

__all__ = ["draw_overlap", "overlap_explorer", "split_explorer"]

Gradient = Callable[[Tensor, Tensor], Tensor]

_MODEL, _RANKS = "GPT-2-sized transformer", 8
_FORWARD_MS, _BACKWARD_MS = 50.0, 100.0


def split_explorer(gradient: Gradient, x: Tensor, y: Tensor) -> Explorer:
    """Two ranks share a batch unevenly. `gradient(x, y)` is that of the mean loss on a batch."""
    return Explorer(
        partial(draw_split, gradient, x, y),
        first=slider("on rank 0", 1, len(x) - 1, len(x) // 2),
        combine=choice("combine by", ["mean", "sum", "weighted mean"], "mean"),
    )


def draw_split(gradient: Gradient, x: Tensor, y: Tensor, first: int, combine: str) -> Picture:
    counts = [first, len(x) - first]
    g = [gradient(*batch) for batch in zip(x.split(counts), y.split(counts), strict=True)]
    weights = {"mean": [0.5] * 2, "sum": [1.0] * 2, "weighted mean": [n / len(x) for n in counts]}
    combined = simulated.all_reduce([c * own for c, own in zip(weights[combine], g, strict=True)])
    whole = gradient(x, y)
    same = torch.allclose(combined[0], whole, atol=1e-5)
    panels = {"own gradient": g, combine: combined, "one large batch": [whole] * 2}
    return grid(
        {"examples": list(torch.tensor(counts))}
        | {name: [t.double().round(decimals=2) for t in panel] for name, panel in panels.items()},
        caption="They are equal." if same else "They differ.",
    )


def overlap_explorer() -> Explorer:
    """One modelled step of data parallel, for any bucket size and network."""
    sizes = [0, 1e6, 5e6, 25e6, 100e6, 250e6, 1e9]
    return Explorer(
        draw_overlap,
        bucket_bytes=scale("bucket", [(format_bytes(size), size) for size in sizes], 25e6),
        bandwidth=scale("bandwidth", [(f"{n} GB/s", n * 1e9) for n in (1, 3, 10, 30, 100)], 10e9),
        latency_ms=scale("latency", [(f"{n} ms", n) for n in (0.01, 0.1, 0.3, 1, 3)], 1),
    )


def draw_overlap(bucket_bytes: float, bandwidth: float = 10e9, latency_ms: float = 1) -> Picture:
    """A step in which each bucket's all-reduce starts once it is full and the network is free."""
    tensors = list(tensors_of(_MODEL).values())
    buckets = [sum(tensors[i].nbytes for i in b) for b in fill_buckets(tensors, bucket_bytes)]
    sends = _schedule(buckets, bandwidth, latency_ms)
    computed, finished = _FORWARD_MS + _BACKWARD_MS, sends[-1].end
    compute = [Span(0, _FORWARD_MS, "forward"), Span(_FORWARD_MS, computed, "backward")]
    return timeline(
        {"computing": compute, "sending": sends},
        f"{counted(len(buckets), 'all-reduce')}: a step takes {finished:.0f} ms (modelled)",
        f"The network is busy for {sum(s.end - s.start for s in sends):.0f} ms, and the rank waits "
        f"for {finished - computed:.0f} ms of that.",
        end=max(320, 100 * -(-finished // 100) * (finished > 320)),
    )


def _schedule(buckets: Sequence[int], bandwidth: float, latency_ms: float) -> list[Span]:
    """Backward is taken to spend the same time on every byte of the gradient."""
    spans, free = [], 0.0
    for size, done in zip(buckets, accumulate(buckets), strict=True):
        start = max(free, _FORWARD_MS + _BACKWARD_MS * done / sum(buckets))
        free = start + latency_ms + 1000 * 2 * size * (_RANKS - 1) / _RANKS / bandwidth
        spans.append(Span(start, free, format_bytes(size), COMMUNICATE))
    return spans
