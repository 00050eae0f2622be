"""All five methods on links that matter, against DDP with its best bucket size, on two ranks."""

from functools import partial

from torch.optim import Adam

from benchmarks import namespaces
from benchmarks.contenders import ALONE, Contender, alone, ddp, ours, zero_redundancy
from benchmarks.measure import print_table
from benchmarks.steps import LARGE_BATCH, time_steps
from course_lib.adacons import AdaCons
from course_lib.compression import Quantize
from course_lib.data_parallel import DataParallelOptimizer
from course_lib.local_sgd import LocalSGD
from course_lib.shampoo import Shampoo
from course_lib.zero import Zero

RANKS, RATES, ROUNDS, STEPS = 2, (500, 250), 9, 2
DDP_BUCKETS = (1, 2, 4)  # MiB. A layer is 1 MiB, so a smaller bucket would be the same.
REDUNDANCY = "DDP + ZeroRedundancyOptimizer"


# Shampoo takes its roots in the first step, which is not timed, and never again.
SHAMPOO = {"start_preconditioning": 1, "precondition_frequency": 10**9}
CONTENDERS: dict[str, Contender] = {
    **{f"DDP, {size} MiB buckets": partial(ddp, bucket_mb=size) for size in DDP_BUCKETS},
    ALONE: alone,
    REDUNDANCY: partial(zero_redundancy, bucket_mb=1),
    "DataParallelOptimizer, 1 MB buckets": ours(DataParallelOptimizer, Adam, bucket_bytes=10**6),
    "Zero": ours(Zero, Adam),
    "Zero(stage=1)": ours(Zero, Adam, stage=1),
    "Quantize(8)": ours(DataParallelOptimizer, Adam, compress=Quantize(8)),
    "Zero(overlap=True)": ours(Zero, Adam, overlap=True),
    "Shampoo": ours(Shampoo, **SHAMPOO),
    "Shampoo(overlap=True)": ours(Shampoo, overlap=True, **SHAMPOO),
    "AdaCons": ours(AdaCons, Adam),
    "AdaCons(overlap=True)": ours(AdaCons, Adam, overlap=True),
    f"LocalSGD, h = {STEPS}": ours(LocalSGD, Adam, schedule=STEPS),
}
TARGETS = {
    "DataParallelOptimizer, 1 MB buckets": {500: 1.05, 250: 1.05},
    "Zero": {250: 1.05},
    "Zero(stage=1)": {250: 1.05},
    "Zero(overlap=True)": {500: 1.0, 250: 0.85},
    "Quantize(8)": {250: 0.65},
    "Shampoo": {250: 1.15},
    "Shampoo(overlap=True)": {250: 1.15},
    "AdaCons(overlap=True)": {250: 1.15},
    f"Zero(overlap=True) against {REDUNDANCY}": {250: 0.75},
}


def main() -> bool:
    met = True
    model_bits = 8 * sum(p.nbytes for p in LARGE_BATCH.model().parameters())
    columns: dict[str, list[str]] = {}
    for rate in RATES:
        with namespaces.slow_cluster(RANKS, rate) as cluster:
            times = cluster.run(time_steps, LARGE_BATCH, CONTENDERS, ROUNDS, STEPS, first_steps=1)[
                0
            ]
        times["the bytes alone"] = 2 * (RANKS - 1) / RANKS * model_bits / (rate * 1e6)
        times["the limit: the larger of those two"] = max(times[ALONE], times["the bytes alone"])
        best = min(seconds for name, seconds in times.items() if name.startswith("DDP,"))
        ratios = {name: seconds / best for name, seconds in times.items()}
        ratios[list(TARGETS)[-1]] = times["Zero(overlap=True)"] / times[REDUNDANCY]
        for name, ratio in ratios.items():
            cell = f"{ratio:.2f}×" + (f" ({1e3 * times[name]:.0f} ms)" if name in times else "")
            if target := TARGETS.get(name, {}).get(rate):
                cell += f"; target {target:g}×" + ("" if ratio <= target else ": MISSED")
                met &= ratio <= target
            columns.setdefault(name, []).append(cell)
    links = map(namespaces.describe, RATES)
    print_table(["a step, against the best DDP's", *links], [[k, *v] for k, v in columns.items()])
    return met
