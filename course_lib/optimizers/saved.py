"""What every part needs in order to save its state and to load it."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PLAIN = "torch.optim"  # the "algorithm" of a checkpoint that any optimizer of its class can read
RESIDUALS = "residuals"  # the entry for what compression has not sent yet


@dataclass(frozen=True, eq=False)
class Part:
    """What one rank has of a checkpoint's tensor: runs of its flattened elements, by their start.

    The runs are the live tensors, and not copies.
    """

    shape: tuple[int, ...]
    runs: dict[int, Tensor]


@dataclass(frozen=True, eq=False)
class Stored:
    """A checkpoint's tensor that is still on disk, so that a rank can read only its own part."""

    shape: torch.Size
    read: Callable[[int, int], Tensor]  # flattened elements [start, stop), in a new vector

    def numel(self) -> int:
        return self.shape.numel()

    def dim(self) -> int:
        return len(self.shape)


def read_range(value: Tensor | Stored, start: int, stop: int) -> Tensor:
    """A copy, on the CPU, of some of the flattened elements."""
    if isinstance(value, Stored):
        return value.read(start, stop)
    return snapshot(value.reshape(-1)[start:stop])


def snapshot(value: Any, device: torch.device | str = "cpu") -> Any:
    """A copy that shares nothing with `value`, with its tensors on `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, Stored):
        return value.read(0, value.numel()).view(value.shape).to(device)
    if isinstance(value, Part):
        return Part(value.shape, snapshot(value.runs, device))
    if isinstance(value, Mapping):
        return {key: snapshot(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(snapshot(item, device) for item in value)
    return copy.deepcopy(value)


def only_at(place: int, length: int, entry: Any) -> list[Any]:
    """One rank's part of a checkpoint's list. None stands for the entries that others have."""
    return [entry if other == place else None for other in range(length)]


def as_held(entries: Any) -> Any:
    """A copy of one rank's entries, with each `Part` as a vector, or in its shape if whole."""
    if isinstance(entries, Part):
        own = snapshot(torch.cat([run.reshape(-1) for _, run in sorted(entries.runs.items())]))
        return own.view(entries.shape) if len(own) == math.prod(entries.shape) else own
    if isinstance(entries, Mapping):
        return {key: as_held(item) for key, item in entries.items()}
    return snapshot(entries)


def another_model(name: str, theirs: Sequence[int], ours: Sequence[int]) -> ValueError:
    return ValueError(
        f"The checkpoint is of another model: {name} has shape {tuple(theirs)} there, "
        f"and {tuple(ours)} here."
    )
