"""Find out whether all the ranks have come to a call, without hanging if they have not.

A collective cannot do that: one that a rank starts alone never ends, or pairs up with another. So
the ranks count themselves in the process group's key-value store, and a rank can take itself out
of that count again.
"""

import time
import uuid

import torch.distributed as dist

from course_lib.collectives.real_group import RealGroup, gather_objects

PATIENCE = 20.0  # seconds. The ranks have just ended a backward pass together.


class Attendance:
    """Every rank must build it."""

    def __init__(self, group: RealGroup) -> None:
        self._group, self._expected = group, 0
        self._key = gather_objects(uuid.uuid4().hex, group.process_group)[0]

    def everyone_comes(self) -> bool:
        group = self._group.process_group or dist.group.WORLD
        if group is None or not self._group.others:
            return True
        store, began = group.get_group_store(), time.monotonic()
        expected = self._expected + self._group.world_size
        present = store.add(self._key, 1)
        while present < expected:
            waited = time.monotonic() - began
            if waited > PATIENCE and store.add(self._key, -1) < expected - 1:
                return False
            time.sleep(min(waited / 8, 0.05))
            present = store.add(self._key, int(waited > PATIENCE))  # the last has come just now
        self._expected = expected
        return True
