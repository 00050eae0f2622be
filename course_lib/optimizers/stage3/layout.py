"""The layout of stage 3, under which a rank keeps only its slices of the weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from course_lib.optimizers.layouts.parameters import Parameters
from course_lib.optimizers.layouts.pieces import Bucket
from course_lib.optimizers.layouts.sharded import Sharded
from course_lib.optimizers.stage3.initial_values import check_can_initialize
from course_lib.optimizers.stage3.shards import Shards
from course_lib.optimizers.stage3.units import repeated_blocks


@dataclass(frozen=True)
class ByUnit(Sharded):
    """`Sharded`, with each bucket inside one unit. A rank keeps only its slices of the weights.

    `Zero` explains the settings.
    """

    units: Any = None
    initialize: Callable[[nn.Module], Any] | None = None
    device: torch.device | str | None = None

    def cut_weights(self, replica: Parameters) -> Shards:
        check_can_initialize(replica.model, self.initialize)
        limit = math.inf if self.bucket_bytes is None else self.bucket_bytes
        return Shards(replica, self.modules_of(replica), self.partition, limit, self.device)

    def buckets_for(self, replica: Parameters, indices: Sequence[int]) -> list[Bucket]:
        # A parameter that no unit has, such as one that is added later, stays whole, as at stage 2.
        assert isinstance(replica.shards, Shards)
        whole = [index for index in indices if replica.params[index] not in replica.slices]
        return [
            *replica.shards.gradient_buckets(replica.params, indices),
            *super().buckets_for(replica, whole),
        ]

    def modules_of(self, replica: Parameters) -> list[nn.Module]:
        """The modules that are to be this replica's units, besides the model itself."""
        if self.units is None:
            return list(repeated_blocks(replica.model))
        given = self.units
        if isinstance(given, list) and given and all(isinstance(own, list) for own in given):
            if len(given) != replica.overall_size:
                raise ValueError(
                    f"units has a list for {len(given)} ranks, but there are "
                    f"{replica.overall_size}."
                )
            given = given[replica.overall_rank]
        for module in given if isinstance(given, list) else [None]:
            if not isinstance(module, nn.Module):
                raise TypeError(
                    "units must be a list of the model's modules, such as list(model.blocks), or "
                    f"in a simulation such a list for each rank. It is {self.units!r}."
                )
        return given
