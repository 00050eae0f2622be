"""Muon and SOAP: whole training steps against their peers under DDP, their balance, and bytes."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import namespaces
from benchmarks.contenders import LR, Contender, Pair, ours, wrap
from benchmarks.measure import judged, print_table
from benchmarks.steps import LARGE_BATCH, TRANSFORMER, sent_a_step, time_steps
from course_lib import Cluster
from course_lib.experiments import Workload, char_transformer
from course_lib.muon import Muon, hidden_matrices
from course_lib.soap import Soap

MUON_TARGETS, SOAP_TARGET = {None: 0.9, 250: 0.95}, 1  # None is loopback
DEFAULT_TARGET = 1.0  # for Muon with no overlap
BALANCE_TARGET, TRAFFIC_TARGET = 1.25, 1.05
PERIOD = 10  # SOAP's steps between refreshes, so each timing covers exactly one


def torch_muon(model: nn.Module) -> Pair:
    hidden = hidden_matrices(model)
    rest = [p for p in model.parameters() if p not in set(hidden)]
    both = [
        torch.optim.Muon(hidden, LR, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, LR, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    calls = {"step": lambda: [own.step() for own in both], "zero_grad": model.zero_grad}
    return wrap(model, bucket_mb=1), SimpleNamespace(**calls)


def peer_soap(model: nn.Module) -> Pair:
    from pytorch_optimizer import SOAP

    optimizer = SOAP(
        model.parameters(), LR, (0.95, 0.95), weight_decay=0.01, precondition_frequency=PERIOD
    )
    return wrap(model, bucket_mb=1), optimizer


# torch's Muon always iterates in bfloat16. The peer's SOAP has no blocks, so ours has none either.
MUON: dict[str, Contender] = {
    "DDP + torch.optim.Muon": torch_muon,
    "Muon": ours(Muon, ns_dtype=torch.bfloat16),
    "Muon(overlap=True)": ours(Muon, ns_dtype=torch.bfloat16, overlap=True),
}
SOAP: dict[str, Contender] = {
    "DDP + pytorch-optimizer's SOAP": peer_soap,
    "Soap(block_size=512)": ours(Soap, block_size=512),
    "the same, with overlap": ours(Soap, block_size=512, overlap=True),
    "Soap, with blocks of 128": ours(Soap),
}


def arithmetic(workload: Workload, make: Callable[[nn.Module], Any]) -> int:
    """On every rank: the operations in its optimizer's matrix products, over one period."""
    model, total = workload.model(), 0
    optimizer = make(model)
    in_place = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * a.numel() * b[-1]}
    for step in range(1, PERIOD + 2):
        batch = workload.batch(step, dist.get_rank(), dist.get_world_size())
        workload.loss(model, batch).backward()
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            optimizer.step()
        optimizer.zero_grad()
        total += counter.get_total_flops()
    return total


def main() -> bool:
    met = True
    for contenders, rounds, steps in ((MUON, 9, 2), (SOAP, 3, PERIOD)):
        rows = []
        timed = partial(
            time_steps, LARGE_BATCH, contenders, rounds, steps, warm_up=0, first_steps=2
        )
        for rate in MUON_TARGETS:
            ranks = namespaces.slow_cluster(2, rate) if rate else Cluster(2, "cpu", watch=False)
            with ranks as cluster:
                peer, *times = cluster.run(timed)[0].values()
            target = MUON_TARGETS[rate] if contenders is MUON else SOAP_TARGET
            link = namespaces.describe(rate) if rate else "loopback"
            cells = [f"{seconds / peer:.2f}×" for seconds in times]
            rows.append(
                [link, f"{1e3 * peer:.0f} ms", *cells, judged(min(times[:2]) / peer, target)]
            )
            met &= min(times[:2]) <= target * peer
            met &= times[0] <= DEFAULT_TARGET * peer or contenders is not MUON
        print_table(["a step on 2 ranks", *contenders, "with or without overlap, the better"], rows)

    rows = []
    with Cluster(4, "cpu", watch=False) as cluster:
        for name, kind in {"Muon": Muon, "Soap": Soap}.items():
            counts = cluster.run(arithmetic, char_transformer(batch_size=1), partial(kind, lr=LR))
            balance = max(counts) * len(counts) / sum(counts)
            sent = cluster.run(sent_a_step, TRANSFORMER, ours(kind))[0]
            rows.append([name, judged(balance, BALANCE_TARGET), judged(sent, TRAFFIC_TARGET)])
            met &= balance <= BALANCE_TARGET and sent <= TRAFFIC_TARGET
    print_table(
        ["4 ranks", "busiest rank's arithmetic ÷ the mean", "bytes ÷ an all-reduce's"], rows
    )
    return met
