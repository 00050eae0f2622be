"""Streaming DiLoCo's fragments: which parameters are in each, and when each one travels.

Fragment f of F is merged after step (f + 1)·h/F of every round. It leaves `delay` steps earlier.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from course_lib.local_sgd.schedule import Schedule, check_count
from course_lib.optimizers import Replica

Fragments = int | tuple[tuple[str, ...], ...]  # a count, or the names of each one's parameters


class Flight(NamedTuple):
    """One fragment's transfer. It leaves after step `leaves`, and is merged after step `merged`."""

    fragment: int
    leaves: int
    merged: int


def plan_flights(h: int, fragments: int, delay: int, total_steps: int) -> list[Flight]:
    """Those that `LocalSGD` would complete in `total_steps`."""
    check_timing(h, fragments, delay)
    merges = enumerate(range(h // fragments, total_steps + 1, h // fragments))
    return [Flight(number % fragments, merged - delay, merged) for number, merged in merges]


def cut_into_fragments(sizes: Sequence[int], count: int) -> list[list[int]]:
    """The places of `sizes`, in `count` runs whose sums are about equal. None is empty."""
    if count > len(sizes):
        raise ValueError(
            f"fragments={count} needs as many trainable tensors, and there are {len(sizes)}."
        )
    runs, start = [], 0
    for left in range(count, 1, -1):
        goal, stop, total = sum(sizes[start:]) / left, start + 1, sizes[start]
        while stop <= len(sizes) - left and total + sizes[stop] / 2 <= goal:
            stop, total = stop + 1, total + sizes[stop]
        runs.append(list(range(start, stop)))
        start = stop
    return [*runs, list(range(start, len(sizes)))]


def name_fragments(fragments: Any, model: Any) -> Any:
    """From `fragments=` as it was given, a form that every rank can use and compare."""
    if not isinstance(fragments, list | tuple | nn.ModuleList | nn.Sequential):
        return fragments
    modules: list[Any] = list(fragments)
    if modules and all(isinstance(own, list | tuple) for own in modules):
        modules = list(modules[0])  # a simulation may give a list for each rank
    if not (isinstance(model, nn.Module) and all(isinstance(m, nn.Module) for m in modules)):
        return fragments  # for `count_of` to refuse, where the other ranks will hear of it
    names = {p: name for name, p in model.named_parameters()}
    return tuple(tuple(names.get(p, "") for p in module.parameters()) for module in modules)


def count_of(fragments: Any) -> int:
    if isinstance(fragments, tuple) and fragments and all(type(f) is tuple for f in fragments):
        return len(fragments)
    check_count("fragments, unless it is a list of the model's modules,", fragments, 1)
    return int(fragments)


def indices_by_fragment(fragments: Fragments, replica: Replica) -> list[list[int]]:
    """Parameters that are in none of the given modules go with the last."""
    place_of: dict[Any, int] = {p: place for place, p in enumerate(replica.model.parameters())}
    left = sorted(replica.trainable, key=lambda i: place_of.get(replica.params[i], len(place_of)))
    if not isinstance(fragments, tuple):
        sizes = [replica.params[index].numel() for index in left]
        runs = cut_into_fragments(sizes, fragments) if fragments > 1 else [range(len(left))]
        return [[left[place] for place in run] for run in runs]
    found = []
    for number, names in enumerate(fragments):
        if "" in names:
            raise ValueError(f"fragments[{number}] is not one of this model's modules.")
        found.append([index for index in left if replica.names[index] in names])
        left = [index for index in left if index not in found[-1]]
        if not found[-1]:
            raise ValueError(
                f"fragments[{number}] has no trainable parameter, or none that earlier ones lack."
            )
    return [*found[:-1], found[-1] + left]


def check_timing(schedule: Schedule, count: int, delay: int) -> None:
    check_count("delay", delay, 0)
    if callable(schedule):
        if count > 1 or delay:
            raise ValueError(
                "fragments and delay need a constant schedule, since a fragment leaves at a fixed "
                f"step of each round. This one is a {type(schedule).__name__}."
            )
    elif schedule % count:
        raise ValueError(
            f"schedule={schedule} must be a multiple of the {count} fragments, so that they are "
            "merged at even intervals."
        )
    elif delay >= schedule // count:
        raise ValueError(
            f"delay={delay} must be less than schedule / fragments = {schedule // count}, so that "
            "a fragment is merged before the next one leaves."
        )


def check_keep_local(keep_local: Any) -> None:
    if not (isinstance(keep_local, Real) and 0 <= float(keep_local) <= 1):
        raise ValueError(f"keep_local must be a number from 0 to 1, not {keep_local!r}.")
