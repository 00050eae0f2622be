"""Keep gloo's socket threads from wasting the cores that ranks share.

Such a thread spins while another thread holds a connection's lock, as an optimizer's does while it
sends. If a message wakes it and it takes that very thread's core, it spins for a whole time slice.
With no cores to spare, that was two fifths of a `Zero` step on loopback.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path


def stop_preempting() -> None:
    """On Linux, make a socket thread that wakes take a free core, or else wait for its turn."""
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # it may have ended, and a container may forbid this
                if (thread / "comm").read_bytes() == b"gloo_tcp_loop\n":
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
