"""Shared memory in which each rank notes when the bytes of each of its calls will have arrived.

A receiver must wait for the sender's link, and not for its own. The ranks share a machine, and so
a clock, so the sender can simply write the time down.
"""

import mmap
import struct
from pathlib import Path

_ENTRY = struct.Struct("qd")  # a call's key, and a time
_SLOTS = 2**16  # for each rank: far more than the calls that are in flight at once


class Arrivals:
    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._rank, size = rank, world_size * _SLOTS * _ENTRY.size
        with (folder / "arrivals").open("a+b") as file:
            if file.tell() < size:
                file.truncate(size)
            self._memory = mmap.mmap(file.fileno(), size)

    def post(self, key: int, time: float) -> None:
        _ENTRY.pack_into(self._memory, self._place(self._rank, key), key, time)

    def read(self, rank: int, key: int) -> float:
        """0 if that rank has not made the call, as when a broadcast's source has run ahead."""
        found, time = _ENTRY.unpack_from(self._memory, self._place(rank, key))
        return time if found == key else 0.0

    def _place(self, rank: int, key: int) -> int:
        return (rank * _SLOTS + key % _SLOTS) * _ENTRY.size
