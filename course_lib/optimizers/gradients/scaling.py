"""Divide a loss scale out of the gradients, and agree on whether any of them has overflowed."""

import torch
from torch import Tensor

from course_lib.optimizers.exchanges.ranks import Ranks
from course_lib.optimizers.exchanges.replica import Replica
from course_lib.optimizers.gradients.sharded import held_by


def any_overflowed(ranks: Ranks) -> bool:
    """Whether any rank holds a gradient with an inf or a NaN."""
    flags = [_has_overflowed(replica).view(1).to(torch.uint8) for replica in ranks.replicas]
    return bool(ranks.all_gather(flags)[0].any())


def unscale(replica: Replica, scale: float) -> None:
    """Behind master weights it is done in float32, so that what float16 cannot hold survives."""
    replica.is_unscaled = True
    for gradient in (p.grad for p in replica.params if p.grad is not None):
        if held := held_by(gradient):
            held.widen_()
            held.scale_(1 / scale)
        elif replica.has_master(gradient) and not gradient.is_sparse:
            gradient.data = gradient.data.float().mul_(1 / scale)  # `.grad = ` would refuse float32
        else:
            gradient.mul_(1 / scale)


def _has_overflowed(replica: Replica) -> Tensor:
    tensors: list[Tensor] = []
    for gradient in (p.grad for p in replica.params if p.grad is not None):
        if (held := held_by(gradient)) is None:
            tensors.append(gradient)
        else:  # a norm that has overflowed would clip everything to zero
            tensors += list(held.norms.values()) or held.values()
    finite = [g.isfinite().all().to(replica.device) for g in tensors if not g.is_sparse]
    return ~torch.stack([torch.ones((), dtype=torch.bool, device=replica.device), *finite]).all()
