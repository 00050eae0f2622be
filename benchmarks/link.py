"""Steps on the emulated link against steps on a link that the kernel shapes, taking turns."""

from collections.abc import Callable
from functools import partial

from torch.optim import Adam

from benchmarks import namespaces
from benchmarks.contenders import Contender, ddp, ours, zero
from benchmarks.measure import medians, print_table
from benchmarks.steps import LARGE_BATCH, stepper
from course_lib import Cluster
from course_lib.experiments import take_turns
from course_lib.local_sgd import LocalSGD

RATES, H, ROUNDS, TOLERANCE = (250, 500), 2, 7, 0.15


CONTENDERS: dict[str, Contender] = {
    "DDP": partial(ddp, bucket_mb=1),
    "Zero": partial(zero, bucket_bytes=None),
    f"local SGD, h = {H}": ours(LocalSGD, Adam, schedule=H),
}

_steps: dict[str, Callable[[], None]] = {}  # on a rank


def set_up() -> None:
    _steps.update({name: stepper(LARGE_BATCH, each) for name, each in CONTENDERS.items()})
    take_turns(_steps, rounds=1, repeats=1)  # DDP rebuilds its buckets after its first step


def time_steps(cluster: Cluster, kind: str) -> dict[tuple[str, str], float]:
    times = cluster.run(_one_round)[0]
    return {(kind, name): seconds for name, seconds in times.items()}


def _one_round() -> dict[str, float]:
    return take_turns(_steps, rounds=1, repeats=H, warm_up=0)


def main() -> bool:
    if not namespaces.available():
        print("Not measured: shaping a link needs Linux, root, and iproute2's ip and tc.")
        return True
    rows, met = [], True
    for world_size in (2, 4):
        for rate in RATES:
            with (
                namespaces.shaped_cluster(world_size, rate) as shaped,
                namespaces.emulated_cluster(world_size, rate) as emulated,
            ):
                clusters = {"shaped": shaped, "emulated": emulated}
                for cluster in clusters.values():
                    cluster.run(set_up)
                times = medians(ROUNDS, *(partial(time_steps, c, k) for k, c in clusters.items()))
            cells = []
            for name in CONTENDERS:
                ratio = times["emulated", name] / times["shaped", name]
                close = abs(ratio - 1) <= TOLERANCE
                cells += [f"{ratio:.2f}× of {1e3 * times['shaped', name]:.0f} ms"]
                cells[-1] += "" if close else ": MISSED"
                met &= close
            rows.append([world_size, f"{rate} Mb/s", *cells])
    print(f"The emulated step against the shaped one. The target is within {TOLERANCE:.0%}.\n")
    print_table(["ranks", "link", *CONTENDERS], rows)
    return met
