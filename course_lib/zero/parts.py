"""From the settings of `Zero` to the parts that both twins are built from."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from course_lib.optimizers import ByUnit, Sharded, ToOwners
from course_lib.optimizers.engine.parts import Parts
from course_lib.optimizers.layouts.sharded import LEAST_BYTES, LEAST_BYTES_TO_OVERLAP, Partition
from course_lib.zero.hybrid import HybridSharded


def parts_for(
    optimizer_class: Any,
    stage: int,
    partition: Partition,
    bucket_bytes: float | None,
    overlap: bool,
    units: Any,
    prefetch: int,
    initialize: Callable[[nn.Module], Any] | None,
    device: torch.device | str | None,
    ranks_per_node: int | None,
    **keywords: Any,
) -> Parts:
    if ranks_per_node is None:
        exchange = ToOwners(stage, overlap, prefetch)
    else:
        exchange = HybridSharded(stage, overlap, prefetch, ranks_per_node)
    if stage != 3:
        for name, value in {"units": units, "initialize": initialize, "device": device}.items():
            if value is not None:
                raise ValueError(f"{name}= is for stage=3, and this is stage={stage!r}.")
        least = LEAST_BYTES_TO_OVERLAP if overlap else LEAST_BYTES
        whole = Sharded(partition, bucket_bytes, least_bytes=least)
        return Parts(optimizer_class, exchange, whole, keywords)
    if isinstance(units, Iterable) and not isinstance(units, str):
        # A simulation gives a list of modules for each rank.
        units = [list(own) if isinstance(own, tuple) else own for own in units]
    layout = ByUnit(partition, bucket_bytes, units, initialize, device)
    return Parts(optimizer_class, exchange, layout, keywords)
