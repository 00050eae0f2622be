"""From the settings of `Muon` to the parts that both twins are built from."""

from typing import Any

from course_lib.muon.layout import Matrices, MatricesByUnit
from course_lib.muon.rule import MuonRule
from course_lib.muon.update import Settings
from course_lib.optimizers import ToOwners
from course_lib.optimizers.engine.parts import Parts
from course_lib.optimizers.layouts.sharded import least_bucket_bytes
from course_lib.optimizers.stage3.layout import stage_3_settings


def parts_for(
    overlap: bool,
    stage: int,
    units: Any,
    prefetch: int,
    initialize: Any,
    device: Any,
    **keywords: Any,
) -> Parts:
    if stage not in (2, 3):
        raise ValueError(f"Muon's stage must be 2 or 3, not {stage!r}.")
    defaults = Settings.take_from(keywords) | {"muon": None, "stacks": True}
    of_stage_3 = stage_3_settings(stage, units, initialize, device)
    layout = MatricesByUnit(**of_stage_3) if stage == 3 else Matrices(least_bucket_bytes(overlap))
    exchange = ToOwners(stage, overlap, prefetch, uneven=True)
    if stage == 2 and not overlap:  # these larger buckets have several owners, so two fill a link
        exchange.buckets_in_flight = 2
    return Parts(MuonRule, exchange, layout, keywords | {"defaults": defaults})
