"""What `bucket_bytes` buys at ZeRO stage 2: the peak of gradient memory, and a step's time."""

from functools import partial

import torch

from benchmarks.contenders import ddp, zero
from benchmarks.measure import print_table
from benchmarks.steps import LINEAR, TRANSFORMER, Task, prepare, time_steps
from course_lib import Cluster
from course_lib.memory import Allocations
from course_lib.optimizers.layouts.sharded import default_bucket_bytes
from course_lib.views.toolkit.picture import format_bytes

RANKS, DEFAULT_TARGET = 4, 1.15
SIZES = [0, 250_000, 1_000_000, 4_000_000, 8_000_000, 25_000_000]


def memory(task: Task, bucket_bytes: int | None) -> tuple[int, int]:
    """On every rank: the peak of what backward allocates, and the optimizer's state."""
    model, optimizer = prepare(task, partial(zero, bucket_bytes=bucket_bytes))
    loss = model(task.batch()).square().mean()
    with Allocations() as made:
        loss.backward()
    optimizer.step()
    return made.peak, optimizer.memory()["state"]


def main() -> bool:
    met = True
    for task in (LINEAR, TRANSFORMER):
        sizes = [p.nbytes for p in task.model().parameters()]
        psi, default = sum(sizes), default_bucket_bytes(sum(sizes))
        buckets = sorted([*SIZES, default])
        contenders = {str(size): partial(zero, bucket_bytes=size) for size in buckets}
        with Cluster(RANKS, "cpu", watch=False) as cluster:
            times = cluster.run(time_steps, task, {**contenders, "DDP": ddp})[0]
            held = {size: torch.tensor(cluster.run(memory, task, size)).amax(0) for size in buckets}
        table = []
        for size in buckets:
            (peak, state), time = held[size].tolist(), times[str(size)] / times["DDP"]
            bound, share = psi / RANKS + 4 * size + max(sizes), state / (2 * psi / RANKS)
            met &= time <= DEFAULT_TARGET or size != default
            met &= share <= 1.02 and (peak <= bound or (task, size) != (LINEAR, 1_000_000))
            name = format_bytes(size) + (" (default)" if size == default else "")
            cells = [format_bytes(peak), format_bytes(bound), f"{share:.4f}×", f"{time:.2f}×"]
            table.append([name, *cells])
        print(f"{task.name}, whose gradient is {format_bytes(psi)}, on {RANKS} ranks\n")
        bound_name = "Ψ/N + 4 buckets + largest tensor"
        print_table(["bucket", "peak", bound_name, "state against 1/N", "time against DDP"], table)
    return met
