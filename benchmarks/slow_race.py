"""How much sooner each method reaches data parallel's final loss, on a link that it waits for.

A seed's goal is the held-out loss with which data parallel ends a schedule of `STEPS`. Some methods
need more steps, so all get a schedule twice as long, and stop at the goal. So does data parallel,
which gets there earlier that way. The link makes it wait for nine tenths of its time.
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
from course_lib.experiments import Point, Race, char_transformer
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
        "HSDP": (partial(ZERO, ranks_per_node=2), 0.02),
        "two levels": (partial(DILOCO, optimizer_class=ZERO, ranks_per_node=2), 0.02),
    },
}


def race(n: int, racer: Racer, lr: float, seed: int, steps: int, **settings: Any) -> Point:
    """Where it ends. A turn ends at a merge, so no fragment travels while the clock is stopped."""
    settings = {"turns": steps // (H // 2), "ranks_per_node": n, **CLIPPED, **settings}
    workload, racers = (
        char_transformer(48, 1, batch_size=16, seed=seed),
        {"": partial(racer, lr=lr)},
    )
    return Race(workload, racers, 2 * n, steps, decay="cosine", **settings).run().curves[""][-1]


def tuned(n: int, name: str, steps: int) -> float:
    racer, first = RACERS[n][name]
    return tune(lambda lr, seed: race(n, racer, lr, seed, steps, turns=1).loss, first)


def run(n: int) -> list[dict[str, Any]]:
    rates, short = (
        {name: tuned(n, name, 2 * STEPS) for name in RACERS[n]},
        tuned(n, BASELINE, STEPS),
    )
    goals = [race(n, DATA_PARALLEL, short, seed, STEPS) for seed in SEEDS]
    alone = [race(n, partial(LOCAL, schedule=STEPS), short, seed, STEPS) for seed in SEEDS]
    computing, free = (statistics.median(end.seconds for end in own) for own in (alone, goals))
    crossing = goals[0].sent * n / (2 * n - 1)  # of a rank's 2n − 1 peers, n are in the other node
    link = Link(0, crossing / (computing / (1 - WAITING) - free))

    rows = []
    for seed, goal in zip(SEEDS, goals, strict=True):
        ends = {
            name: race(n, RACERS[n][name][0], lr, seed, 2 * STEPS, link=link, stop_at=goal.loss)
            for name, lr in rates.items()
        }
        baseline = ends[BASELINE]
        waits = 1 - computing / STEPS * baseline.step / baseline.seconds
        for name, end in ends.items():
            row = {"ranks_per_node": n, "method": name, "lr": rates[name], "seed": seed}
            row |= {"step": end.step, "loss": end.loss, "goal": goal.loss, "seconds": end.seconds}
            row |= {"sooner": baseline.seconds / end.seconds if end.loss <= goal.loss else None}
            rows.append(row | {"bandwidth": link.bandwidth, "waits": waits})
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
