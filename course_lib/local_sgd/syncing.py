"""A rank's count of steps, and its two ends of the all-reduce with which every round ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from course_lib.local_sgd.averaged_state import Slot, find_slots, fresh_state
from course_lib.local_sgd.message import Message
from course_lib.local_sgd.reports import Report
from course_lib.local_sgd.schedule import Schedule, length_of_round
from course_lib.local_sgd.settings import Settings
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.gradients.used import SPARSE


@dataclass
class Clock:
    """Where training is among its rounds. Every rank keeps the same count, without being told."""

    steps_done: int
    h: int | None = None  # of the latest round that has begun
    steps_in_round: int = 0
    sync_steps: list[int] = field(default_factory=list)

    @property
    def round_is_over(self) -> bool:
        return self.steps_in_round == self.h


class SyncingRank:
    """That all-reduce averages the named state and the buffers, and checks that the ranks agree.

    Unless the weights are streamed, it averages those too.

    Attributes:
        agreed: the parameters that all ranks are known to train.
        trouble, edit: for the `Report` that this rank will give at the end of the round.
    """

    def __init__(self, replica: Replica, settings: Settings) -> None:
        self.replica, self.settings, self.clock = replica, settings, Clock(settings.start_step)
        self.slots = find_slots(replica, settings.average_state)
        self.agreed = list(replica.trainable)
        self.trouble: str | None = None
        self.edit: str | None = None

    @property
    def lr(self) -> float:
        return float(self.replica.groups[0].get("lr") or 0)

    @property
    def new(self) -> list[int]:
        """Parameters that this rank has begun to train. It cannot tell yet if the others have."""
        return sorted(set(self.replica.trainable) - set(self.agreed))

    @property
    def frozen(self) -> list[int]:
        """Those that have stopped training. It matters only if they have global weights."""
        if self.settings.outer is None and self.settings.compress is None:
            return []
        return [index for index in self.agreed if not self.replica.params[index].requires_grad]

    def begin_step(self, schedule: Schedule) -> None:
        clock, params = self.clock, self.replica.params
        if not clock.steps_in_round:
            clock.h = length_of_round(schedule, clock.steps_done, self.lr)
            unused = {i for i in self.replica.trainable if params[i].grad is None}
            self.replica.check_not_replaced(unused)
        clock.steps_done += 1
        clock.steps_in_round += 1

        # A rank that raised now would leave the others waiting at the sync.
        for index, p in enumerate(params):
            if (gradient := p.grad) is not None and gradient.is_sparse:
                p.grad = None
                self.trouble = self.trouble or f"{self.replica.names[index]} {SPARSE}"

    def message(self, indices: Sequence[int], with_buffers: bool) -> Message:
        """These weights, their named state (zeros where there is none), and the float buffers.

        With master weights, it is those that are averaged. In a node, its first rank alone sends
        the buffers.
        """
        replica, params, slots = self.replica, self.replica.stepped, self._slots_of(indices)
        if replica.masters is not None:
            replica.masters.follow()
        with_buffers = with_buffers and replica.leads_worker
        own = [replica.rule.state.get(params[index], {}).get(name) for index, name, _ in slots]
        state = [
            params[slot.parameter].new_zeros(slot.shape) if tensor is None else tensor
            for slot, tensor in zip(slots, own, strict=True)
        ]
        return Message(
            tensors=[*state, *(params[index] for index in indices if not self.settings.streams)],
            buffers=[b for b in replica.model.buffers() if with_buffers and b.is_floating_point()],
            present=[tensor is not None for tensor in own],
            troubled=bool(self.trouble or self.new or self.edit),
            checksum=self.clock.steps_done + sum(index + 1 for index in self.frozen),
            world_size=replica.workers,
            device=replica.device,
        )

    def take_means(self, indices: Sequence[int], message: Message) -> None:
        """The message's parts now hold the means over ranks."""
        message.take_means()
        if self.replica.masters is not None:
            self.replica.masters.round()
        stepped = self.replica.stepped
        for (index, name, _), mean, present in zip(
            self._slots_of(indices), message.tensors, message.present, strict=False
        ):
            if present:  # on some rank, though perhaps not on this one
                state = self.replica.rule.state[stepped[index]]
                if state.get(name) is None:
                    fresh = fresh_state(self.replica, index)
                    state.update({**fresh, **state, name: fresh[name].copy_(mean)})
        self.agreed = sorted({*self.agreed, *indices})
        if not self.settings.streams:  # autograd cannot see what a backend writes
            torch.autograd.graph.increment_version([self.replica.params[i] for i in indices])

    def integer_buffers(self) -> list[Tensor]:
        replica = self.replica
        are_sent = replica.broadcast_buffers and replica.leads_worker
        buffers = replica.model.buffers() if are_sent else ()
        return [buffer for buffer in buffers if not buffer.is_floating_point()]

    def report(self) -> Report:
        replica, trouble, self.trouble = self.replica, self.trouble, None
        new = [replica.names[index] for index in self.new]
        shares = [bucket.sizes for bucket in replica.buckets if replica.layout.sharded]
        edit, self.edit = self.edit, None
        frozen = [replica.names[index] for index in self.frozen]
        return Report(
            replica.overall_rank, self.clock.steps_done, trouble, new, frozen, shares, edit
        )

    def _slots_of(self, indices: Sequence[int]) -> list[Slot]:
        wanted = set(indices)
        return [slot for slot in self.slots if slot.parameter in wanted]
