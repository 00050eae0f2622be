"""What torch's `clip_grad_norm_` costs on a sharded `.grad`, against the optimizer's own."""

from functools import partial
from types import SimpleNamespace

from torch import nn
from torch.optim import Adam

from benchmarks.contenders import LR, Pair
from benchmarks.measure import judged, print_table
from benchmarks.steps import LINEAR, TRANSFORMER, time_steps
from course_lib import Cluster
from course_lib.zero import Zero

TARGET = 1.05


def clipping(model: nn.Module, with_torchs: bool) -> Pair:
    optimizer = Zero(model, Adam, lr=LR)
    torchs = partial(nn.utils.clip_grad_norm_, list(model.parameters()))

    def step() -> None:
        torchs(0.1) if with_torchs else optimizer.clip_grad_norm_(0.1)
        optimizer.step()

    return model, SimpleNamespace(step=step, zero_grad=optimizer.zero_grad)


def main() -> bool:
    ways = {name: partial(clipping, with_torchs=name == "torch") for name in ("ours", "torch")}
    with Cluster(2, "cpu", watch=False) as cluster:
        times = {t.name: cluster.run(time_steps, t, ways)[0] for t in (LINEAR, TRANSFORMER)}
    ratios = {name: own["torch"] / own["ours"] for name, own in times.items()}
    rows = [[name, judged(ratio, TARGET)] for name, ratio in ratios.items()]
    print_table(["2 ranks", "a step with torch's clipping, against one with Zero's"], rows)
    return max(ratios.values()) <= TARGET
