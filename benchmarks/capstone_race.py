"""The five methods on the character transformer: four simulated ranks, each method tuned."""

from functools import partial

from benchmarks.measure import print_table
from benchmarks.sweeps import SEEDS, spread, tune
from course_lib.experiments import METHODS, WARM_UP, Method, char_transformer, train_simulated
from course_lib.local_sgd import lr_curve

RANKS, STEPS = 4, 120


def final_loss(method: Method, peak: float, seed: int) -> float:
    workload, lr = char_transformer(48, 2, seed=seed), lr_curve("cosine", peak, STEPS, WARM_UP)
    make, steps = method.at(peak).simulated(STEPS), range(1, STEPS + 1)
    return train_simulated(workload, make, RANKS, steps, lr=lr, keep_states=False)[0].losses[-1]


def main() -> bool:
    table, met = [], True
    for name, method in METHODS.items():
        if name == "zero":  # data parallel's arithmetic, in other places
            continue
        peak = tune(partial(final_loss, method), method.peak)
        losses = [final_loss(method, peak, seed) for seed in SEEDS]
        table.append([method.label, peak, spread(losses)])
        met &= peak == method.peak
    print_table(["method", "peak lr", "final held-out loss"], table)
    if not met:
        print("MISSED: METHODS does not have these learning rates.")
    return met
