"""Memory that all of a cluster's ranks share, where each says what it is about to send.

A rank writes its claim, and then reads the others' claims about the same call. Of two ranks that
disagree, the later one must therefore see the earlier, and can stay out of the call. So gloo is
never handed two calls that do not fit, and no rank has to wait for the check.
"""

import mmap
import pickle
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

# A claim is one 64-bit word, so that it cannot be read half written: a key, then a value. A later
# claim may take its slot. That call then goes unchecked, which is never a false alarm.
_SLOTS = 8192
_KEY, _VALUE = ((1 << 39) - 1) << 24, (1 << 24) - 1
_NOTE_BYTES = 2048


def create(folder: Path, world_size: int) -> None:
    _file(folder).write_bytes(bytes(world_size * (_NOTE_BYTES + 8 * _SLOTS)))


def read_note(folder: Path, rank: int) -> Any:
    """The last thing that a rank noted, which outlives it. None if there is nothing whole."""
    with suppress(Exception), _file(folder).open("rb") as file:
        file.seek(rank * _NOTE_BYTES)
        return pickle.loads(file.read(_NOTE_BYTES))
    return None


class Board:
    """One rank's view. A key is the hash of a tuple of integers, and so the same on every rank."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._rank, self._width = rank, world_size
        with _file(folder).open("r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self._note = memory[rank * _NOTE_BYTES : (rank + 1) * _NOTE_BYTES]
        self._words = memory[world_size * _NOTE_BYTES :].cast("q")
        self._fence = threading.Lock()
        for slot in range(_SLOTS):  # take the pages now, or they would look like a slow leak
            self._words[slot * world_size + rank] = 0

    def claim(self, key: int, value: int) -> bool:
        """Say that call `key` is `value` here. Return False if a rank has said otherwise."""
        row, key_bits = key % _SLOTS * self._width, key & _KEY
        mine = key_bits | value & _VALUE
        with self._fence:  # releasing a lock keeps the processor from reading before it writes
            self._words[row + self._rank] = mine
        for word in self._words[row : row + self._width]:
            if word != mine and word & _KEY == key_bits:
                return False
        return True

    def withdraw(self, key: int) -> None:
        self._words[key % _SLOTS * self._width + self._rank] = 0

    def has_claimed(self, rank: int, key: int) -> bool:
        return self._words[key % _SLOTS * self._width + rank] & _KEY == key & _KEY

    def note(self, pickled: bytes) -> None:
        if len(pickled) <= _NOTE_BYTES:
            self._note[: len(pickled)] = pickled


def _file(folder: Path) -> Path:
    return folder / "board"
