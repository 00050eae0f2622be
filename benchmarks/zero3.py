"""`Zero(stage=3)` against PyTorch's FSDP2, with a unit for each layer: time, memory and bytes."""

from functools import partial

import torch.distributed as dist
from torch import nn
from torch.optim import Adam

from benchmarks import namespaces, resident
from benchmarks.contenders import LR, Contender, Pair, ddp, ours
from benchmarks.measure import judged, print_table
from benchmarks.steps import LARGE_BATCH, Task, sent_a_step, stepper, time_steps
from benchmarks.zero import check_same_training
from course_lib.zero import Zero

TIME_TARGET, PEAK_TARGET, TRAFFIC_TARGET = 0.7, 1, 1.02
ROUNDS, STEPS = 5, 2


def fsdp2(model: nn.Module) -> Pair:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in [*(layer for layer in model.children() if isinstance(layer, nn.Linear)), model]:
        fully_shard(unit, mesh=mesh)
    return model, Adam(model.parameters(), lr=LR)


CONTENDERS: dict[str, Contender] = {
    "FSDP2": fsdp2,
    "Zero(stage=3)": ours(Zero, Adam, stage=3),
    "prefetch=0": ours(Zero, Adam, stage=3, prefetch=0),
    "prefetch=2": ours(Zero, Adam, stage=3, prefetch=2),
    "DDP": lambda model: ddp(model, bucket_mb=1),
}


def peak_of(task: Task, contender: Contender) -> int:
    """On a new rank: what building the model and taking three steps add to its resident memory."""
    tiny = Task("", lambda: nn.Sequential(nn.Linear(512, 2), nn.Linear(2, 2)), task.batch)
    stepper(tiny, contender)()  # this imports what a step needs
    with resident.Growth() as growth:
        step = stepper(task, contender)
        for _ in range(3):
            step()
    return growth.peak


def main() -> bool:
    met, rows = True, []
    timed = partial(time_steps, LARGE_BATCH, CONTENDERS, ROUNDS, STEPS, first_steps=1)
    for n in (2, 4):
        for rate in (500, 250):
            with namespaces.slow_cluster(n, rate) as cluster:
                times = cluster.run(timed)[0]
            ratios = {name: seconds / times["FSDP2"] for name, seconds in times.items()}
            cells = {name: f"{ratio:.2f}×" for name, ratio in ratios.items()}
            cells["FSDP2"] = f"{1e3 * times['FSDP2']:.0f} ms"
            cells["Zero(stage=3)"] = judged(ratios["Zero(stage=3)"], TIME_TARGET)
            rows.append([f"{n} ranks, {namespaces.describe(rate)}", *cells.values()])
            met &= ratios["Zero(stage=3)"] <= TIME_TARGET
    print_table(["a step", *CONTENDERS], rows)

    rows = []
    for n in (2, 4):
        peaks, sent = [], []
        for contender in (CONTENDERS["Zero(stage=3)"], fsdp2):
            with resident.cluster(n) as cluster:
                peaks.append(max(cluster.run(peak_of, LARGE_BATCH, contender)))
                sent.append(cluster.run(sent_a_step, LARGE_BATCH, contender, 3)[0] * 2 / 3)
                cluster.run(check_same_training, LARGE_BATCH, {"it": contender})
        peak = f"{peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB"
        ratio = judged(peaks[0] / peaks[1], PEAK_TARGET)
        rows.append([str(n), peak, ratio, judged(sent[0], TRAFFIC_TARGET), f"{sent[1]:.2f}×"])
        met &= peaks[0] <= PEAK_TARGET * peaks[1] and sent[0] <= TRAFFIC_TARGET
    bytes_ = "our bytes against 3Ψ(N−1)/N"
    print_table(["ranks", "peak, ours and FSDP2's", "ratio", bytes_, "FSDP2's bytes"], rows)
    return met
