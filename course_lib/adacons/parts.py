"""From the settings of AdaCons to the exchange and the layout that both twins are built from."""

import math
from typing import Literal

from course_lib.adacons.alphas import Unsort
from course_lib.adacons.exchange import OnePass, TwoPasses
from course_lib.optimizers import Replicated
from course_lib.optimizers.exchanges.exchange import Exchange
from course_lib.optimizers.layouts.layout import FewBuckets

Passes = Literal["two_pass", "one_pass"]


def parts_for(
    alpha_momentum: float, unsort: Unsort, passes: Passes, bucket_bytes: float | None, overlap: bool
) -> tuple[Exchange, Replicated]:
    """The exchange and the layout for the settings that `AdaCons` explains."""
    if passes not in ("two_pass", "one_pass"):
        raise ValueError(f'exchange must be "two_pass", "one_pass" or None, not {passes!r}.')
    if not isinstance(overlap, bool):
        raise TypeError(f"overlap must be True or False, not {overlap!r}.")
    if passes == "one_pass":
        return OnePass(alpha_momentum, unsort, overlap), FewBuckets(bucket_bytes)
    if overlap:
        raise ValueError(
            'overlap=True is for exchange="one_pass", on a model that is not wrapped. To overlap '
            "the first of two passes with backward, give AdaCons a DistributedDataParallel model."
        )
    layout = Replicated(math.inf if bucket_bytes is None else bucket_bytes)
    return TwoPasses(alpha_momentum, unsort), layout
