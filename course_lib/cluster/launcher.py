"""The launcher: one clean helper process that starts, reaps and outlives all of a driver's ranks.

It imports torch once, so on Linux a rank costs only a fork. The driver itself is never forked
(autograd's threads and CUDA do not survive that), and its main module is never imported again
(so a script needs no main guard). When the driver ends, however it ends, the launcher's stdin
closes, and it kills every rank.
"""

from __future__ import annotations

import atexit
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from course_lib import torch_internals
from course_lib.cluster import rank
from course_lib.cluster.plan import Plan, exit_codes_file

__all__: list[str] = []

_ENTRY = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as me; me.serve()"


class Launcher:
    """The driver's handle on the launcher. Commands go one way, so none can be half-answered."""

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
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C and Jupyter's interrupt are for the driver alone
        )
        assert self._process.stdin is not None
        self._commands = self._process.stdin
        self._owner = os.getpid()
        atexit.register(self._quit)
        if hasattr(os, "register_at_fork"):  # a forked DataLoader worker must not hold stdin open
            os.register_at_fork(after_in_child=self._commands.close)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def tell(self, command: str, folder: Path) -> None:
        """Say "start", "report" or "stop" for the cluster in `folder`."""
        with suppress(OSError, ValueError):  # callers watch `alive`
            self._commands.write(json.dumps([command, str(folder)]).encode() + b"\n")

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()[-4000:].decode(errors="replace").strip()

    def _quit(self) -> None:
        self._commands.close()
        if self.alive:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=10)
        self._log.close()


def serve() -> None:
    """The launcher's own main loop."""
    clusters: dict[Path, list[BaseProcess]] = {}
    try:
        for line in sys.stdin:
            command, name = json.loads(line)
            folder = Path(name)
            with suppress(FileNotFoundError):  # the driver has given up on this cluster
                if command == "start":
                    _start(folder, clusters.setdefault(folder, []))
                elif command == "report":
                    _report(folder, [process.exitcode for process in clusters.get(folder, [])])
                else:
                    _report(folder, _kill(clusters.pop(folder, [])))
    finally:
        for folder, processes in clusters.items():
            _kill(processes)
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading torch would keep the driver waiting for half a second


def _start(folder: Path, processes: list[BaseProcess]) -> None:
    plan = Plan.load(folder)
    if plan.start_method == "fork":
        torch_internals.preload_compiler()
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


def _report(folder: Path, codes: list[int | None]) -> None:
    draft = folder / "draft.json"
    draft.write_text(json.dumps(codes))
    draft.replace(exit_codes_file(folder))
