"""What the rules of Shampoo and SOAP share: an owner keeps state for each of its stacks of blocks.

A subclass says only what that state is, and how it steps one stack.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from course_lib.optimizers import Piece, Rule
from course_lib.optimizers.guards.model import refuse_complex
from course_lib.optimizers.layouts.groups import hyperparameters
from course_lib.optimizers.rules.owner import Owner
from course_lib.optimizers.rules.settings import AdamSettings
from course_lib.optimizers.saved import Part, snapshot
from course_lib.shampoo import checkpoint
from course_lib.shampoo.blocks import tile
from course_lib.shampoo.checkpoint import Entries
from course_lib.shampoo.layout import Stack, StackState

LAYOUT = ("block_size", "fold")  # a group may have its own, but they cannot change

State = dict[Tensor, dict[str, Any]]  # for each parameter, its "step" and its stacks' "blocks"


class BlockRule(Rule):
    algorithm: str
    settings_class: ClassVar[type[AdamSettings]]
    reads_stored = True
    state: State

    def __init__(self, replica: Owner, defaults: dict[str, Any]) -> None:
        super().__init__(replica)
        self.defaults = defaults

    def shapes_of_state(self, stack: Stack) -> dict[str, tuple[int, ...]]:
        """By name, the shape of each tensor that one block of this stack keeps."""
        raise NotImplementedError

    def step_stack(
        self, stack: Stack, W: Tensor, G: Tensor, state: StackState, t: int, settings: Any
    ) -> None:
        """Step W in place, with the parameter's t-th gradient. At the first, `state` is empty."""
        raise NotImplementedError

    def dtype(self, index: int, name: str = "m") -> torch.dtype:
        """That of a parameter's state."""
        return torch.promote_types(self.replica.params[index].dtype, torch.float32)

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        self.settings_class.of(group)
        tile((1,), group["block_size"], group["fold"])
        refuse_complex(self.algorithm, self.replica.model, group)

    def add_pieces(self, pieces: Sequence[Piece], saved: Entries) -> None:
        self.state.update(self._cut(saved, _stacks(pieces)))

    def step(self, weights: Mapping[Piece, Tensor], /) -> None:
        replica, stepped = self.replica, set()
        settings = list(map(self.settings_class.of, replica.groups))
        for stack in _stacks(list(weights)):
            if (gradient := replica.gradient_of(stack)) is not None:
                index = stack.parameter
                W, G = weights[stack].view(stack.shape), gradient.view(stack.shape)
                entry = self.state.setdefault(replica.params[index], {"step": 0, "blocks": {}})
                state, t = entry["blocks"].setdefault(stack.name, {}), entry["step"] + 1
                # A copy, since the step uses it as scratch, and `.grad` must outlast that. Besides,
                # a product's last bits can depend on where its matrices begin in memory.
                G = G.to(self.dtype(index), copy=True)
                self.step_stack(stack, W, G, state, t, settings[replica.group_of[index]])
                stepped.add(index)
        for index in stepped:
            self.state[replica.params[index]]["step"] += 1

    def local_state(self) -> Entries:
        """Each stack's state, with the "numbers" of its blocks."""
        return snapshot(self._entries(lambda stack, state: state | {"numbers": stack.numbers}))

    def own_parts(self, only: Sequence[str] = ()) -> Entries:
        def of(stack: Stack, state: StackState) -> dict[str, Part]:
            return {name: stack.as_part(state[name]) for name in only or state}

        return self._entries(of)

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        groups, entries = self.replica.groups, saved["state"]
        for ours, theirs in zip(groups, saved["param_groups"], strict=True):
            self.settings_class.of(theirs)
            for key in (key for key in LAYOUT if ours[key] != theirs[key]):
                raise ValueError(
                    f"The checkpoint has {key}={theirs[key]!r} and this optimizer {ours[key]!r}, "
                    "so their blocks differ. Build the optimizer with the checkpoint's."
                )
        for stack in all_stacks(self.replica):
            if (index := stack.parameter) in entries:
                shapes = self.shapes_of_state(stack)
                checkpoint.check(entries[index], stack, shapes, self.replica.names[index])
        state = self._cut(entries, _stacks(self.replica.owned))

        def complete() -> None:
            self.state = state
            for ours, theirs in zip(groups, saved["param_groups"], strict=True):
                ours.update(snapshot(hyperparameters(theirs)))

        return complete

    def _entries(self, of: Callable[[Stack, StackState], Any]) -> Entries:
        """A checkpoint's entries, with `of(stack, its state)` for each stack that has any."""
        entries: Entries = {}
        for stack in _stacks(self.replica.owned):
            if own := self.state.get(self.replica.params[stack.parameter]):
                entry = entries.setdefault(stack.parameter, {"step": own["step"], "blocks": {}})
                entry["blocks"][stack.name] = of(stack, own["blocks"][stack.name])
        return dict(sorted(entries.items()))

    def _cut(self, entries: Entries, stacks: Sequence[Stack]) -> State:
        """From a checkpoint's entries, the state of these stacks. Flags stay on the CPU."""
        state: State = {}
        for stack in stacks:
            if entry := entries.get(index := stack.parameter):
                p, device = self.replica.params[index], stack.numbers.device
                mine = {k: stack.read_blocks(t) for k, t in entry["blocks"][stack.name].items()}
                state.setdefault(p, {"step": entry["step"], "blocks": {}})["blocks"][stack.name] = {
                    name: t.to(device, self.dtype(index, name)) if t.is_floating_point() else t
                    for name, t in mine.items()
                }
        return state


def all_stacks(replica: Owner) -> list[Stack]:
    """Every rank's."""
    return [stack for b in replica.buckets for chunk in b.chunks for stack in _stacks(chunk)]


def _stacks(pieces: Sequence[Piece]) -> list[Stack]:
    return [piece for piece in pieces if isinstance(piece, Stack)]
