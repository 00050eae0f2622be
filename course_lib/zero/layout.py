"""From the settings of `Zero` to the exchange and the layout that both twins are built from."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from course_lib.optimizers import ByUnit, Sharded, ToOwners
from course_lib.optimizers.layouts.sharded import Partition
from course_lib.zero.hybrid import ToOwnersInNodes

__all__: list[str] = []


def exchange_for(stage: int, overlap: bool, prefetch: int, ranks_per_node: int | None) -> ToOwners:
    if ranks_per_node is None:
        return ToOwners(stage, overlap, prefetch)
    return ToOwnersInNodes(stage, overlap, prefetch, ranks_per_node)


def layout_for(
    stage: int,
    partition: Partition,
    bucket_bytes: float | None,
    units: Any,
    initialize: Callable[[nn.Module], Any] | None,
    device: torch.device | str | None,
) -> Sharded:
    if stage != 3:
        for name, value in {"units": units, "initialize": initialize, "device": device}.items():
            if value is not None:
                raise ValueError(f"{name}= is for stage=3, and this is stage={stage!r}.")
        return Sharded(partition, bucket_bytes)
    if isinstance(units, Iterable) and not isinstance(units, str):
        # A simulation gives a list of modules for each rank.
        units = [list(own) if isinstance(own, tuple) else own for own in units]
    return ByUnit(partition, bucket_bytes, units, initialize, device)
