"""What a Shampoo rank does alone: pack blocks for their owners, and step those that it owns."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from course_lib.optimizers.averaging import to_mean_
from course_lib.optimizers.buckets import fill_buckets
from course_lib.optimizers.checkpoint import snapshot
from course_lib.optimizers.replica import Replica, Seat, hyperparameters
from course_lib.shampoo import checkpoint
from course_lib.shampoo.blocks import Assign, assign_blocks, tile
from course_lib.shampoo.checkpoint import Entries, Moments
from course_lib.shampoo.layout import Parcel, Stack, stacks_of
from course_lib.shampoo.stacked import start_stack, update_stack
from course_lib.shampoo.update import NO_ROOT, Settings

__all__: list[str] = []

_LAYOUT = ("block_size", "fold")  # a group may have its own, but they cannot change


def group_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an optimizer's arguments that a parameter group may have its own value of."""
    return {name: arguments[name] for name in (*(f.name for f in fields(Settings)), *_LAYOUT)}


class Owner(Replica):
    state_differs = True
    step_reads_grad = False
    state: dict[Tensor, dict[str, Any]]

    def __init__(
        self, seat: Seat, defaults: dict[str, Any], assign: Assign, state_dtype: torch.dtype | None
    ) -> None:
        super().__init__(seat, assign=assign, state_dtype=str(state_dtype))
        self.defaults, self.state_dtype = defaults, state_dtype
        for group in self.groups:
            group.update(defaults | hyperparameters(group))
            Settings.of(group)
        self._check_dtypes()
        self.parcels = self._lay_out(assign)
        self.state = {}
        self.mean: dict[Stack, Tensor] = {}  # the mean gradient of the blocks that are owned
        self.used: set[int] = set()
        self.unowned_state: Entries = {}  # loaded for frozen parameters, and only kept
        self.root_failed = False

    def gradients_by_owner(self, parcel: Parcel) -> list[Tensor]:
        """Copies of all the gradient's blocks: first those that rank 0 owns, and so on."""
        indices = {stack.parameter for stack in parcel.all_stacks}
        flat = {index: self.read_gradient(index).contiguous().view(-1) for index in indices}
        return self.as_terms(stack.take(flat[stack.parameter]) for stack in parcel.all_stacks)

    def keep(self, parcel: Parcel, totals: Sequence[Tensor]) -> None:
        """Keep the mean, from the sum over ranks of each stack that is owned."""
        for stack, total in zip(parcel.stacks[self.rank], totals, strict=True):
            self.mean[stack] = to_mean_(total, self.world_size) if self.world_size > 1 else total

    def settle(self, used: set[int]) -> None:
        self.used = used

    def update_own(self, parcel: Parcel, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """The parcel's blocks of weights: this rank's after their step, and room for the rest."""
        blocks = []
        for rank, stacks in enumerate(parcel.stacks):
            for stack in stacks:
                flat = weights[stack.parameter]
                mine = rank == self.rank
                blocks.append(stack.take(flat) if mine else flat.new_empty(stack.shape).view(-1))
                if mine and stack.parameter in self.used:
                    self._update(stack, blocks[-1].view(stack.shape))
        return blocks

    def put(self, parcel: Parcel, weights: Mapping[int, Tensor], blocks: Sequence[Tensor]) -> None:
        for stack, values in zip(parcel.all_stacks, blocks, strict=True):
            stack.put(weights[stack.parameter], values)

    def end_step(self) -> None:
        """A warning can be made an error, so it waits until the other ranks have their blocks."""
        for index in self.used:
            if entry := self.state.get(self.params[index]):
                entry["step"] += 1
        failed, self.root_failed, self.mean, self.used = self.root_failed, False, {}, set()
        if failed:
            warnings.warn(NO_ROOT, RuntimeWarning, stacklevel=2)

    def gradients(self) -> list[Tensor]:
        return list(self.mean.values())

    def held_gradients(self) -> list[Tensor]:
        return [*super().held_gradients(), *self.mean.values()]

    def zero_grad(self, set_to_none: bool) -> None:
        super().zero_grad(set_to_none)
        self.mean, self.used = {}, set()

    def local_state(self, only: Sequence[str] = ()) -> dict[str, Any]:
        entries = dict(self.unowned_state)
        for stack in self._own_stacks():
            if own := self.state.get(self.params[stack.parameter]):
                state = own["blocks"][stack.name]
                entry = entries.setdefault(stack.parameter, {"step": own["step"], "blocks": {}})
                entry["blocks"][stack.name] = {key: state[key] for key in only or state}
                entry["blocks"][stack.name]["numbers"] = stack.numbers
        return {"state": snapshot(entries)}

    def merge(self, local_states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {"state": checkpoint.join([own["state"] for own in local_states])}

    def full_moments(self, local_states: Sequence[dict[str, Any]]) -> dict[str, Moments]:
        entries = self.merge(local_states)["state"]
        stacks: dict[int, list[Stack]] = {index: [] for index in self.trainable}
        for stack in (stack for parcel in self.parcels for stack in parcel.all_stacks):
            stacks[stack.parameter].append(stack)
        moments = {}
        for index, own in stacks.items():
            zeros = self.params[index].new_zeros(self.params[index].shape, dtype=self._dtype(index))
            moments[self.names[index]] = checkpoint.assemble(entries.get(index, {}), own, zeros)
        return moments

    def prepare_load(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        for ours, theirs in zip(self.groups, saved["param_groups"], strict=True):
            Settings.of(theirs)
            for key in (key for key in _LAYOUT if ours[key] != theirs[key]):
                raise ValueError(
                    f"The checkpoint has {key}={theirs[key]!r} and this optimizer {ours[key]!r}, "
                    "so their blocks differ. Build the optimizer with the checkpoint's."
                )
        entries = saved["state"]
        for stack in (stack for parcel in self.parcels for stack in parcel.all_stacks):
            if stack.parameter in entries:
                checkpoint.check(entries[stack.parameter], stack, self.names[stack.parameter])
        state: dict[Tensor, dict[str, Any]] = {}
        for stack in self._own_stacks():
            if entry := entries.get(index := stack.parameter):
                own = state.setdefault(self.params[index], {"step": entry["step"], "blocks": {}})
                own["blocks"][stack.name] = checkpoint.cut(entry, stack, self._dtype(index))
        kept = snapshot({i: entries[i] for i in self.frozen if i in entries and self.rank == 0})

        def complete() -> None:
            self.state, self.unowned_state = state, kept
            for ours, theirs in zip(self.groups, saved["param_groups"], strict=True):
                ours.update(snapshot(hyperparameters(theirs)))

        return complete

    def _update(self, stack: Stack, W: Tensor) -> None:
        index = stack.parameter
        settings = Settings.of(self.groups[self.group_of[index]])
        G = self.mean[stack].view(stack.shape).to(self._dtype(index))
        entry = self.state.setdefault(self.params[index], {"step": 0, "blocks": {}})
        if stack.name not in entry["blocks"]:
            entry["blocks"][stack.name] = start_stack(G, settings.shampoo_eps)
        state = entry["blocks"][stack.name]
        self.root_failed |= not update_stack(W, G, state, entry["step"] + 1, settings)

    def _own_stacks(self) -> list[Stack]:
        return [stack for parcel in self.parcels for stack in parcel.stacks[self.rank]]

    def _dtype(self, index: int) -> torch.dtype:
        return self.state_dtype or torch.promote_types(self.params[index].dtype, torch.float32)

    def _lay_out(self, assign: Assign) -> list[Parcel]:
        blocks = {
            i: tile(self.params[i].shape, *(self.groups[self.group_of[i]][key] for key in _LAYOUT))
            for i in self.trainable
        }
        dealt = assign_blocks(list(blocks.values()), self.world_size, assign)
        owners = dict(zip(blocks, dealt, strict=True))
        parcels = []
        for same_dtype in fill_buckets(self.params, torch.inf, self.trainable):
            parcels.append(Parcel([[] for _ in range(self.world_size)]))
            for i in same_dtype:
                for owner, stack in stacks_of(i, blocks[i], owners[i], self.params[i].device):
                    parcels[-1].stacks[owner].append(stack)
        return [parcel for parcel in parcels if parcel.all_stacks]

    def _check_dtypes(self) -> None:
        if self.state_dtype not in (None, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(
                "state_dtype must be None, or torch's bfloat16, float32 or float64, not "
                f"{self.state_dtype!r}."
            )
        self.refuse_complex("Shampoo")
