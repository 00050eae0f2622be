"""What watching adds to a training step: a watched cluster and an unwatched one take turns."""

import statistics
import time
from collections.abc import Callable

import torch.distributed as dist

from benchmarks.contenders import Contender, data_parallel, ddp, zero
from benchmarks.measure import against, print_table
from benchmarks.steps import LINEAR, WARM_UP, stepper
from course_lib import Cluster

TARGET = 1.05
# Two sets of processes differ by a few per cent whatever they run, so use several pairs.
PAIRS, ROUNDS, STEPS = 5, 12, 3
CONTENDERS = {"Zero": zero, "DataParallelOptimizer": data_parallel, "DDP": ddp}

_steps: list[Callable[[], None]] = []  # on a rank


def set_up(contender: Contender) -> None:
    _steps[:] = [stepper(LINEAR, contender)]
    for _ in range(WARM_UP):
        _steps[0]()


def time_step() -> float:
    _steps[0]()  # untimed: the other cluster has had the caches
    dist.barrier()
    started = time.perf_counter()
    for _ in range(STEPS):
        _steps[0]()
    dist.barrier()
    return (time.perf_counter() - started) / STEPS


def measure(world_size: int, contender: Contender) -> list[tuple[float, float]]:
    """(unwatched, watched) seconds for each round."""
    rounds = []
    for _ in range(PAIRS):
        with Cluster(world_size, "cpu", watch=False) as off, Cluster(world_size, "cpu") as on:
            for cluster in (off, on):
                cluster.run(set_up, contender)
            for number in range(ROUNDS):
                order = (on, off) if number % 2 else (off, on)
                times = {cluster: cluster.run(time_step)[0] for cluster in order}
                rounds.append((times[off], times[on]))
    return rounds


def main() -> bool:
    rows, met = [], True
    for world_size in (2, 4):
        for name, contender in CONTENDERS.items():
            rounds = measure(world_size, contender)
            off, on = (
                f"{1000 * statistics.median(side):.1f} ms" for side in zip(*rounds, strict=True)
            )
            low, ratio, high = statistics.quantiles(on / off for off, on in rounds)
            spread = f"{low:.3f} to {high:.3f}"
            rows.append(
                [name, world_size, off, on, f"{ratio:.3f}×", spread, against(ratio, TARGET)]
            )
            met &= ratio <= TARGET
    print_table(["", "ranks", "unwatched", "watched", "median ratio", "quartiles", "target"], rows)
    return met
