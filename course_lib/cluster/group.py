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

from course_lib.commands import course_command
from course_lib.gpus import gpu_problem

_LOOPBACK = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
NO_GPUS = "-1"  # for CUDA_VISIBLE_DEVICES; on Windows an empty value would unset the variable
_device = torch.device("cpu")


def current_device() -> torch.device:
    """On a rank, the device that its tensors belong on. Anywhere else, the CPU."""
    return _device


def choose_device(device: str | torch.device | None) -> str:
    """Check a request for "cpu" or "cuda". None means $COURSE_DEVICE, or else the CPU."""
    source = "COURSE_DEVICE" if device is None else "device"
    name = os.environ.get("COURSE_DEVICE") or "cpu" if device is None else str(device)
    if name not in ("cpu", "cuda"):
        raise ValueError(
            f'{source} must be "cpu" or "cuda", not {name!r}. '
            "To choose among GPUs, set CUDA_VISIBLE_DEVICES."
        )
    if name == "cuda" and (problem := gpu_problem()):
        raise ValueError(
            f'{source} is "cuda", but that cannot work here. {problem} Use "cpu" meanwhile, which '
            f"runs the same code. To see what this machine has, run: {course_command('doctor')}"
        )
    return name


def choose_backend(device: str, local_ranks: int) -> str:
    """NCCL if each rank on this machine gets a GPU of its own, and otherwise gloo.

    $COURSE_BACKEND overrules that for GPU ranks. CPU ranks always use gloo, since NCCL takes only
    CUDA tensors.
    """
    asked = os.environ.get("COURSE_BACKEND", "")
    if asked not in ("", "nccl", "gloo"):
        raise ValueError(
            f'COURSE_BACKEND must be "nccl" or "gloo", not {asked!r}. Unset it to use NCCL when '
            "each rank has a GPU of its own, and gloo otherwise."
        )
    if device != "cuda":
        return "gloo"
    if asked == "nccl" and not dist.is_nccl_available():
        raise ValueError(
            f'COURSE_BACKEND is "nccl", but torch {torch.__version__} was built without NCCL. '
            "Unset it to use gloo."
        )
    own_gpus = torch.cuda.device_count() >= local_ranks
    return asked or ("nccl" if own_gpus and dist.is_nccl_available() else "gloo")


def stay_on_loopback() -> None:
    """Keep the backends off the network, and from looking up a hostname that may not resolve."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _LOOPBACK


def join(device: str, backend: str, local_rank: int, timeout: float, **rendezvous: Any) -> None:
    """Take a device and join the default process group, as one single-threaded rank."""
    global _device
    torch.set_num_threads(1)
    if device == "cuda":
        _device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(_device)
        # TF32 keeps 10 bits of each factor, far too few to match a simulation on the CPU.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        if "nccl" in backend:
            _let_nccl_share_gpus(local_rank)
    else:
        # Adam asks CUDA whether a stream is capturing, which may take a context on the first GPU.
        # A user who has chosen GPUs keeps them, so that CPU ranks can still be given one.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", NO_GPUS)
    dist.init_process_group(
        backend,
        timeout=timedelta(seconds=timeout),
        device_id=_device if "nccl" in backend else None,
        **rendezvous,
    )


def _let_nccl_share_gpus(local_rank: int) -> None:
    """NCCL refuses two ranks on one GPU of one host, so give each rank a host id of its own.

    They then talk through sockets, which is slow. Ranks with their own GPUs are left alone.
    """
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "1")
    if int(local_ranks) > torch.cuda.device_count():
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{local_rank}"
        if os.environ.get("WORLD_SIZE") == local_ranks:  # all ranks are on this machine
            os.environ.setdefault("NCCL_SOCKET_IFNAME", _LOOPBACK)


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
