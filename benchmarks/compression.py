"""Compression, streaming and two levels: a step's time on a slow link, and the bytes sent."""

import statistics
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.optim import SGD, Adam

from benchmarks import namespaces
from benchmarks.contenders import ALONE, Contender, Pair, alone, ddp, ours
from benchmarks.measure import print_table
from benchmarks.steps import LARGE_BATCH, LINEAR, stepper, time_steps
from benchmarks.traffic import TOLERANCE, loopback_bytes
from course_lib import Cluster
from course_lib.collectives import Trace
from course_lib.compression import PowerSGD, Quantize, TopK
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.local_sgd import LocalSGD
from course_lib.zero import Zero

RATE, H = 250, 16
HOOK, STREAMING = "DDP + PyTorch's PowerSGD hook", f"streaming DiLoCo, h = {H}"
DILOCO = {"schedule": H, "outer": partial(SGD, lr=0.7, momentum=0.9, nesterov=True)}
ZERO = partial(Zero, optimizer_class=Adam)


def ddp_with_hook(model: nn.Module) -> Pair:
    wrapper, optimizer = ddp(model)
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)  # type: ignore[operator]
    return wrapper, optimizer


COMPRESSED: dict[str, Contender] = {
    "PowerSGD(4)": ours(DataParallelOptimizer, Adam, compress=PowerSGD(4)),
    "TopK(0.01)": ours(DataParallelOptimizer, Adam, compress=TopK(0.01)),
    "Quantize(8)": ours(DataParallelOptimizer, Adam, compress=Quantize(8)),
    "Quantize(4)": ours(DataParallelOptimizer, Adam, compress=Quantize(4)),
}
IN_ROUNDS: dict[str, Contender] = {
    ALONE: alone,
    f"DiLoCo, h = {H}": ours(LocalSGD, Adam, **DILOCO),
    STREAMING: ours(LocalSGD, Adam, fragments=4, delay=2, **DILOCO),
}


def speed() -> bool:
    timed = partial(time_steps, LARGE_BATCH, warm_up=0)
    with namespaces.slow_cluster(2, RATE) as cluster:
        peers = {HOOK: ddp_with_hook, "DDP, 2 MiB buckets": partial(ddp, bucket_mb=2), ALONE: alone}
        # The hook begins to compress in its third step.
        steps = cluster.run(timed, peers | COMPRESSED, rounds=15, repeats=2, first_steps=3)[0]
        # Whole rounds, so that every sync is in the mean.
        rounds = cluster.run(timed, IN_ROUNDS, rounds=5, repeats=H)[0]
    met = True
    for times, peer, ours_, target in (
        (steps, HOOK, "PowerSGD(4)", 1),
        (rounds, ALONE, STREAMING, 1.1),
    ):
        rows = []
        for name, seconds in times.items():
            ratio, goal = seconds / times[peer], f"; target {target:g}×" * (name == ours_)
            missed = bool(goal) and ratio > target
            met &= not missed
            rows.append(
                [name, f"{1e3 * seconds:.0f} ms", f"{ratio:.2f}×{goal}{': MISSED' * missed}"]
            )
        print_table([namespaces.describe(RATE), "a step", f"against {peer}"], rows)
    return met


def count(contender: Contender, steps: int, counter: Any) -> tuple[Trace, float]:
    """On every rank: the trace of so many steps, and the median of what `counter` gains in them."""
    step, counted = stepper(LINEAR, contender), []
    for _ in range(3):
        dist.barrier()
        before = counter()
        dist.barrier()
        with Trace() as trace:
            for _ in range(steps):
                step()
        dist.barrier()
        counted.append(counter() - before)
    return trace, statistics.median(counted)


def traffic() -> bool:
    short = DILOCO | {"schedule": 4}
    contenders = {
        **{name: own for name, own in COMPRESSED.items() if name != "PowerSGD(4)"},  # too short
        "PowerSGD(32)": ours(DataParallelOptimizer, Adam, compress=PowerSGD(32)),
        "streaming DiLoCo": ours(LocalSGD, Adam, fragments=2, delay=1, **short),
        "the same, 4 bits": ours(
            LocalSGD, Adam, fragments=2, delay=1, compress=Quantize(4), **short
        ),
        "Zero(ranks_per_node=2)": ours(Zero, Adam, ranks_per_node=2),
        "LocalSGD around Zero": ours(LocalSGD, ZERO, ranks_per_node=2, **short),
    }
    rows, met = [], True
    with Cluster(4, "cpu") as cluster:
        for name, contender in contenders.items():
            traces, counted = zip(*cluster.run(count, contender, 4, loopback_bytes), strict=True)
            traced = Trace.merge(traces).total_bytes
            met &= (close := abs(counted[0] / traced - 1) <= TOLERANCE)
            ratio = f"{counted[0] / traced:.3f}×{'' if close else ': MISSED'}"
            rows.append([name, f"{traced / 1e6:.1f} MB", ratio])
    print_table(["4 steps on 4 ranks", "traced", "counted on loopback"], rows)
    return met


def between_nodes() -> bool:
    if not namespaces.available():
        print("Counting the bytes between nodes needs network namespaces.")
        return True
    whole, rows, met = sum(p.nbytes for p in LINEAR.model().parameters()), [], True
    for nodes, n in ((2, 1), (2, 2), (2, 3), (4, 2)):
        contenders = [
            (ours(LocalSGD, ZERO, ranks_per_node=n, **DILOCO | {"schedule": 2}), 2),
            (ours(Zero, Adam, ranks_per_node=n), 1),
            (ours(Zero, Adam), 1),
        ]
        with namespaces.shaped_cluster(nodes * n, 10_000, n) as cluster:
            results = [cluster.run(count, *own, namespaces.bytes_sent) for own in contenders]
        ratios = [sum(c for _, c in own[::n]) / (2 * (nodes - 1) * whole) for own in results]
        met &= (close := max(ratios[:2]) <= 1 + TOLERANCE)
        rows.append([f"{nodes} × {n}{'' if close else ': MISSED'}", *(f"{r:.3f}×" for r in ratios)])
    header = ["LocalSGD around Zero, a round", "HSDP, a step", "flat Zero, a step"]
    print_table(["nodes × ranks: against one all-reduce among the nodes", *header], rows)
    return met


def main() -> bool:
    return all([speed(), traffic(), between_nodes()])
