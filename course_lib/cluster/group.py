"""A rank's process group: which backend and device, joining it, and cutting it off."""

import gc
import os
import socket
import stat
import sys
import weakref
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from course_lib import gpus
from course_lib.commands import course_command

LOOPBACK = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
_device = torch.device("cpu")


def current_device() -> torch.device:
    """On a rank, the device that its tensors belong on. Anywhere else, the CPU."""
    return _device


def choose_device(device: str | torch.device | None) -> str:
    """torch's name for "cpu", "gpu" or "cuda". None means $COURSE_DEVICE, or else the CPU."""
    source = "COURSE_DEVICE" if device is None else "device"
    name = os.environ.get("COURSE_DEVICE") or "cpu" if device is None else str(device)
    if name == "cpu":
        return name
    if name not in ("gpu", gpus.gpu_type()):
        raise ValueError(
            f'{source} must be "cpu" or "{gpus.gpu_type()}", not {name!r}. '
            "To choose among GPUs, set CUDA_VISIBLE_DEVICES."
        )
    if problem := gpus.gpu_problem():
        raise ValueError(
            f'{source} is "{name}", but that cannot work here. {problem} Use "cpu" meanwhile, '
            "which runs the same code. To see what this machine has, run: "
            + course_command("doctor")
        )
    return gpus.gpu_type()


def choose_backend(device: str, local_ranks: int) -> str:
    """NCCL if each rank on this machine gets a GPU of its own, and otherwise gloo.

    $COURSE_BACKEND overrules that for GPU ranks. CPU ranks always use gloo, since NCCL takes only
    a GPU's tensors.
    """
    asked, theirs = os.environ.get("COURSE_BACKEND", ""), gpus.gpu_backend()
    if asked not in ("", theirs, "gloo"):
        raise ValueError(
            f'COURSE_BACKEND must be "{theirs}" or "gloo", not {asked!r}. Unset it to use '
            f"{theirs.upper()} when each rank has a GPU of its own, and gloo otherwise."
        )
    if device == "cpu":
        return "gloo"
    if asked == theirs and not dist.is_backend_available(theirs):
        raise ValueError(
            f'COURSE_BACKEND is "{theirs}", but torch {torch.__version__} was built without '
            f"{theirs.upper()}. Unset it to use gloo."
        )
    can_use_theirs = gpus.gpu_count() >= local_ranks and dist.is_backend_available(theirs)
    return asked or (theirs if can_use_theirs else "gloo")


def stay_on_loopback(unless_chosen: bool = False) -> None:
    """Keep the backends off the network, and from looking up a hostname that may not resolve."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = (unless_chosen and os.environ.get(name)) or LOOPBACK


def join(device: str, backend: str, local_rank: int, timeout: float, **rendezvous: Any) -> None:
    """Take a device and join the default process group, as one single-threaded rank."""
    global _device
    torch.set_num_threads(1)
    if os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE"):
        stay_on_loopback(unless_chosen=True)
    if device == "cpu":
        gpus.hide_gpus(unless_chosen=True)  # so that CPU ranks can still be given one
    else:
        _device = gpus.use_gpu(local_rank)
    if backend != "gloo":
        gpus.let_ranks_share_gpus(local_rank)
        rendezvous["device_id"] = _device
        # With gloo beside it, small messages need not wait for the GPU. But between machines,
        # gloo may guess the wrong network unless it is told.
        if "GLOO_SOCKET_IFNAME" in os.environ:
            backend = f"cpu:gloo,{device}:{backend}"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **rendezvous)


def leave() -> bool:
    """Destroy all process groups. Return whether the user still has one, or an object that does."""
    if not dist.is_initialized():
        return False
    world, made_subgroups = weakref.ref(dist.group.WORLD), dist.get_pg_count() > 1
    dist.destroy_process_group()
    gc.collect()
    return made_subgroups or world() is not None


def open_sockets() -> set[tuple[int, int]]:
    """This process's sockets as (descriptor, inode), where the system can list them."""
    found = set()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                found.add((int(name), status.st_ino))
    return found


def sever(sockets: set[tuple[int, int]]) -> None:
    """Shut down those of `sockets` that are still connected.

    gloo ignores signals and `ProcessGroup.abort()`. Losing its connections is the one thing that
    makes a blocked collective raise, and so frees a rank without killing it. That holds on Linux.
    On macOS and Windows gloo uses libuv, where the call stays blocked and the rank is restarted.
    """
    for descriptor, _ in sockets & open_sockets():
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.getpeername()  # raises for gloo's listening socket, which must stay whole
            connection.shutdown(socket.SHUT_RDWR)
