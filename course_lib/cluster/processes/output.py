"""Follow what the ranks print during a call, and show it labelled and in rank order.

Ranks print to files, which catch C++ and child processes too, never block the writer, and outlive a
crash. A preview is shown live and is then replaced by the whole output, so that what a notebook
stores is the same on every run.
"""

import codecs
import os
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from course_lib.cluster.processes.plan import STREAMS, output_file

_READ_BYTES = 1 << 20  # at a time, so that a flood cannot keep the driver from its other work
_LONGEST_LINE = 10_000
_KEPT_LINES = 250  # from each end of one rank's output, in a notebook
_PREVIEW_LINES = 5


def notebook_shell() -> Any:
    """The IPython shell if this process is a notebook's kernel, else None. Imports nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def follow(folder: Path, world_size: int) -> "Printer":
    """Start following the ranks' output. Call `update()` now and then, and `finish()` last."""
    feeds = [_Feed(folder, rank, stream) for stream in STREAMS for rank in range(world_size)]
    return _NotebookPrinter(feeds) if notebook_shell() else Printer(feeds)


def discard(folder: Path, world_size: int) -> None:
    """Drop what the ranks have printed so far."""
    for stream in STREAMS:
        for rank in range(world_size):
            _Feed(folder, rank, stream).clear()


class _Feed:
    """One rank's stdout or stderr, as labelled lines."""

    def __init__(self, folder: Path, rank: int, stream: str) -> None:
        self.rank, self.stream = rank, stream
        self.path = output_file(folder, rank, stream)
        self.offset = 0
        self.unfinished = ""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def unread(self) -> int:
        with suppress(OSError):
            return self.path.stat().st_size - self.offset
        return 0

    def read(self) -> list[str]:
        """The next finished lines."""
        if self.unread() <= 0:
            return []
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(_READ_BYTES)
        self.offset += len(data)
        *lines, rest = (self.unfinished + self.decoder.decode(data)).split("\n")
        self.unfinished = rest[rest.rstrip("\r").rfind("\r") + 1 :]
        return [self.label(line) for line in lines]

    def progress(self) -> list[str]:
        """The line that is still being written, such as a progress bar, if there is one."""
        return [self.label(self.unfinished)] if self.unfinished.strip() else []

    def label(self, line: str) -> str:
        visible = line.rstrip("\r").rpartition("\r")[2]
        return f"[rank {self.rank}] {visible}"

    def clear(self) -> None:
        with suppress(OSError):
            os.truncate(self.path, 0)


class Printer:
    """For a terminal: whatever is new is printed at each update, in rank order."""

    def __init__(self, feeds: list[_Feed]) -> None:
        self.feeds = feeds
        self.status = ""

    def update(self, warning: str = "") -> None:
        """Show what is new. The warning, like a progress bar, stays only while the call runs."""
        for feed in self.feeds:
            self.take(feed, feed.read())
        self.show_progress(warning)

    def finish(self) -> None:
        for feed in self.feeds:
            for _ in range(-(-feed.unread() // _READ_BYTES)):
                self.take(feed, feed.read())
            self.take(feed, feed.progress())
            if feed.offset:
                feed.clear()
        self._set_status("")

    def take(self, feed: _Feed, lines: list[str]) -> None:
        if lines:
            self._set_status("")
            print(*lines, sep="\n", file=getattr(sys, feed.stream), flush=True)

    def show_progress(self, warning: str) -> None:
        if sys.stderr.isatty():
            bars = (line for feed in self.feeds for line in feed.progress())
            self._set_status(next(bars, warning))

    def _set_status(self, line: str) -> None:
        if line != self.status:
            print(f"\r{' ' * len(self.status)}\r{line}", end="", file=sys.stderr, flush=True)
            self.status = line


class _NotebookPrinter(Printer):
    """For a notebook: a live preview of all ranks, replaced at the end by the whole output.

    What stays in the notebook is then the same however the ranks' prints happened to interleave.
    """

    def __init__(self, feeds: list[_Feed]) -> None:
        super().__init__(feeds)
        self.first: dict[_Feed, list[str]] = {feed: [] for feed in feeds}
        self.last: dict[_Feed, deque[str]] = {feed: deque(maxlen=_KEPT_LINES) for feed in feeds}
        self.counts = dict.fromkeys(feeds, 0)
        self.preview = ""
        self.pane: Any = None

    def take(self, feed: _Feed, lines: list[str]) -> None:
        lines = [s if len(s) <= _LONGEST_LINE else f"{s[:_LONGEST_LINE]} …" for s in lines]
        room = _KEPT_LINES - len(self.first[feed])
        self.first[feed] += lines[:room]
        self.last[feed] += lines[room:]
        self.counts[feed] += len(lines)

    def show_progress(self, warning: str) -> None:
        from IPython.display import display

        lines = [
            line[:200]
            for feed in sorted(self.feeds, key=lambda feed: feed.rank)
            for line in [*self._kept(feed), *feed.progress()][-_PREVIEW_LINES:]
        ]
        preview = "\n".join([*lines, f"{warning} Press ■ to stop."] if warning else lines)
        if preview != self.preview:
            # The pane starts and ends empty, and so leaves nothing for nbval to compare.
            self.pane = self.pane or display({}, raw=True, display_id=True)
            self.pane.update({"text/plain": preview}, raw=True)
            self.preview = preview

    def finish(self) -> None:
        super().finish()
        if self.pane:
            self.pane.update({}, raw=True)
        for feed in self.feeds:
            super().take(feed, self._kept(feed))

    def _kept(self, feed: _Feed) -> list[str]:
        left_out = self.counts[feed] - len(self.first[feed]) - len(self.last[feed])
        gap = [feed.label(f"… {left_out:,} lines left out …")] if left_out else []
        return [*self.first[feed], *gap, *self.last[feed]]
