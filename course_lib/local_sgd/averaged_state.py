"""The inner optimizer's state that is averaged by name, even where a rank has none of it yet."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.layouts.groups import hyperparameters
from course_lib.optimizers.rules.torch_rule import TorchRule


class Slot(NamedTuple):
    """One tensor of one parameter's state."""

    parameter: int
    name: str
    shape: torch.Size


def find_slots(replica: Replica, names: Sequence[str]) -> list[Slot]:
    """The same on every rank, whichever of them have made their state."""
    slots, shapes = [], {}
    for index in replica.trainable if names else ():
        kind = replica.group_of[index], replica.params[index].shape
        if kind not in shapes:
            state = fresh_state(replica, index).items()
            shapes[kind] = {
                name: value.shape
                for name, value in state
                if isinstance(value, Tensor) and value.is_floating_point()
            }
        slots += [Slot(index, name, shapes[kind][name]) for name in names if name in shapes[kind]]
    known = sorted({name for own in shapes.values() for name in own})
    for name in (name for name in names if name not in known):
        raise ValueError(
            f"average_state names {name!r}, but with these settings the state of "
            f"{torch_rule(replica).optimizer_class.__name__} is: {', '.join(known) or 'nothing'}."
        )
    return slots


def fresh_state(replica: Replica, index: int) -> dict[str, Any]:
    """A parameter's state before any gradient. Optimizers show it only by taking a step."""
    dummy = torch.zeros_like(replica.stepped[index], requires_grad=True)
    dummy.grad = torch.zeros_like(dummy)
    group = {**hyperparameters(replica.groups[replica.group_of[index]]), "params": [dummy]}
    rule = torch_rule(replica)
    optimizer = rule.optimizer_class([group], **rule.keywords)
    optimizer.step()
    state = dict(optimizer.state[dummy])
    return state | ({"step": state["step"] * 0} if "step" in state else {})


def torch_rule(replica: Replica) -> TorchRule:
    if not isinstance(replica.rule, TorchRule):
        raise TypeError("average_state works only with a torch.optim class as the rule.")
    return replica.rule
