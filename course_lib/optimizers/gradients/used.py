"""The used-parameter mask: one byte about each parameter, which every rank sends to all the others.

A sum of gradients cannot tell "zero" from "none", yet a parameter that no rank used must get no
weight decay or momentum. DDP's `find_unused_parameters` sends a mask for the same reason. Ours also
says what has still to be sent, and it is how the ranks agree that a parameter has been unfrozen. It
carries one rank's mistake to all the others, so that they raise together and none is left waiting.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.gradients.rank import RankGradients
from course_lib.optimizers.gradients.sharded import held_by

# What a rank can report of a parameter, a bit for each.
_USED, _OWN, _MEAN, _SPARSE, _UNFROZEN = 1, 2, 4, 8, 16
SPARSE = "has a sparse gradient, and only dense ones are supported. Use sparse=False."
HALF_FROZEN = "Freeze or unfreeze a parameter on every rank, before the same step."


class UsedMask(NamedTuple):
    """What all the ranks have reported. Parameters are given by index."""

    used: set[int]  # those that have a gradient on any rank
    own: set[int]  # those whose gradient, on some rank, has not been reduced
    unfrozen: list[int]  # those that have begun to require one
    unsent: bool  # if the exchange leaves `.grad` alone: some rank's is not as it was sent


def gather_used_mask(ranks: Ranks, gradients: Sequence[RankGradients]) -> UsedMask:
    entries = ranks.all_gather([_own_mask(own) for own in gradients])[0]
    first = gradients[0]
    *columns, unsent = entries.view(-1, len(first.replica.params) + 1).cpu().T.tolist()
    codes = [
        column[0] if min(column) == max(column) < _SPARSE else _on_any_rank(first, index, column)
        for index, column in enumerate(columns)
    ]
    used, own, unfrozen = (
        [index for index, code in enumerate(codes) if code & bit]
        for bit in (_USED, _OWN, _UNFROZEN)
    )
    return UsedMask(set(used), set(own), unfrozen, any(unsent))


def _own_mask(gradients: RankGradients) -> Tensor:
    replica = gradients.replica
    codes = [0] * len(replica.params)
    for index in (unfrozen := replica.unfrozen()):
        codes[index] = _UNFROZEN
    for index in (*replica.trainable, *unfrozen):
        own = replica.params[index].grad
        if held := held_by(own):
            codes[index] |= _USED * held.exists | _MEAN * (held.is_mean and not held.is_used_up)
            own = held.own
        elif gradients.is_reduced(index):
            codes[index], own = _USED | _MEAN, None
        if own is not None:
            codes[index] |= _USED | _OWN | _SPARSE * (own.layout != torch.strided)
    unsent = not gradients.lent.still_hold([i for b in replica.buckets for i in b.indices])
    return torch.tensor([*codes, unsent], dtype=torch.uint8, device="cpu")


def _on_any_rank(first: RankGradients, index: int, by_rank: Sequence[int]) -> int:
    """The bits that any rank has set. It raises if they show a mistake."""
    replica, anywhere = first.replica, reduce(or_, by_rank)
    differing, name = anywhere & ~reduce(and_, by_rank), replica.names[index]

    def rank_with(bit: int, is_set: bool = True) -> int:
        place = next(r for r, code in enumerate(by_rank) if bool(code & bit) == is_set)
        return place + (0 if replica.exchange.inner is None else replica.node * replica.world_size)

    if anywhere & _SPARSE:
        raise RuntimeError(f"On rank {rank_with(_SPARSE)}, {name} {SPARSE}")
    if differing & _UNFROZEN:
        raise RuntimeError(
            f"{name} was unfrozen on rank {rank_with(_UNFROZEN)}, but not on rank "
            f"{rank_with(_UNFROZEN, False)}. {HALF_FROZEN}"
        )
    # A whole mean can be averaged again with another rank's new tensor. Pieces of one cannot.
    keeps_mean = replica.layout.sharded or (
        first.takes and replica.has_master(replica.params[index])
    )
    if differing & _MEAN and (keeps_mean or not anywhere & _OWN):
        raise RuntimeError(
            f"Rank {rank_with(_MEAN, False)} discarded or replaced {name}.grad after the ranks had "
            f"averaged it, but rank {rank_with(_MEAN)} did not. The ranks share that gradient, so "
            "they must all do the same. To skip a bad batch, decide by the gradient's norm, which "
            "is the same on every rank, and not by one rank's loss."
        )
    return anywhere
