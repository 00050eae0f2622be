"""From the settings of `Zero` to the parts that both twins are built from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from course_lib.optimizers import ByUnit, Sharded, ToOwners
from course_lib.optimizers.engine.parts import Parts
from course_lib.optimizers.layouts.sharded import Partition, least_bucket_bytes
from course_lib.optimizers.stage3.layout import stage_3_settings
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
    of_stage_3 = stage_3_settings(stage, units, initialize, device)
    if stage == 3:
        return Parts(
            optimizer_class, exchange, ByUnit(partition, bucket_bytes, **of_stage_3), keywords
        )
    least = least_bucket_bytes(overlap)
    return Parts(
        optimizer_class, exchange, Sharded(partition, bucket_bytes, least_bytes=least), keywords
    )
