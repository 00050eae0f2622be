"""What a local-SGD rank does alone: its steps, and its two ends of a sync."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from course_lib.local_sgd import checkpoint
from course_lib.local_sgd.averaged_state import find_slots, fresh_state
from course_lib.local_sgd.message import Message
from course_lib.local_sgd.rounds import Clock
from course_lib.local_sgd.schedule import QuadraticRule, Schedule, check_count, check_schedule
from course_lib.memory import tensors_in
from course_lib.optimizers import census
from course_lib.optimizers.inner import InnerReplica
from course_lib.optimizers.replica import Seat

__all__: list[str] = []

Outer = Callable[[list[Tensor]], Optimizer]


class Worker(InnerReplica):
    watches_backward = False
    needs_own_gradients = True
    state_differs = True

    def __init__(
        self,
        seat: Seat,
        optimizer_class: type[Optimizer],
        schedule: Schedule,
        average_state: Iterable[str],
        outer: Outer | None,
        start_step: int,
        **keywords: Any,
    ) -> None:
        check_schedule(schedule)
        check_count("start_step", start_step, 0)
        names = (average_state,) if isinstance(average_state, str) else sorted(set(average_state))
        plain = not callable(schedule) or isinstance(schedule, QuadraticRule)
        facts = {"schedule": str(schedule) if plain else "a function", "outer": outer is not None}
        super().__init__(seat, average_state=tuple(names), start_step=start_step, **facts)
        self.schedule, self.clock, self.make_outer = schedule, Clock(start_step), outer
        self.wrap(optimizer_class, keywords)
        self.slots = find_slots(self, names)
        self.trouble: str | None = None  # told to the others at the next sync

    def start(self) -> None:
        super().start()
        self.anchors, self.outer = self.new_outer()

    def new_outer(self) -> tuple[list[Tensor], Optimizer | None]:
        """The outer optimizer steps *anchors*: the weights as they were when the round began."""
        if self.make_outer is None:
            return [], None
        anchors = [p.detach().clone() if p.requires_grad else p.detach() for p in self.params]
        outer = self.make_outer(list(anchors)) if callable(self.make_outer) else None
        if not isinstance(outer, Optimizer):
            raise TypeError(
                "outer must build an optimizer from a list of parameters, as does "
                "lambda params: torch.optim.SGD(params, lr=0.7, momentum=0.9, nesterov=True)."
            )
        return anchors, outer

    @property
    def lr(self) -> float:
        return float(self.groups[0].get("lr") or 0)

    def local_step(self) -> None:
        self.clock.begin_step(self.schedule, self.lr)
        if self.outer and self.clock.steps_in_round == 1:
            for index in self.trainable:
                self.anchors[index].copy_(self.params[index])
        self._drop_bad_gradients()
        self.update()

    def message(self, with_buffers: bool) -> Message:
        """The weights, the named state (zeros where there is none) and the float buffers."""
        own = [self.state.get(self.params[i], {}).get(name) for i, name, _ in self.slots]
        state = [
            self.params[slot.parameter].new_zeros(slot.shape) if tensor is None else tensor
            for slot, tensor in zip(self.slots, own, strict=True)
        ]
        buffers = [b for b in self.model.buffers() if with_buffers and b.is_floating_point()]
        tensors = [*state, *(self.params[index] for index in self.trainable)]
        present = [tensor is not None for tensor in own]
        facts = bool(self.trouble), self.clock.steps_done, self.world_size, self.device
        return Message(tensors, buffers, present, *facts)

    def take_means(self, message: Message) -> None:
        """End the round, from a message whose parts now hold the means over ranks."""
        message.take_means()
        for (index, name, _), mean, present in zip(
            self.slots, message.tensors, message.present, strict=False
        ):
            if present:
                state = self.inner.state[self.params[index]]
                if state.get(name) is None:
                    fresh = fresh_state(self, index)
                    state.update({**fresh, **state, name: fresh[name].copy_(mean)})
        if self.outer:
            self._outer_step(self.outer)
        torch.autograd.graph.increment_version([self.params[index] for index in self.trainable])
        self.clock.end_round()

    def integer_buffers(self) -> list[Tensor]:
        return [buffer for buffer in self.model.buffers() if not buffer.is_floating_point()]

    def report(self) -> tuple[int, str | None]:
        """For `complain`."""
        trouble, self.trouble = self.trouble, None
        return self.clock.steps_done, trouble

    def gradients(self) -> list[Tensor]:
        return [gradient for gradient in super().gradients() if not gradient.is_sparse]

    def held_state(self) -> Iterator[Tensor]:
        yield from super().held_state()
        if self.outer:
            yield from tensors_in([self.outer.state, [self.anchors[i] for i in self.trainable]])

    def local_state(self) -> dict[str, Any]:
        return super().local_state() | checkpoint.own_entries(self)

    def merge(self, local_states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return checkpoint.merge(local_states)

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        return checkpoint.prepare_load(self, saved, super().prepare_load)

    def _outer_step(self, outer: Optimizer) -> None:
        for index in self.trainable:
            self.anchors[index].grad = self.anchors[index] - self.params[index]
        outer.step()
        outer.zero_grad()
        for index in self.trainable:
            self.params[index].copy_(self.anchors[index])

    def _drop_bad_gradients(self) -> None:
        """A rank that raised now would leave the others waiting at the sync."""
        bad = [(i, census.UNFROZEN) for i in self.frozen if self.params[i].requires_grad]
        for index, p in enumerate(self.params):
            if (gradient := p.grad) is not None and gradient.is_sparse:
                bad.append((index, census.SPARSE))
        for index, problem in bad:
            self.params[index].grad = None
            self.trouble = self.trouble or f"{self.names[index]} {census.PROBLEMS[problem]}"


def complain(reports: Sequence[tuple[int, str | None]]) -> RuntimeError:
    """The error for a troubled sync, from every rank's `report()`."""
    for rank, (_, trouble) in enumerate(reports):
        if trouble:
            return RuntimeError(f"On rank {rank}, {trouble}")
    return RuntimeError(
        f"The ranks came to this sync after different numbers of steps: {[n for n, _ in reports]}. "
        "They must all have the same schedule and learning rate, and call step() equally often."
    )
