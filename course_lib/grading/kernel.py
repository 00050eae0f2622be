"""A Jupyter kernel that runs code against a time limit."""

import subprocess
import sys
import time
from pathlib import Path
from queue import Empty
from typing import Any, NamedTuple

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

GRACE_SECONDS, START_SECONDS = 10, 120


class Outcome(NamedTuple):
    status: str  # "ok", "error", "timed out" or "crashed"
    error: str = ""  # the exception's type and message


class Kernel:
    """A kernel of this very Python, whose output is thrown away."""

    def __init__(self, folder: Path) -> None:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager = KernelManager()
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        self.manager.start_kernel(cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.client: Any = self.manager.blocking_client()
        self.usable = True
        try:
            self.client.start_channels(iopub=False, stdin=False, hb=False)
            if self.run("pass", START_SECONDS).status != "ok":
                raise OSError("A Jupyter kernel would not start.")
        except BaseException:  # Ctrl-C too
            self.close()
            raise

    def run(self, code: str, seconds: float) -> Outcome:
        if not self.usable or seconds <= 0:
            return Outcome("timed out" if self.manager.is_alive() else "crashed")
        self.client.execute(code, allow_stdin=False, stop_on_error=False)
        if outcome := self._wait(seconds):
            return outcome
        self.manager.interrupt_kernel()
        self.usable = (self._wait(GRACE_SECONDS) or Outcome("timed out")).status in ("ok", "error")
        return Outcome("timed out")

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def _wait(self, seconds: float) -> Outcome | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                reply = self.client.get_shell_msg(timeout=0.2)["content"]
            except Empty:
                if not self.manager.is_alive():
                    self.usable = False
                    return Outcome("crashed")
                continue
            if reply["status"] == "ok":
                return Outcome("ok")
            return Outcome("error", f"{reply.get('ename')}: {reply.get('evalue')}")
        return None
