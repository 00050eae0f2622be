"""A `Zero` step against PyTorch's and fairscale's: the same Adam, and 25 MiB buckets for all."""

import logging
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Adam

from benchmarks.contenders import (
    BUCKET_BYTES,
    LR,
    Contender,
    Pair,
    data_parallel,
    ddp,
    zero,
    zero_redundancy,
)
from benchmarks.measure import print_table
from benchmarks.steps import (
    LINEAR,
    TRANSFORMER,
    Task,
    prepare,
    sent_a_step,
    settings,
    steps_of,
    time_steps,
)
from course_lib import Cluster
from course_lib.cluster import current_device

TARGETS = {"DDP": 1.05, "DDP + ZeroRedundancyOptimizer": 0.9, "fairscale": 0.9}
TRAFFIC_TARGET = 1.02


def fairscale(model: nn.Module) -> Pair:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    logging.disable(logging.WARNING)
    optimizer = OSS(list(model.parameters()), Adam, lr=LR)
    options = {"reduce_buffer_size": BUCKET_BYTES // 4, "auto_refresh_trainable": False}
    wrapped = ShardedDataParallel(model, optimizer, broadcast_buffers=False, **options)
    # The optimizer's own zero_grad() would detach the gradients from their buckets. The step would
    # then be quicker, and would silently train on unreduced gradients.
    return wrapped, SimpleNamespace(step=optimizer.step, zero_grad=wrapped.zero_grad)


def fsdp2(model: nn.Module) -> Pair:
    """One group, since the model is under 25 MiB, and its weights stay whole until backward."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(current_device().type, (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return model, Adam(model.parameters(), lr=LR)


CONTENDERS: dict[str, Contender] = {
    "Zero": zero,
    "DDP": ddp,
    "DDP + ZeroRedundancyOptimizer": zero_redundancy,
    "fairscale": fairscale,
    "FSDP2": fsdp2,
    "Zero, stage 1": partial(zero, stage=1),
    "DataParallelOptimizer": data_parallel,
}


def check_same_training(task: Task, contenders: dict[str, Contender] = CONTENDERS) -> None:
    """On every rank: a contender that skips work would look fast, so all must end up like DDP."""

    def change(contender: Contender) -> torch.Tensor:
        model, optimizer = prepare(task, contender)
        step, batch = steps_of(task, model, optimizer), task.batch().to(current_device())
        dist.broadcast(batch, 0)
        before = model(batch).detach()
        for _ in range(3):
            step()
        return model(batch).detach() - before

    expected = change(ddp)
    for name, contender in contenders.items():
        if (change(contender) - expected).norm() > 1e-3 * expected.norm():
            raise AssertionError(f"{name} does not train as DDP does.")


def main() -> bool:
    columns, met = {}, True
    for device, n in settings():
        for task in (LINEAR, TRANSFORMER):
            with Cluster(n, device, watch=False) as cluster:
                cluster.run(check_same_training, task)
                times = cluster.run(time_steps, task, CONTENDERS)[0]
                on_loopback = device == "cpu"
                sent = cluster.run(sent_a_step, task, zero)[0] if on_loopback else torch.nan
            ratios = {name: times["Zero"] / seconds for name, seconds in times.items()}
            cells = [f"{1e3 * times[name]:.0f} ms ({ratios[name]:.2f}×)" for name in times]
            columns[f"{task.name}, {n} {device} ranks"] = [*cells, f"{sent:.3f}×"]
            met &= all(ratios[name] <= most for name, most in TARGETS.items())
            met &= not sent > TRAFFIC_TARGET
    names = [*CONTENDERS, "Zero's bytes against 2Ψ(N−1)/N"]
    targets = [*map(TARGETS.get, CONTENDERS), TRAFFIC_TARGET]
    limits = [f"≤ {target:g}×" if target else "" for target in targets]
    rows = list(zip(names, *columns.values(), limits, strict=True))
    print_table(["step (Zero's ratio to it)", *columns, "target"], rows)
    if not met:
        print("A target was MISSED.")
    return met
