"""An `AdaCons` step against DDP's, in time and in bytes on the loopback interface."""

from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.contenders import LR, Contender, Pair, ddp, wrap
from benchmarks.measure import print_table
from benchmarks.steps import LINEAR, sent_a_step, settings, time_steps
from course_lib import Cluster
from course_lib.adacons import AdaCons

TIME_TARGET, BYTES_TARGET = 1.2, 1.02


def ours(model: nn.Module, exchange: Any, hook: bool = False) -> Pair:
    model = wrap(model) if hook else model
    return model, AdaCons(model, torch.optim.Adam, exchange=exchange, lr=LR)


CONTENDERS: dict[str, Contender] = {
    "DDP": ddp,
    '"one_pass"': partial(ours, exchange="one_pass"),
    '"two_pass"': partial(ours, exchange="two_pass"),
    '"two_pass", as DDP\'s hook': partial(ours, exchange="two_pass", hook=True),
}


def main() -> bool:
    rows, met = [], True
    for device, n in settings():
        with Cluster(n, device, watch=False) as cluster:
            times = cluster.run(time_steps, LINEAR, CONTENDERS)[0]
            sent = {
                name: cluster.run(sent_a_step, LINEAR, each)[0] if device == "cpu" else torch.nan
                for name, each in CONTENDERS.items()
            }
        for name in CONTENDERS:
            time, traffic = times[name] / times["DDP"], sent[name] / sent["DDP"]
            goal = ""
            if name == '"one_pass"':
                hit = time <= TIME_TARGET and not traffic > BYTES_TARGET
                goal, met = (
                    f"≤ {TIME_TARGET}×, ≤ {BYTES_TARGET}×" + ": MISSED" * (not hit),
                    met & hit,
                )
            step = f"{1e3 * times[name]:.0f} ms ({time:.2f}×)"
            rows.append([f"{n} {device}", name, step, f"{traffic:.3f}×", goal])
    print_table(["ranks", "", "step", "bytes", "target"], rows)
    return met
