"""What saving and loading add to a rank's resident memory, for 101 million parameters."""

import tempfile
from collections.abc import Callable

import torch

from benchmarks import resident
from benchmarks.measure import judged, print_table
from course_lib.experiments import deep_linear
from course_lib.optimizers import load, save
from course_lib.zero import Zero

RANKS, TARGET = 4, 1


def measure(folder: str, stage: int, layers: int, width: int) -> tuple[int, dict[str, int]]:
    """On every rank: its share of the state, and how far each call raises its memory."""
    model = deep_linear(layers, width)
    optimizer = Zero(model, torch.optim.Adam, stage)

    def step() -> None:
        model(torch.randn(2, width)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    calls: dict[str, Callable[[], object]] = {
        "a step": step,
        "save": lambda: save(folder, model, optimizer),
        "load": lambda: load(folder, model, optimizer),
        "state_dict(all_ranks=True)": lambda: optimizer.state_dict(all_ranks=True),
    }
    peaks = {}
    for name, call in calls.items():
        with resident.Growth() as growth:
            call()
        peaks[name] = growth.peak
    return optimizer.memory()["state"], peaks


def main() -> bool:
    rows, met = [], True
    for stage in (2, 3):
        with resident.cluster(RANKS) as cluster, tempfile.TemporaryDirectory() as folder:
            cluster.run(measure, folder, stage, 2, 8)  # this imports what the calls need
            shares, by_rank = zip(*cluster.run(measure, folder, stage, 96, 1024), strict=True)
        ratios = {name: max(own[name] for own in by_rank) / shares[0] for name in by_rank[0]}
        added = max(ratios["save"], ratios["load"]) - ratios["a step"]
        cells = [f"{ratio:.2f}×" for ratio in ratios.values()]
        rows.append([stage, f"{shares[0] / 1e6:.0f} MB", *cells, judged(added, TARGET)])
        met &= added <= TARGET
    last = "what save and load add to a step's peak"
    print_table(["stage", "a rank's share of the state", *ratios, last], rows)
    return met
