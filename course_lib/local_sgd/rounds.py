"""What both twins offer their caller, beyond what every optimizer does."""

from contextlib import suppress

import torch

from course_lib.local_sgd.rank import LocalSGDRank
from course_lib.local_sgd.schedule import length_of_round
from course_lib.optimizers.engine.engine import Engine
from course_lib.optimizers.stage3.lockstep import Kind


class Rounds(Engine):
    def synchronize(self) -> None:
        """End the round now, so that all ranks hold the same weights. Every rank must call it."""
        self._check_open()
        if not self._first.is_together:
            self._meet(Kind.STEP, changes_slices="synchronize()")
            with self._after_edits():
                self._consolidated = None
                self._ranks.call("sync")

    def wait_for_fragment(self) -> None:
        """Wait until a travelling fragment has arrived. It is still merged only when it is due."""
        with torch.no_grad():
            self._first.wait()

    def close(self) -> None:
        """Remove the hooks, and leave no message travelling."""
        with suppress(RuntimeError):  # the other ranks may have failed, and gone
            self.wait_for_fragment()
        super().close()

    @property
    def h(self) -> int:
        """The length of the latest step's round. Before any step, what the first would be."""
        first = self._first
        return first.clock.h or length_of_round(first.settings.schedule, self.steps_done, first.lr)

    @property
    def steps_done(self) -> int:
        return self._first.clock.steps_done

    @property
    def sync_steps(self) -> list[int]:
        """The values of `steps_done` at which the ranks have averaged, or merged a fragment."""
        return list(self._first.clock.sync_steps)

    @property
    def just_synced(self) -> bool:
        """Whether they have averaged since the latest step, and so hold the same weights."""
        return self._first.clock.sync_steps[-1:] == [self.steps_done] and self._first.is_together

    @property
    def _first(self) -> LocalSGDRank:
        return self._replicas[0].state
