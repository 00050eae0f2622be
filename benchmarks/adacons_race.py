"""AdaCons against two baselines: the authors' regression, with its oracle and without."""

import statistics
from functools import partial

from benchmarks import shipping
from benchmarks.measure import print_table
from benchmarks.sweeps import SEEDS, linear_decay, spread, tune
from course_lib.experiments.data.regression import METHODS, Regression
from course_lib.threads import one_thread

RANKS, UPDATES, POINTS = 32, 500, 50
REACH = 4  # of the tuning, since the regression has two basins, far apart
TARGET = 1000  # times below averaging, at 32 ranks with the oracle's step


def regression(method: str, lr: float | None, seed: int) -> list[float]:
    rate = linear_decay(lr, UPDATES) if lr else None
    return Regression(RANKS, seed=seed).train(method, UPDATES, rate)


# For each experiment, where to start tuning the mean's rate and the others'. An oracle needs none.
EXPERIMENTS = {"oracle step, 32 ranks": None, "tuned step, 32 ranks": (0.004, 32)}


def final_loss(method: str, lr: float, seed: int) -> float:
    return regression(method, lr, seed)[-1]


@one_thread()
def main() -> bool:
    rows, table, final = [], [], {}
    for name, first in EXPERIMENTS.items():
        cells = []
        for method in METHODS:
            lr = first and tune(partial(final_loss, method), first[method != "mean"], REACH)
            curves = [regression(method, lr, seed) for seed in SEEDS]
            every = len(curves[0]) // POINTS
            row = {"experiment": name, "method": method, "lr": lr, "every": every}
            rows.append(row | {"losses": [curve[every - 1 :: every] for curve in curves]})
            final[name, method] = statistics.median(curve[-1] for curve in curves)
            cells.append(spread([curve[-1] for curve in curves]))
        table.append([name, *cells])
    print_table(["final loss", *METHODS], table)
    shipping.save("adacons_race", rows)
    at_32 = {method: final["oracle step, 32 ranks", method] for method in METHODS}
    gain = at_32["mean"] / max(at_32["published"], at_32["inverse"])
    print(
        f"At 32 ranks the worse un-sort ends {gain:.2g}× below the mean; the target is {TARGET}×."
    )
    return gain >= TARGET
