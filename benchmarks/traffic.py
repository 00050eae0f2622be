"""The bytes that the trace records, against those that the loopback interface counts."""

import statistics

import psutil
import torch
import torch.distributed as dist

from benchmarks.measure import print_table
from course_lib import Cluster
from course_lib.collectives import Algorithm, Trace, real

ELEMENTS = 4_000_003  # 16 MB of float32, which no number of ranks here divides
ROUNDS, TOLERANCE = 5, 0.02


def loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return next(counters[name].bytes_sent for name in ("lo", "lo0") if name in counters)


def call(name: str, collectives: Algorithm) -> Trace:
    x = torch.ones(ELEMENTS // dist.get_world_size() if name == "all_gather" else ELEMENTS)
    with Trace() as trace:
        getattr(real, name)(x, collectives=collectives)
    return trace


def measure(cluster: Cluster, name: str, collectives: Algorithm) -> tuple[int, float]:
    """All ranks' bytes, traced and counted. The counter also sees the rest of this machine."""
    counted = []
    for _ in range(ROUNDS):
        before = loopback_bytes()
        traces = cluster.run(call, name, collectives)
        counted.append(loopback_bytes() - before)
    return Trace.merge(traces).total_bytes, statistics.median(counted)


def main() -> bool:
    rows, met = [], True
    for world_size in (2, 4):
        with Cluster(world_size, "cpu") as cluster:
            for name in real.__all__:
                traced, ordered = measure(cluster, name, "ordered")
                _, native = measure(cluster, name, "native")
                close = abs(ordered / traced - 1) <= TOLERANCE
                met &= close
                ratios = (
                    f"{ordered / traced:.3f}×{'' if close else ': MISSED'}",
                    f"{native / traced:.3f}×",
                )
                rows.append([name, world_size, f"{traced / 1e6:.1f} MB", *ratios])
    print_table(["collective", "ranks", "traced", 'counted, "ordered"', 'counted, "native"'], rows)
    return met
