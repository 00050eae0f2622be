"""What a rank tells the driver about where it is."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from course_lib.cluster.watch.scheduler import Threads
from course_lib.cluster.watch.signatures import Signature
from course_lib.cluster.watch.stacks import Site

State = Literal["running", "waiting", "finished"]


@dataclass(frozen=True)
class Seen:
    """One collective or message, as one rank called it."""

    signature: Signature
    site: Site
    key: int = 0  # the same on the ranks whose calls pair up with it
    number: int = 0  # among this call's collectives in its group, from 1; 0 for a message
    ranks: tuple[int, ...] = ()  # those that take part
    absent: tuple[int, ...] = ()  # those that have not called it
    by_torch: bool = False  # made from C++, as by DDP
    part: Signature | None = None  # in a collective of the course's, the call that torch was given


class Tally(NamedTuple):
    """How many collectives a rank has started in one group, during this call."""

    members: tuple[int, ...]
    seen: int
    total: int  # by the backend's own count, which includes any that we cannot see

    def is_behind(self, other: "Tally") -> bool:
        """Both counts must agree, since a call that we see may pair with one that we do not."""
        return self.seen < other.seen and self.total < other.total


@dataclass(frozen=True)
class Status:
    state: State
    site: Site = ()  # the line that it is on
    call: Seen | None = None  # the one that it waits in, or else its last
    inside: str = ""  # where it waits, if the call itself was not seen
    broke_off: bool = False  # `call` raised while it waited
    tallies: dict[int, Tally] = field(default_factory=dict)  # by group
    progress: int = 0  # changes with every call and every wait
    cpu_seconds: float = 0.0
    clash: Seen | None = None  # a call that it holds back, because another rank's differs
    asked: Seen | None = None  # its own part in the call that the driver asked about
    threads: Threads = field(default_factory=dict)  # unless it is running
