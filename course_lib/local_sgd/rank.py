"""What a local-SGD rank keeps, and does alone: its count of steps, and its two ends of a sync.

Its checkpoint adds two entries: "round" is the clock, and "outer" is the outer optimizer's state
dict with its "anchors", or None.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.local_sgd.averaged_state import find_slots, fresh_state
from course_lib.local_sgd.message import Message
from course_lib.local_sgd.schedule import Schedule, length_of_round
from course_lib.memory import tensors_in
from course_lib.optimizers import ExchangeState, Replica
from course_lib.optimizers.gradients.used import HALF_FROZEN, SPARSE
from course_lib.optimizers.layouts.parameters import overwrite
from course_lib.optimizers.saved import snapshot

__all__: list[str] = []

Outer = Callable[[list[Tensor]], Optimizer]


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


class Report(NamedTuple):
    """What a rank tells the others at a sync, if any of them has something to tell."""

    rank: int
    steps_done: int
    trouble: str | None
    new: list[str]  # the parameters that it has begun to train since the last sync
    shares: list[list[int]]  # in a node, how many elements of each bucket each rank owns
    edit: str | None  # a checksum of any weights that the caller has made the global ones


class LocalSGDRank(ExchangeState):
    differs = reads_stored = True
    sends_weights = True  # in the message that ends a round

    def __init__(
        self,
        replica: Replica,
        schedule: Schedule,
        average_state: Sequence[str],
        make_outer: Outer | None,
        start_step: int,
    ) -> None:
        self.replica, self.schedule, self.clock = replica, schedule, Clock(start_step)
        self.average_state, self.slots = average_state, find_slots(replica, average_state)
        self.make_outer = make_outer
        self.anchors, self.outer = self._new_outer()
        self.agreed = list(replica.trainable)  # the parameters that all ranks are known to train
        self.trouble: str | None = None  # told to the others at the next sync
        self.edit: str | None = None  # likewise

    @property
    def lr(self) -> float:
        return float(self.replica.groups[0].get("lr") or 0)

    @property
    def is_together(self) -> bool:
        """Whether all the ranks hold the same weights."""
        return not self.clock.steps_in_round

    @property
    def has_outer(self) -> bool:
        return self.outer is not None

    @property
    def new(self) -> list[int]:
        """Parameters that this rank has begun to train. It cannot tell yet if the others have."""
        return sorted(set(self.replica.trainable) - set(self.agreed))

    def begin_step(self, schedule: Schedule) -> None:
        clock, params = self.clock, self.replica.params
        if not clock.steps_in_round:
            clock.h = length_of_round(schedule, clock.steps_done, self.lr)
            self.replica.check_unused({i for i in self.replica.trainable if params[i].grad is None})
            if self.outer:
                self._follow_weights()
                for index, weights in self._trained().items():
                    self._anchor(index, weights)
        clock.steps_done += 1
        clock.steps_in_round += 1

        # A rank that raised now would leave the others waiting at the sync.
        for index, p in enumerate(params):
            if (gradient := p.grad) is not None and gradient.is_sparse:
                p.grad = None
                self.trouble = self.trouble or f"{self.replica.names[index]} {SPARSE}"

    def message(self, indices: Sequence[int], with_buffers: bool) -> Message:
        """These weights, their named state (zeros where there is none), and the float buffers."""
        self._follow_weights()
        replica, params, slots = self.replica, self.replica.stepped, self._slots_of(indices)
        own = [replica.rule.state.get(params[index], {}).get(name) for index, name, _ in slots]
        state = [
            params[slot.parameter].new_zeros(slot.shape) if tensor is None else tensor
            for slot, tensor in zip(slots, own, strict=True)
        ]
        return Message(
            tensors=[*state, *(params[index] for index in indices if self.sends_weights)],
            buffers=[b for b in replica.model.buffers() if with_buffers and b.is_floating_point()],
            present=[tensor is not None for tensor in own],
            troubled=bool(self.trouble or self.new or self.edit),
            steps_done=self.clock.steps_done,
            world_size=replica.workers,
            device=replica.device,
        )

    def take_means(self, indices: Sequence[int], message: Message) -> None:
        """The message's parts now hold the means over ranks."""
        message.take_means()
        self._round_weights()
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

    def end_round(self) -> None:
        """Take any outer step, from the weights that began the round towards the ranks' mean."""
        params = self.replica.stepped
        if self.outer:
            for index in self.agreed:
                self.anchors[index].grad = self.anchors[index] - params[index]
            self.outer.step()
            self.outer.zero_grad()
            for index in self.agreed:
                params[index].copy_(self.anchors[index])
            self._round_weights()
        torch.autograd.graph.increment_version([self.replica.params[i] for i in self.agreed])
        self.clock.steps_in_round = 0
        self.note_sync()

    def wait(self) -> None:
        """Let any messages that are still travelling arrive."""

    def note_sync(self) -> None:
        if self.clock.sync_steps[-1:] != [self.clock.steps_done]:
            self.clock.sync_steps.append(self.clock.steps_done)

    def integer_buffers(self) -> list[Tensor]:
        buffers = self.replica.model.buffers() if self.replica.broadcast_buffers else ()
        return [buffer for buffer in buffers if not buffer.is_floating_point()]

    def report(self) -> Report:
        replica, trouble, self.trouble = self.replica, self.trouble, None
        new = [replica.names[index] for index in self.new]
        shares = [bucket.sizes for bucket in replica.buckets if replica.layout.sharded]
        edit, self.edit = self.edit, None
        return Report(replica.overall_rank, self.clock.steps_done, trouble, new, shares, edit)

    def grow(self) -> None:
        self.slots = find_slots(self.replica, self.average_state)
        if self.outer:
            added = [p.detach() for p in self.replica.params[len(self.anchors) :]]
            self.anchors += added
            self.outer.param_groups[-1]["params"] += added
            for index in self.new:  # a frozen parameter's anchor was only a view of it
                if self.anchors[index].data_ptr() == self.replica.params[index].data_ptr():
                    self.anchors[index].data = self.replica.stepped[index].detach().clone()

    def tensors(self) -> Iterable[Tensor]:
        return tensors_in([self.outer.state, self._trained_anchors()]) if self.outer else ()

    def own_parts(self) -> dict[str, Any]:
        outer = self.outer and {**self.outer.state_dict(), "anchors": self._trained_anchors()}
        return {"round": asdict(self.clock), "outer": outer}

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        if "round" not in saved:
            warnings.warn(
                "This is a plain optimizer's checkpoint. Every rank takes its state, and a new "
                f"round starts from step {self.clock.steps_done}: set that with start_step=.",
                stacklevel=2,
            )
            return lambda: setattr(self.clock, "steps_in_round", 0)
        clock, (anchors, outer) = self.read_clock(saved), self._new_outer()
        if outer:
            outer.load_state_dict(
                snapshot({k: v for k, v in saved["outer"].items() if k != "anchors"})
            )

        def complete() -> None:
            for index, values in saved["outer"]["anchors"].items() if outer else ():
                overwrite(anchors[index], snapshot(values))
            self.clock, self.anchors, self.outer = clock, anchors, outer

        return complete

    def read_clock(self, saved: Mapping[str, Any]) -> Clock:
        """The checkpoint's clock, if these ranks can go on from it."""
        clock, N = Clock(**snapshot(saved["round"])), len(saved["ranks"])
        is_together = saved.get("streaming", {}).get("together", not clock.steps_in_round)
        if not is_together and self.replica.workers != N:
            workers = "ranks" if self.replica.exchange.inner is None else "nodes"
            raise ValueError(
                f"The checkpoint was saved in mid-round, when its {N} {workers} had different "
                f"weights, so {self.replica.workers} cannot resume it. Load it on {N}, call "
                "synchronize(), and save again."
            )
        if not (is_together or self.can_resume_apart(saved)):
            raise ValueError(
                "The checkpoint was saved in mid-round, with other settings of fragments, delay, "
                "compress or ranks_per_node. Load it with those, call synchronize(), and save "
                "again."
            )
        if (saved["outer"] is not None) != self.has_outer:
            has = "has no" if saved["outer"] is None else "has an"
            raise ValueError(
                f"The checkpoint {has} outer optimizer. Give outer= as it was given then."
            )
        return clock

    def can_resume_apart(self, saved: Mapping[str, Any]) -> bool:
        """Whether the checkpoint's ranks, which had different weights, kept to our timetable."""
        return "streaming" not in saved

    def _new_outer(self) -> tuple[list[Tensor], Optimizer | None]:
        """The outer optimizer steps *anchors*: the weights as they were when the round began."""
        if self.make_outer is None:
            return [], None
        anchors = [p.detach() for p in self.replica.stepped]
        for index in self.replica.trainable:
            anchors[index] = anchors[index].clone()
        return anchors, build_outer(self.make_outer, anchors)

    # With master weights, it is those that are averaged and that take the outer step.

    def _trained(self) -> dict[int, Tensor]:
        stepped = self.replica.stepped
        return {index: stepped[index] for index in self.replica.trainable}

    def _follow_weights(self) -> None:
        if self.replica.masters is not None:
            self.replica.masters.follow()

    def _round_weights(self) -> None:
        if self.replica.masters is not None:
            self.replica.masters.round()

    def _anchor(self, index: int, p: Tensor) -> None:
        anchor = self.anchors[index]
        if (anchor.dtype, anchor.device) != (p.dtype, p.device):  # the model has been converted
            anchor.data = anchor.to(p)
        anchor.copy_(p)

    def _trained_anchors(self) -> dict[int, Tensor]:
        return {index: self.anchors[index] for index in self.replica.trainable}

    def _slots_of(self, indices: Sequence[int]) -> list[Any]:
        wanted = set(indices)
        return [slot for slot in self.slots if slot.parameter in wanted]


def build_outer(make_outer: Outer, tensors: Sequence[Tensor]) -> Optimizer:
    outer = make_outer(list(tensors)) if callable(make_outer) else None
    if not isinstance(outer, Optimizer):
        raise TypeError(
            "outer must build an optimizer from a list of parameters, as does "
            "lambda params: torch.optim.SGD(params, lr=0.7, momentum=0.9, nesterov=True)."
        )
    return outer


def find_problem(reports: Sequence[Report]) -> RuntimeError | None:
    """The error for a sync, from every rank's report. None if all have only grown alike."""
    for report in reports:
        if report.trouble:
            return RuntimeError(f"On rank {report.rank}, {report.trouble}")
    if len({report.steps_done for report in reports}) > 1:
        return RuntimeError(
            "The ranks came to this sync after different numbers of steps: "
            f"{[report.steps_done for report in reports]}. They must all have the same schedule "
            "and learning rate, and call step() equally often."
        )
    for report in reports:
        for theirs in reports:
            if only_here := [name for name in report.new if name not in theirs.new]:
                return RuntimeError(
                    f"{only_here[0]} was unfrozen on rank {report.rank}, but not on rank "
                    f"{theirs.rank}. {HALF_FROZEN}"
                )
    for report in (report for report in reports if report.edit != reports[0].edit):
        return RuntimeError(
            f"Ranks {reports[0].rank} and {report.rank} were given different weights at the start "
            "of this round. Their global weights now differ, and no sync can mend that. Set the "
            "weights alike on every rank, or before the optimizer is built, which copies rank 0's."
        )
    if any(report.shares != reports[0].shares for report in reports):
        return RuntimeError(
            "The nodes unfroze their parameters in different orders, and so have shared them out "
            f"differently. {HALF_FROZEN}"
        )
    return None
