"""Run a demo's work on ranks: those of a `Cluster`, or those that `torchrun` has started."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from course_lib.cli.handover import run_module
from course_lib.cluster import MAX_RANKS, Cluster, group

__all__: list[str] = []

T = TypeVar("T")

_TIMEOUT_SECONDS = 600.0


def on_ranks(work: Callable[[], T], device: str, world_size: int) -> tuple[str, list[T]]:
    """The backend, and the results by rank. Under torchrun, only rank 0 gets any results.

    A ValueError is bad input, which `work` must raise on every rank. It is raised again here.
    """
    if dist.is_torchelastic_launched():
        backend = group.choose_backend(device, int(os.environ["LOCAL_WORLD_SIZE"]))
        # gloo beside NCCL spares each step a wait for the GPU, but may guess the wrong network.
        both = backend == "nccl" and "GLOO_SOCKET_IFNAME" in os.environ
        backends = "cpu:gloo,cuda:nccl" if both else backend
        group.join(device, backends, int(os.environ["LOCAL_RANK"]), _TIMEOUT_SECONDS)
        by_rank: list[Any] = [None] * dist.get_world_size() if dist.get_rank() == 0 else []
        dist.gather_object(_or_complaint(work), by_rank or None, dst=0)
        dist.barrier()
        dist.destroy_process_group()
    else:
        with Cluster(world_size, device, timeout=_TIMEOUT_SECONDS) as cluster:
            backend, by_rank = cluster.backend, cluster.run(partial(_or_complaint, work))
    for result in by_rank:
        if isinstance(result, ValueError):
            raise result
    return backend, by_rank


def start_torchrun(arguments: Sequence[str], device: str, world_size: int) -> int:
    """Become a torchrun on this machine alone, whose ranks run `demo ARGUMENTS`."""
    if world_size > MAX_RANKS and device == "cpu":
        raise ValueError(f"--nproc can be at most {MAX_RANKS} on the CPU, not {world_size}.")
    group.stay_on_loopback()
    os.environ["OMP_NUM_THREADS"] = "1"
    return run_module(
        "torch.distributed.run",  # the module behind the torchrun command
        f"--nproc-per-node={world_size}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",  # port 0 means any free one
        "--rdzv-conf=is_host=true",
        "--local-addr=127.0.0.1",
        *("-m", "--", "course_lib", "demo", *arguments),
    )


def _or_complaint(work: Callable[[], T]) -> T | ValueError:
    try:
        return work()
    except ValueError as error:
        return ValueError(str(error))
