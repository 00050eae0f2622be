"""Run the demo under torchrun, so that it ends and fails just as it does on a `Cluster`.

Left to itself, torchrun turns every failure into exit code 1 and a page of its own traceback, and
its ranks outlive it when it is killed.
"""

import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence

from course_lib.cluster import MAX_RANKS, ClusterError, group
from course_lib.cluster.errors import describe_exit

_LAUNCHER = "COURSE_TORCHRUN_PID"  # set for the ranks of `demo --torchrun`
# Python and native libraries exit with 1 when they crash, so a rank has its own code for this.
_MISMATCH = 41
_ERROR = 2  # the rank has printed its message


def start(arguments: Sequence[str], device: str, world_size: int) -> int:
    """Be a torchrun on this machine alone, whose ranks run `demo ARGUMENTS`."""
    from torch.distributed import run  # the module behind the torchrun command
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if world_size > MAX_RANKS and device == "cpu":
        raise ValueError(f"--nproc can be at most {MAX_RANKS} on the CPU, not {world_size}.")
    group.stay_on_loopback()
    os.environ.update({"OMP_NUM_THREADS": "1", _LAUNCHER: str(os.getpid())})
    logging.disable(logging.ERROR)  # torchrun logs each rank that fails, and each that it stops
    with tempfile.TemporaryDirectory(prefix="course-torchrun-") as logs:
        options = [
            f"--nproc-per-node={world_size}",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",  # port 0 means any free one
            "--rdzv-conf=is_host=true",
            "--local-addr=127.0.0.1",
            f"--log-dir={logs}",
            # Ctrl-C is left to raise KeyboardInterrupt here. torchrun then ends the ranks with
            # SIGTERM, which is silent, where SIGINT would make each of them print a traceback.
            "--signals-to-handle=SIGTERM",
        ]
        try:
            run.run(run.parse_args([*options, "-m", "--", "course_lib", "demo", *arguments]))
        except SignalException as signal:
            return 128 + signal.sigval
        except ChildFailedError as error:
            return _exit_code({rank: failure.exitcode for rank, failure in error.failures.items()})
    return 0


def as_rank(demo: Callable[[], int]) -> int:
    """Run `demo` in a process that any torchrun has started, and end when that torchrun does."""
    if sys.platform != "win32":  # where a process keeps its parent's id after the parent has died
        launcher = int(os.environ.get(_LAUNCHER) or os.getppid())
        threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()
    code = demo()
    return _MISMATCH if code == 1 and _LAUNCHER in os.environ else code


def _end_with(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(_ERROR)


def _exit_code(by_rank: dict[int, int]) -> int:
    """The ranks that failed by themselves come first, and then those that torchrun stopped."""
    if _ERROR in by_rank.values():
        return _ERROR
    if _MISMATCH in by_rank.values():
        return 1
    rank, code = next(iter(by_rank.items()))
    raise ClusterError(f"Rank {rank} {describe_exit(code)}.")
