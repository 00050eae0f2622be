"""The used-parameter mask: one byte about each parameter, which every rank sends to all the others.

A sum of gradients cannot tell "zero" from "none", yet a parameter that no rank used must get no
weight decay or momentum. DDP's `find_unused_parameters` sends a mask for the same reason. Ours also
carries one rank's bad gradient to all the others, so that they raise together and none is left
waiting, and it is how they agree that a parameter has been unfrozen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica

_NONE, _DENSE, _SPARSE, _UNFROZEN = range(4)  # what a rank can report of a parameter
SPARSE = "has a sparse gradient, and only dense ones are supported. Use sparse=False."
HALF_FROZEN = "Unfreeze a parameter on every rank, before the same step."


class UsedMask(NamedTuple):
    """What all the ranks have reported. Parameters are given by index."""

    used: set[int]  # those that had a gradient on any rank
    unfrozen: list[int]  # those that have begun to require one
    late: bool  # on some rank, a gradient grew after its bucket had left


def gather_used_mask(ranks: Ranks, late: Sequence[bool]) -> UsedMask:
    entries = [_own_mask(*own) for own in zip(ranks.replicas, late, strict=True)]
    first = ranks.replicas[0]
    offset = 0 if first.exchange.inner is None else first.node * first.world_size
    return _read_masks(ranks.all_gather(entries)[0], first.names, offset)


def _own_mask(replica: Replica, late: bool) -> Tensor:
    codes = [_NONE] * len(replica.params)
    for index, layout in replica.gradients_seen().items():
        codes[index] = _DENSE if layout == torch.strided else _SPARSE
    for index in replica.unfrozen():
        codes[index] = _UNFROZEN
    return torch.tensor([*codes, late], dtype=torch.uint8, device="cpu")


def _read_masks(entries: Tensor, names: Sequence[str], first_rank: int) -> UsedMask:
    table = entries.view(-1, len(names) + 1).cpu()
    *highest, late = table.amax(dim=0).tolist()
    for index, code in enumerate(highest):
        if code == _SPARSE or (code == _UNFROZEN and table[:, index].min() != _UNFROZEN):
            column, name = table[:, index], names[index]
            has, lacks = first_rank + int(column.argmax()), first_rank + int(column.argmin())
            raise RuntimeError(
                f"On rank {has}, {name} {SPARSE}"
                if code == _SPARSE
                else f"{name} was unfrozen on rank {has}, but not on rank {lacks}. {HALF_FROZEN}"
            )
    used = {index for index, code in enumerate(highest) if code == _DENSE}
    return UsedMask(used, [i for i, code in enumerate(highest) if code == _UNFROZEN], bool(late))
