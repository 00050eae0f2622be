"""The driver's end of one set of rank processes: starting them, talking to them, stopping them."""

import hmac
import os
import queue
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from course_lib.cluster.errors import ClusterError, Stalled, describe_exit
from course_lib.cluster.processes import messages
from course_lib.cluster.processes.launcher import Launcher, Report
from course_lib.cluster.processes.messages import Answer, Call, Join, Received, Reply
from course_lib.cluster.processes.plan import STREAMS, Plan, output_file
from course_lib.cluster.watch import board

_START_SECONDS = 300.0  # generous: a first import of torch from a slow disk, on every rank
_STOP_SECONDS = 30.0
_TICK_SECONDS = 0.2
_STALL_SECONDS = 0.5  # how often a send that makes no headway looks at the clock

Replies = dict[int, Reply | None]  # by rank, in order of arrival; None from a rank that has died


class Team:
    """Ranks that were started together. Creating one does not wait for them.

    So they warm up while the learner reads, and if they cannot start, every real cell says why.
    A thread for each rank reads its socket, so an interrupt can never cut a reply in half.
    """

    def __init__(self, plan: Plan) -> None:
        self.world_size = plan.world_size
        self.plan = plan
        self.names: set[str] = set()  # of the variables that any of these ranks has had
        self.unread: set[int] = set()  # ranks that have not yet read the latest call
        self.in_group = False
        self.stopped = False
        self._launcher = Launcher.shared()
        self._owner = os.getpid()
        self._secret = secrets.token_bytes(32)
        self._connections: dict[int, socket.socket] = {}
        self._arrivals: queue.Queue[tuple[int, Reply | None]] = queue.Queue()
        self._answered = threading.Condition()
        self._owed = [False] * plan.world_size  # whether each rank has a question to answer
        self._answers: dict[int, Any] = {}
        self._gone: set[int] = set()
        self._groups_made = 0
        with ExitStack() as undo:
            server = socket.create_server(("127.0.0.1", 0), backlog=2 * plan.world_size)
            self._listener = undo.enter_context(server)
            self._listener.settimeout(_TICK_SECONDS)
            self.folder = Path(tempfile.mkdtemp(prefix="course-ranks-"))  # for this user alone
            undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
            for rank in range(plan.world_size):
                for stream in STREAMS:
                    output_file(self.folder, rank, stream).touch()
            board.create(self.folder, plan.world_size)
            port, secret = self._listener.getsockname()[1], self._secret.hex()
            replace(plan, port=port, secret=secret, environment=dict(os.environ)).save(self.folder)
            undo.pop_all()
        self._launcher.tell("start", self.folder)
        threading.Thread(target=self._admit_ranks, daemon=True).start()

    def wait_for_ranks(self) -> None:
        """Return once every rank has connected, or raise with the reason why they will not."""
        deadline = time.monotonic() + _START_SECONDS
        asked = time.monotonic()
        while len(self._connections) < self.world_size:
            if not self._launcher.alive:
                raise ClusterError(f"the process that launches them ended.\n{self._launcher.log()}")
            report = self._launcher.reports.get(self.folder, Report([]))
            if report.error:
                raise ClusterError(report.error)
            for rank, code in enumerate(report.exit_codes):
                if code is not None:
                    said = self.last_words(rank) or self._launcher.log()
                    raise ClusterError(f"rank {rank} {describe_exit(code)}.\n{said}")
            if time.monotonic() > deadline:
                raise ClusterError(f"they had not connected after {_START_SECONDS:.0f} s.")
            if time.monotonic() > asked + 1:
                asked = time.monotonic()
                self._launcher.tell("report", self.folder)
            time.sleep(0.005)

    def join_group(self, seconds: float = _START_SECONDS) -> bool:
        """Have the ranks form a new process group, or raise with the reason why they cannot.

        Returns whether the user's objects still refer to an earlier one.
        """
        self._groups_made += 1
        join = Join(str(self.folder / f"store.{self._groups_made}"))
        self.send([join] * self.world_size, seconds)
        replies: Replies = {}
        self.collect(replies, seconds, until=any_failed)
        for rank, reply in replies.items():
            if reply is None:
                raise ClusterError(f"rank {rank} died.\n{self.last_words(rank)}")
            if reply.failure:
                raise ClusterError(f"rank {rank} could not join the others.\n{reply.failure.text}")
        if len(replies) < self.world_size:
            raise ClusterError(f"they had not found each other after {seconds:.0f} s.")
        self.in_group = True
        return any(reply and reply.old_group_in_use for reply in replies.values())

    def send(
        self,
        by_rank: Iterable[object],
        seconds: float,
        on_stall: Callable[[int], None] = lambda rank: None,
    ) -> None:
        """Send each rank its message. Raise `Stalled` if one reads nothing for `seconds`.

        Until then, `on_stall` is called now and then with that rank.
        """

        def check(rank: int, stalled_for: float) -> None:
            if stalled_for >= seconds:
                raise Stalled([rank], seconds)
            on_stall(rank)

        for rank, message in enumerate(by_rank):
            if isinstance(message, Call):
                self.unread.add(rank)
            with suppress(OSError):  # a dead rank: its reader reports that
                messages.send(self._connections[rank], message, partial(check, rank))

    def collect(
        self,
        replies: Replies,
        seconds: float,
        until: Callable[[Replies], bool] = lambda replies: False,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Add to `replies` until every rank has answered, `until` is true, or time runs out."""
        deadline = time.monotonic() + seconds
        while len(replies) < self.world_size and not until(replies):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            try:
                rank, reply = self._arrivals.get(timeout=min(left, _TICK_SECONDS))
            except queue.Empty:
                tick()
            else:
                replies[rank] = reply

    def ask(self, question: object, seconds: float) -> dict[int, Any]:
        """The answers, by rank, that come within `seconds`. A busy rank answers too."""
        deadline, everyone = time.monotonic() + seconds, range(self.world_size)

        def is_listening(rank: int) -> bool:
            return not self._owed[rank] and rank not in self.unread

        def all_listen() -> bool:
            return all(rank in self._gone or is_listening(rank) for rank in everyone)

        with self._answered:
            # Questions must not pile up before a rank that is not listening.
            self._answered.wait_for(all_listen, seconds / 2)
            asked = list(filter(is_listening, everyone))
            self._answers = {}
            for rank in asked:
                with suppress(OSError):
                    messages.send(self._connections[rank], question)
                self._owed[rank] = True
            self._answered.wait_for(all_listen, deadline - time.monotonic())
            return {rank: self._answers[rank] for rank in asked if rank in self._answers}

    def last_words(self, rank: int) -> str:
        """The end of what a rank wrote to stderr."""
        with suppress(OSError):
            data = output_file(self.folder, rank, "stderr").read_bytes()
            return data[-4000:].decode(errors="replace").strip()
        return ""

    def stop(self) -> list[int | None]:
        """Kill the ranks, wait until they have gone, and return their exit codes."""
        if self.stopped or self._owner != os.getpid():
            return []
        self.stopped = True
        codes = None
        try:
            self._launcher.tell("stop", self.folder)
            deadline = time.monotonic() + _STOP_SECONDS
            while self._launcher.can_report and time.monotonic() < deadline:
                report = self._launcher.reports.pop(self.folder, None)
                if report and None not in report.exit_codes:
                    codes = report.exit_codes
                    break
                time.sleep(0.002)
        finally:
            for connection in list(self._connections.values()):
                with suppress(OSError):  # ends any rank that has lost its launcher
                    connection.shutdown(socket.SHUT_RDWR)
                connection.close()
            shutil.rmtree(self.folder, ignore_errors=True)
        return codes or [None] * self.world_size

    def _admit_ranks(self) -> None:
        """Accept connections until all ranks are in, then stop listening."""
        with self._listener:
            while not self.stopped and len(self._connections) < self.world_size:
                with suppress(OSError):
                    self._admit(self._listener.accept()[0])

    def _admit(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(2)  # a rank says hello at once
            hello = messages.read_exactly(connection, messages.HELLO.size)
            secret, rank = messages.HELLO.unpack(hello)
            if self.stopped or not hmac.compare_digest(secret, self._secret):
                raise ConnectionRefusedError
            connection.settimeout(_STALL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:
            connection.close()
            return
        self._connections[rank] = connection
        threading.Thread(target=self._read, args=(rank, connection), daemon=True).start()

    def _read(self, rank: int, connection: socket.socket) -> None:
        with suppress(OSError):
            while True:
                self._deliver(rank, messages.receive(connection))
        with self._answered:
            self._gone.add(rank)
            self._answered.notify()
        self._arrivals.put((rank, None))

    def _deliver(self, rank: int, message: Reply | Answer | Received) -> None:
        if isinstance(message, Reply):
            self.names |= message.new_names
            self._arrivals.put((rank, message))
            return
        with self._answered:
            if isinstance(message, Received):
                self.unread.discard(rank)
            else:
                self._answers[rank], self._owed[rank] = message.value, False
            self._answered.notify()


def any_failed(replies: Replies) -> bool:
    return any(reply is None or reply.failure for reply in replies.values())
