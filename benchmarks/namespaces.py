"""Ranks on links that the kernel shapes: each in a network namespace, with its rate held by `tc`.

It needs Linux, root and iproute2. A bridge in one more namespace joins the ranks, so the machine's
own network is never touched.
"""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import psutil
import torch.distributed as dist

from course_lib import Cluster
from course_lib.collectives.cost import Link

_CLONE_NEWNET = 0x40000000
_BUCKET = "burst 128kb limit 32mb"  # the queue is long enough that no packet is dropped


@functools.cache
def available() -> bool:
    if not (shutil.which("ip") and shutil.which("tc") and os.geteuid() == 0):
        return False
    try:  # root in a container may still be refused
        with _namespace("trial"):
            return True
    except subprocess.CalledProcessError:
        return False


@contextmanager
def shaped_cluster(world_size: int, megabits: int, ranks_per_node: int = 1) -> Iterator[Cluster]:
    """A cluster in which each node, which is a namespace, can send so many megabits a second."""
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace("switch"))
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        nodes = range(world_size // ranks_per_node)
        names = [stack.enter_context(_namespace(f"node{node}")) for node in nodes]
        for r, name in enumerate(names):
            _run(f"ip -n {name} link set lo up")  # over which a node's own ranks talk
            _run(f"ip -n {name} link add eth0 up type veth peer name port{r} netns {switch}")
            _run(f"ip -n {switch} link set port{r} master bridge0 up")
            _run(f"ip -n {name} address add 10.0.0.{r + 1}/24 dev eth0")
            _run(f"tc -n {name} qdisc add dev eth0 root tbf rate {megabits}mbit {_BUCKET}")
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        cluster = stack.enter_context(Cluster(world_size, "cpu", watch=False))
        by_rank = [name for name in names for _ in range(ranks_per_node)]
        cluster.run(_move_in, by_rank, Path(folder) / "store")
        yield cluster


def emulated_cluster(world_size: int, megabits: int) -> Cluster:
    return Cluster(world_size, "cpu", watch=False, link=Link(0, megabits * 1e6 / 8))


def slow_cluster(world_size: int, megabits: int) -> AbstractContextManager[Cluster]:
    """A shaped cluster where that can be had, and otherwise an emulated one."""
    return (shaped_cluster if available() else emulated_cluster)(world_size, megabits)


def describe(megabits: int) -> str:
    """The link of a `slow_cluster`."""
    return f"{megabits} Mb/s, {'shaped by tc' if available() else 'emulated'}"


def bytes_sent() -> int:
    """On a rank: all that has left its node, as the kernel counts it."""
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


@contextmanager
def _namespace(role: str) -> Iterator[str]:
    name = f"rank-by-rank-{os.getpid()}-{role}"
    _run(f"ip netns add {name}")
    try:
        yield name
    finally:
        _run(f"ip netns delete {name}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _move_in(names: list[str], store: Path) -> None:
    """On a rank: make the process group again, in its namespace. Older sockets stay outside."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    with Path("/run/netns", names[rank]).open("rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"Could not enter the namespace {names[rank]}")
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=len(names))
