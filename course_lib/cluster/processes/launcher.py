"""The launcher: one clean helper process that starts, reaps and outlives all of a driver's ranks.

It imports torch once, so on Linux a rank costs only a fork. The driver itself is never forked
(autograd's threads and CUDA do not survive that), and its main module is never imported again
(so a script needs no main guard). When the driver ends, however it ends, the launcher's stdin
closes, and it kills every rank.

It reports on the ranks through a pipe, and writes no file. So a full disk cannot end it, which
would end every cluster, and the driver never reads a report that is being replaced.
"""

from __future__ import annotations

import atexit
import gc
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any, NamedTuple

from course_lib import torch_internals
from course_lib.cluster.processes import rank
from course_lib.cluster.processes.plan import Plan

# Collecting garbage would be a quarter of the time to import torch, so that waits for `_start`.
_ENTRY = (
    f"import gc, sys; gc.disable(); sys.path[:] = sys.argv[1:]; import {__name__} as me; me.serve()"
)


class Report(NamedTuple):
    """The launcher's answer to a command."""

    exit_codes: list[int | None]  # by rank; None for one that is alive
    error: str = ""  # why the ranks could not all be started


class Launcher:
    """The driver's handle on the launcher. A thread reads the reports, so no interrupt cuts one."""

    _shared: Launcher | None = None

    @classmethod
    def shared(cls) -> Launcher:
        if cls._shared is None or not cls._shared.alive:
            cls._shared = cls()
        return cls._shared

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - open for the launcher's whole life
        self._process = subprocess.Popen(
            [sys.executable, "-c", _ENTRY, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C and Jupyter's interrupt are for the driver alone
        )
        assert self._process.stdin is not None
        self._commands = self._process.stdin
        self._owner = os.getpid()
        self.reports: dict[Path, Report] = {}  # the latest for each cluster, by its folder
        self._reader = threading.Thread(target=self._read, args=[self._process.stdout], daemon=True)
        self._reader.start()
        atexit.register(self._quit)
        if hasattr(os, "register_at_fork"):  # a forked DataLoader worker must not hold stdin open
            os.register_at_fork(after_in_child=self._commands.close)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    @property
    def can_report(self) -> bool:
        """Garbage collection can stop a cluster on any thread, even the one that reads reports."""
        return self.alive and threading.current_thread() is not self._reader

    def tell(self, command: str, folder: Path) -> None:
        """Say "start", "report" or "stop" for the cluster in `folder`."""
        with suppress(OSError, ValueError):  # callers watch `alive`
            self._commands.write(json.dumps([command, str(folder)]).encode() + b"\n")

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()[-4000:].decode(errors="replace").strip()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with suppress(ValueError, TypeError):  # something that an import printed
                    name, codes, error = json.loads(line)
                    self.reports[Path(name)] = Report(codes, error)

    def _quit(self) -> None:
        self._commands.close()
        if self.alive:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=10)
        self._log.close()


def serve() -> None:
    """The launcher's own main loop."""
    clusters: dict[Path, list[BaseProcess]] = {}
    errors: dict[Path, str] = {}
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever else is printed goes to the log
    try:
        for line in sys.stdin:
            command, name = json.loads(line)
            folder = Path(name)
            if command == "start":
                try:
                    _start(folder, clusters.setdefault(folder, []))
                except OSError as error:  # one cluster's trouble must not end the others
                    errors[folder] = f"{type(error).__name__}: {error}"
            elif command == "report":
                codes = [process.exitcode for process in clusters.get(folder, [])]
                _report(pipe, name, Report(codes, errors.get(folder, "")))
            else:
                _report(pipe, name, Report(_kill(clusters.pop(folder, [])), errors.pop(folder, "")))
    finally:
        for folder, processes in clusters.items():
            _kill(processes)
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading torch would keep the driver waiting for half a second


def _start(folder: Path, processes: list[BaseProcess]) -> None:
    plan = Plan.load(folder)
    if plan.start_method == "fork":
        torch_internals.preload_compiler()
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    context: Any = multiprocessing.get_context(plan.start_method)
    for number in range(plan.world_size):
        process = context.Process(target=rank.main, args=(folder, number))
        process.start()
        processes.append(process)


def _kill(processes: list[BaseProcess]) -> list[int | None]:
    """Kill the ranks and their own children. A rank that was already dying keeps its own code."""
    for process in processes:
        if hasattr(os, "killpg") and process.pid:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    for process in processes:
        process.join(timeout=10)
    return [process.exitcode for process in processes]


def _report(pipe: IO[bytes], name: str, report: Report) -> None:
    with suppress(OSError):  # the driver has gone, and stdin is about to say so
        pipe.write(b"\n" + json.dumps([name, *report]).encode() + b"\n")
        pipe.flush()
