"""How much sooner each method reaches data parallel's final loss, on a link that it waits for.

The link is chosen so that data parallel waits for nine tenths of its time. Every other method gets
a schedule twice as long, and stops as soon as its held-out loss is as low as that seed's goal.
"""

import statistics
from functools import partial
from typing import Any

from torch.optim import AdamW

from benchmarks import shipping
from benchmarks.lesson_races import CLIPPED, DATA_PARALLEL, LOCAL, OUTER, Racer
from benchmarks.measure import print_table
from benchmarks.sweeps import SEEDS, spread, tune
from course_lib.collectives.cost import Link
from course_lib.compression import PowerSGD, Quantize, TopK
from course_lib.experiments import Race, char_transformer
from course_lib.zero import Zero

STEPS, H, WAITING, TARGET = 160, 16, 0.9, 4
BASELINE = "data parallel"
DILOCO = partial(LOCAL, schedule=H, outer=OUTER)
STREAMING = partial(DILOCO, fragments=2, delay=4, keep_local=0.5)
ZERO = partial(Zero, optimizer_class=AdamW)
# By the ranks in each of two nodes: the racers, each with the rate at which its tuning starts.
RACERS: dict[int, dict[str, tuple[Racer, float]]] = {
    1: {
        BASELINE: (DATA_PARALLEL, 0.02),
        "top-k, 1%": (partial(DATA_PARALLEL, compress=TopK(0.01)), 0.005),
        "top-k, 10%": (partial(DATA_PARALLEL, compress=TopK(0.1)), 0.01),
        "8 bits": (partial(DATA_PARALLEL, compress=Quantize(8)), 0.02),
        "4 bits": (partial(DATA_PARALLEL, compress=Quantize(4)), 0.02),
        "PowerSGD": (partial(DATA_PARALLEL, compress=PowerSGD(4)), 0.01),
        "DiLoCo": (DILOCO, 0.02),
        "streaming DiLoCo": (STREAMING, 0.02),
        "streaming DiLoCo, 4 bits": (partial(STREAMING, compress=Quantize(4)), 0.02),
    },
    2: {
        BASELINE: (DATA_PARALLEL, 0.02),
        "ZeRO-2 in nodes": (partial(ZERO, ranks_per_node=2), 0.02),
        "two levels": (partial(DILOCO, optimizer_class=ZERO, ranks_per_node=2), 0.02),
    },
}


def race(n: int, name: str, lr: float, seed: int, **settings: Any) -> Race:
    """A turn ends at a merge, so that no fragment travels while the clock is stopped."""
    is_exact = name in (BASELINE, "ZeRO-2 in nodes")  # it takes the baseline's very steps
    steps, racers = STEPS if is_exact else 2 * STEPS, {name: partial(RACERS[n][name][0], lr=lr)}
    settings = {"turns": steps // (H // 2), "ranks_per_node": n, **CLIPPED, **settings}
    workload = char_transformer(48, 1, batch_size=16, seed=seed)
    return Race(workload, racers, 2 * n, steps, decay="cosine", **settings).run()


def final_loss(n: int, name: str, lr: float, seed: int) -> float:
    return race(n, name, lr, seed, turns=1).curves[name][-1].loss


def run(n: int) -> list[dict[str, Any]]:
    rates = {name: tune(partial(final_loss, n, name), lr) for name, (_, lr) in RACERS[n].items()}
    free = [race(n, BASELINE, rates[BASELINE], seed).curves[BASELINE][-1] for seed in SEEDS[:3]]
    computing = statistics.median(end.seconds for end in free)
    crossing = free[0].sent * n / (2 * n - 1)  # of a rank's 2n − 1 peers, n are in the other node
    link = Link(0, crossing / (computing * WAITING / (1 - WAITING)))

    rows = []
    for seed in SEEDS:
        goal = race(n, BASELINE, rates[BASELINE], seed, link=link).curves[BASELINE][-1]
        bar = goal.loss + 1e-3  # ZeRO adds in another order, and rounding must not decide
        for name, lr in rates.items():
            end = goal
            if name != BASELINE:
                stop_at = bar if name == "ZeRO-2 in nodes" else goal.loss
                end = race(n, name, lr, seed, link=link, stop_at=stop_at).curves[name][-1]
            row = {"ranks_per_node": n, "method": name, "lr": lr, "seed": seed, "step": end.step}
            row |= {"loss": end.loss, "goal": goal.loss, "seconds": end.seconds}
            row |= {"sooner": goal.seconds / end.seconds if end.loss <= bar else None}
            rows.append(row | {"bandwidth": link.bandwidth, "waits": 1 - computing / goal.seconds})
    return rows


def report(rows: list[dict[str, Any]]) -> bool:
    table, best = [], 0.0
    for name in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == name]
        sooner = [row["sooner"] for row in own if row["sooner"]]
        best = max(best, statistics.median([row["sooner"] or 0 for row in own]))
        columns = (spread([row[key] for row in own]) for key in ("step", "loss", "seconds"))
        reached = f"{len(sooner)} of {len(own)}"
        table.append([name, own[0]["lr"], reached, *columns, spread(sooner) if sooner else "never"])
    print(
        f"Two nodes of {rows[0]['ranks_per_node']}, at {8e-6 * rows[0]['bandwidth']:.1f} Mb/s. "
        f"Data parallel waits for {spread([row['waits'] for row in rows])} of its time.\n"
    )
    print_table(["method", "peak lr", "reached", "step", "loss", "seconds", "times sooner"], table)
    return best >= TARGET


def main() -> bool:
    by_size = [run(n) for n in RACERS]
    shipping.save("slow_race", [row for rows in by_size for row in rows])
    return max(map(report, by_size))
