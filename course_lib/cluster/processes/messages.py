"""Messages between the driver and a rank: length-prefixed pickles on a loopback socket."""

import pickle
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from course_lib.cluster.errors import Failure
from course_lib.cluster.limits.settings import Limits
from course_lib.cluster.watch.status import Tally

# A rank opens with the cluster's secret and its own number. Nothing is unpickled before that.
HELLO = struct.Struct("!32sI")
_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Join:
    """Leave the process group, if there is one, and join a new one through this file."""

    store: str


@dataclass(frozen=True)
class Call:
    """Run a packed `(fn, args, kwargs)`, with the driver's directory and import path."""

    packed: bytes
    directory: str
    import_path: list[str]
    timed: bool  # False for a push or a pull, which leaves the last call's timeline in place
    limits: Limits


@dataclass(frozen=True)
class Received:
    """A rank's word that a `Call` has reached it, which a rank that is stopped never gives.

    A small call fits in the socket's buffer, so nothing else tells a paused rank from a busy one.
    """


@dataclass(frozen=True)
class Abort:
    """Give up the running call, even from inside a collective."""


@dataclass(frozen=True)
class Inspect:
    """Answer at once with a `Status`, even during a call."""

    about: int | tuple[int, int] | None = None  # one call: its key, or its group and its number


@dataclass(frozen=True)
class SendLog:
    """Answer at once with the `Log` of the last call."""


@dataclass(frozen=True)
class Answer:
    """A rank's answer to an `Inspect` or a `SendLog`."""

    value: Any


@dataclass(frozen=True)
class Reply:
    """A rank's answer to a `Join` or a `Call`."""

    packed: bytes = b""
    failure: Failure | None = None
    in_group: bool = True  # False once the user's code has destroyed the process group
    old_group_in_use: bool = False  # after a Join: the user's objects still need the earlier one
    tallies: dict[int, Tally] = field(default_factory=dict)  # after a Call
    new_names: frozenset[str] = frozenset()  # of variables that no earlier reply has listed


def send(
    connection: socket.socket,
    message: object,
    on_stall: Callable[[float], None] = lambda seconds: None,
) -> None:
    """Each time that the socket times out, `on_stall` gets the seconds since a byte last left."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    header = _LENGTH.pack(len(data))
    # A small message goes in one piece, which an interrupt cannot cut. A large one is not copied.
    for piece in (header + data,) if len(data) < 4096 else (header, data):
        rest, moved = memoryview(piece), time.monotonic()
        while rest:
            try:
                rest, moved = rest[connection.send(rest) :], time.monotonic()
            except TimeoutError:
                on_stall(time.monotonic() - moved)


def receive(connection: socket.socket) -> Any:
    """The next message, however long it takes. The socket's timeout is only for `send`."""
    (length,) = _LENGTH.unpack(read_exactly(connection, _LENGTH.size, patiently=True))
    return pickle.loads(read_exactly(connection, length, patiently=True))


def read_exactly(connection: socket.socket, length: int, patiently: bool = False) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        try:
            count = connection.recv_into(rest)
        except TimeoutError:
            if patiently:
                continue
            raise
        if count == 0:
            raise ConnectionError("The other end has gone.")
        rest = rest[count:]
    return data
